"""Cycle reports. Internal: the public names are in `tessella`."""
