"""Tile programs. Internal."""
