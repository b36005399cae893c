"""Reads a constant mask at a few rows, to see whether it is causal or a window."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tessella.core.graph._algebra import evaluated, narrow_shape
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import RESHAPES
from tessella.ops.softmax._matches import HIDDEN

_MOST_ROWS = 64

Index = tuple[Any, ...]


class Band(NamedTuple):
    """Query i sees the keys up to i + offset, and only the last `window` of them if that is set."""

    offset: int
    window: int | None


def rows_of(queries: int) -> np.ndarray:
    return np.unique(np.linspace(0, queries - 1, _MOST_ROWS).astype(int))[:, None]


def index_of(shape: tuple[int, ...], key_axis: int, queries: int) -> Index | None:
    """Of the sampled rows, in scores of that shape."""
    axes = [i for i, size in enumerate(shape) if size == queries and i != key_axis]
    if not axes:
        return None
    given = {axes[-1]: rows_of(queries), key_axis: np.arange(shape[key_axis])[None]}
    return tuple(given.get(axis, 0) for axis in range(len(shape)))


def visible_after(node: GraphNode, scores: Value, index: Index) -> Any:
    """Which of the sampled scores a masking node leaves as they are. None if that is not known."""
    others = [each for each in node.inputs if each is not scores]
    shapes = map(narrow_shape, others)
    if any(
        n > 1 and not np.ndim(i) for s in shapes for n, i in zip(s[::-1], index[::-1], strict=False)
    ):
        return None  # it differs by head or by example
    if node.name == "call":  # a softmax, with its `where`
        where = [sampled(each, index) for each in others if each.dtype == "bool"]
        return None if len(where) != 1 or where[0] is None else np.asarray(where[0], bool)
    masked = evaluated(node, [0 if x is scores else sampled(x, index) for x in node.inputs])
    return None if masked is None or (masked[masked > HIDDEN] != 0).any() else masked > HIDDEN


def band_of(visible: np.ndarray, queries: int) -> Band | None:
    rows, keys = rows_of(queries), np.arange(visible.shape[1])
    if not visible[0].any() or not visible[-1].any():
        return None
    offset, first = int(np.flatnonzero(visible[0])[-1]), int(visible[-1].argmax())
    band = Band(offset, queries + offset - first if first else None)
    if offset > len(keys) - queries and not (band.window and band.window < len(keys)):
        return None  # a kernel looks ahead only within a window
    lag = rows + offset - keys
    return band if (visible == (lag >= 0) & (lag < (band.window or np.inf))).all() else None


def sampled(value: Value, index: Index) -> Any:
    """The value's elements there, if it is made of constants. Its axes of size 1 are broadcast."""
    own = zip(index[len(index) - len(value.shape) :], value.shape, strict=True)
    index = tuple(i if size > 1 else 0 for i, size in own)
    if value.scalar is not None or value.data is not None:
        return value.scalar if value.data is None else np.asarray(value.data)[index]
    if (node := value.producer) is None or len(node.outputs) > 1:
        return None
    if node.name == "iota":
        return index[node.params["dimension"]]
    if node.name in RESHAPES or "start_indices" in node.params:
        return sampled(node.inputs[0], _before(node, index))
    given = []
    for each in node.inputs:
        if len(each.shape) not in (0, len(index)) or (known := sampled(each, index)) is None:
            return None
        given.append(known)
    return evaluated(node, given)


def _before(node: GraphNode, index: Index) -> Index:
    params, rank = node.params, len(node.inputs[0].shape)
    picked: Callable[[int], Any] = index.__getitem__
    if node.name == "transpose":
        return tuple(map(picked, np.argsort(params["permutation"])))
    if node.name == "broadcast_in_dim":
        return tuple(map(picked, params["broadcast_dimensions"]))
    if node.name == "slice":
        steps = zip(params["start_indices"], params["strides"] or [1] * rank, index, strict=True)
        return tuple(start + stride * i for start, stride, i in steps)
    flat = np.ravel_multi_index(np.broadcast_arrays(*index), node.outputs[0].shape) if index else 0
    return np.unravel_index(flat, node.inputs[0].shape) if rank else ()
