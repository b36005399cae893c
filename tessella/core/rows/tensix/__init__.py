"""Arithmetic along rows, on Tensix."""
