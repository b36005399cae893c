"""Predicts launches that were timed on a card: the published rows, and a profiler's files."""
