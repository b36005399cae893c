"""Frozen chip descriptions. Internal: the public names are in `tessella`."""
