"""Array types that carry a placement. Internal: the public names are in `tessella`."""
