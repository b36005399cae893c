"""Frozen chip descriptions. Internal."""
