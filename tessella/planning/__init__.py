"""Choosing a strategy. Internal: the public names are in `tessella`."""
