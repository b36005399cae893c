"""Array types that carry a placement. Internal."""
