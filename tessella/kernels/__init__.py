"""Tile programs. Internal: the public names are in `tessella`."""
