"""Arithmetic along rows, on an IPU."""
