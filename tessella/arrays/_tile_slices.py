"""Which indices leave each shard of a `TileShardedArray` in one piece, as a view must."""

import numbers
import operator
from typing import Any

from tessella.errors import _ArgumentError


def checked_key(key: Any, shape: tuple[int, ...]) -> tuple[int | slice, ...]:
    """For an array of `shape`, tile axis first. An integer there becomes a slice."""
    keys = key if isinstance(key, tuple) else (key,)
    if len(keys) > len(shape) or not all(map(_is_fixed, keys)):
        raise _ArgumentError(
            f"{key!r} cannot index shards of an array of shape {shape}; give at most {len(shape)} "
            "fixed integers or slices, or use tile_gather or tile_map"
        )
    first, *inner = (
        k if isinstance(k, slice) else operator.index(k) for k in keys or [slice(None)]
    )
    for index, size in zip((first, *inner), shape, strict=False):
        if isinstance(index, int) and not -size <= index < size:
            raise IndexError(f"the index {index} is outside an axis of size {size}")
    sizes = zip(inner, shape[1:], strict=False)
    cut = [i for i, (index, size) in enumerate(sizes) if size > 1 and index != slice(None)]
    is_strided = any(isinstance(index, slice) and index.step not in (None, 1) for index in inner)
    if is_strided or any(isinstance(index, slice) for index in inner[: max(cut, default=0)]):
        raise _ArgumentError(
            f"{key!r} would leave each shard of an array of shape {shape} in several pieces; take "
            "the slice in tile_map, which copies it"
        )
    return slice(first, first + 1 or None) if isinstance(first, int) else first, *inner


def _is_fixed(index: Any) -> bool:
    if isinstance(index, slice):
        return all(
            each is None or _is_fixed(each) for each in (index.start, index.stop, index.step)
        )
    return isinstance(index, numbers.Integral) and not isinstance(index, bool)
