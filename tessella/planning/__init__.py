"""Choosing a strategy. Internal."""
