"""Keeps Python's cycle collector from slowing down tracing, which makes many objects."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextlib.contextmanager
def rarely_collected() -> Iterator[None]:
    """By default the collector takes a seventh of a search's time, and finds next to nothing."""
    first, *others = gc.get_threshold()
    if not 0 < first < _OBJECTS_BETWEEN_COLLECTIONS:  # the program's choice, or another thread's
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
