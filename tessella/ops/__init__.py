"""The primitives, the functions that bind them, and the clock. Internal: the public names are in `tessella`."""
