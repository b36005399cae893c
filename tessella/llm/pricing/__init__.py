"""A model's cycles and memory on a system, from its shapes."""
