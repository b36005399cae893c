"""Cycle reports. Internal."""
