"""Tile programs for any arithmetic along rows. They carry data, so they can be interpreted."""
