"""The primitives, the functions that bind them, and the clock. Internal."""
