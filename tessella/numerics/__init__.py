"""The chips' arithmetic. Internal: the public names are in `tessella`."""
