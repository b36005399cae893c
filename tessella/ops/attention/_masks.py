"""Proves that constant masks leave a band of keys, as a causal mask or a window does.

Every element counts. A mask that is made of positions is shown to depend only on how far a key
lags behind its query, so two of its edges stand for all of it. Any other is read whole.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tessella.core.graph._algebra import axis_map, evaluated, narrow_shape
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import ELEMENTWISE, RESHAPES, RETURNED, SAME, in_dtype
from tessella.ops.softmax._algebra import HIDDEN

_BLOCK = 1 << 18
"""So many elements of a mask are read at a time."""
_MOST_WORKED_OUT = 1 << 24
"""A larger mask is read whole only if it is stored whole."""
_TERMWISE = (*ELEMENTWISE, *SAME, RETURNED, "integer_pow")
_BY_LAG = "by lag"
"""It stands for elements that depend only on how far the key lags behind the query."""

Index = tuple[Any, ...]


class Band(NamedTuple):
    """Query i sees the keys up to i + offset, and only the last `window` of them if that is set."""

    offset: int
    window: int | None

    def visible(self, rows: Any, keys: Any) -> Any:
        last = rows + self.offset
        is_visible = keys <= last
        return is_visible & (keys > last - self.window) if self.window else is_visible


class Masking(NamedTuple):
    """A constant array's effect on the scores."""

    operands: Sequence[Value]
    index_at: Callable[[np.ndarray, np.ndarray], Index]
    """It gives the operands' index for a column of queries and a row of keys."""
    visible: Callable[..., np.ndarray | None]
    """It takes their elements there, and gives None if those do more than hide scores."""
    key: Hashable
    """Maskings of equal operands with equal keys have the same effect."""


def of_node(
    node: GraphNode, scores: Value, gain: float | None, key_axis: int | None, queries: int
) -> Masking | None:
    """Returns the masking by a `select` or an `add`, unless it differs by head or by example.

    Args:
        gain: what the node's result is multiplied by on its way to the exponential. None says that
            a `select` hides outright.
    """
    shape, operands = node.outputs[0].shape, [x for x in node.inputs if x is not scores]
    axes = [i for i, size in enumerate(shape) if size == queries and i != key_axis]
    if not axes or key_axis is None or len(operands) != len(node.inputs) - 1:
        return None
    sizes = (enumerate(narrow_shape(each)) for each in operands)
    if any(size > 1 and axis not in (axes[-1], key_axis) for own in sizes for axis, size in own):
        return None
    keeps = node.inputs[1] is scores

    def index(rows: np.ndarray, keys: np.ndarray) -> Index:
        return tuple({axes[-1]: rows, key_axis: keys}.get(axis, 0) for axis in range(len(shape)))

    def selected(mask: np.ndarray, fill: np.ndarray) -> np.ndarray | None:
        kept = np.equal(mask, keeps)
        hides = gain is None or fill * gain <= HIDDEN
        return kept if np.all(hides) or np.all(kept | hides) else None

    def added(bias: np.ndarray) -> np.ndarray | None:
        kept = np.equal(bias, 0)
        return kept if np.all(kept | (bias * (gain or 0) <= HIDDEN)) else None

    key = node.name, keeps, gain, shape, key_axis
    return Masking(operands, index, selected if node.name == "select" else added, key)


def of_operand(mask: Value) -> Masking:
    """Returns the masking by the public function's booleans, which end in [queries, keys]."""
    return Masking([mask], lambda *both: (*[0] * len(mask.shape), *both)[2:], np.asarray, "mask")


CAUSAL = Masking((), lambda *both: both, np.asarray, "causal")
"""The public function's `is_causal`."""


class Bands:
    """Finds bands, and remembers them, since a model's layers often have the same mask."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Band | None] = {}

    def left_by(self, maskings: Sequence[Masking], queries: int, keys: int) -> Band | None:
        """Returns the band that is all they leave. If they hide nothing, its offset is `keys`."""
        guess = _guessed(maskings, queries, keys)
        if guess is None:
            return None
        operands = [x for each in maskings for x in each.operands]
        key = guess, queries, keys, *(each.key for each in maskings), structure(operands)
        if key not in self._found:
            blocks = _blocks(maskings, queries, keys)
            holds = blocks and all(_agrees(guess, maskings, *block) for block in blocks)
            self._found[key] = guess if holds else None
        return self._found[key]


def _guessed(maskings: Sequence[Masking], queries: int, keys: int) -> Band | None:
    """Returns the only band that they can leave, from the first query and the last."""
    ends = _visible(maskings, np.array([[0], [queries - 1]]), np.arange(keys)[None])
    if ends is None or not ends.any(1).all():
        return None
    if ends.all():
        return Band(keys, None)
    offset, first = int(np.flatnonzero(ends[0])[-1]), int(ends[1].argmax())
    band = Band(offset, queries + offset - first if first else None)
    if offset > keys - queries and not (band.window and band.window < keys):
        return None  # a kernel looks ahead only within a window
    return band


def _blocks(maskings: Sequence[Masking], queries: int, keys: int) -> list[Index]:
    """Returns the queries and the keys that decide the whole mask, or none if they are too many."""
    rows, columns = (
        np.arange(queries, dtype=np.int32)[:, None],
        np.arange(keys, dtype=np.int32)[None],
    )
    operands = [(x, each.index_at(rows, columns)) for each in maskings for x in each.operands]
    if all(_is_by_lag(_pattern(*each)) for each in operands):
        return [(rows[:1], columns), (rows, columns[:, :1])]
    making = _making(operand for operand, _ in operands)
    stored = max((x.size for x in making if x.data is not None), default=0)
    if queries * keys > max(stored, _MOST_WORKED_OUT):
        return []
    step = max(_BLOCK // keys, 1)
    return [(rows[start : start + step], columns) for start in range(0, queries, step)]


def _agrees(band: Band, maskings: Sequence[Masking], rows: np.ndarray, keys: np.ndarray) -> bool:
    visible = _visible(maskings, rows, keys)
    return visible is not None and np.array_equal(visible, band.visible(rows, keys))


def _visible(maskings: Sequence[Masking], rows: np.ndarray, keys: np.ndarray) -> np.ndarray | None:
    visible = np.ones((rows.size, keys.size), bool)
    for masking in maskings:
        elements = [_elements(each, masking.index_at(rows, keys)) for each in masking.operands]
        if any(each is None for each in elements):
            return None
        own = keys <= rows if masking is CAUSAL else masking.visible(*elements)
        if own is None:
            return None
        visible &= own.astype(bool, copy=False)
    return visible


def _elements(value: Value, index: Index) -> Any:
    """Returns the value's elements there, or None unless it is made of constants."""
    return _walked(value, index, _taken, evaluated)


def _taken(data: Any, index: Index) -> Any:
    """Indexes an array. NumPy copies whole rows many times faster than it picks elements."""
    array, (*leading, keys) = np.asarray(data), index or [0]
    are_columns = all(np.shape(each)[1:] in ((), (1,)) for each in leading)
    if are_columns and np.array_equal(keys, np.arange(array.shape[-1] if index else 0)[None]):
        return array[tuple(map(np.ravel, leading))].reshape(-1, array.shape[-1])
    return array[index]


def _pattern(value: Value, index: Index) -> Any:
    """Returns its elements if they follow the query alone or the key alone, or else `_BY_LAG`.

    Returns None if it is neither, and so never makes an array of queries by keys.
    """

    def read(data: Any, own: Index) -> Any:
        return None if _is_matrix(own) else np.asarray(data)[own]

    return _walked(value, index, read, _combined, only_vectors=True)


def _combined(node: GraphNode, operands: Sequence[Any]) -> Any:
    vectors = [each for each in operands if each is not _BY_LAG]
    if len(vectors) == len(operands) and not _is_matrix(vectors):
        return evaluated(node, vectors)
    if all(map(_is_by_lag, operands)):
        return _BY_LAG
    if len(vectors) != 2 or len(operands) != 2 or node.name not in ("add", "sub", "compare"):
        return None
    first, second = (np.diff(each.ravel().astype(np.float64)) for each in vectors)
    steps = np.concatenate([first, -second if node.name == "add" else second])
    return _BY_LAG if (steps == steps[0]).all() else None


def _is_by_lag(pattern: Any) -> bool:
    if pattern is None or pattern is _BY_LAG:
        return pattern is _BY_LAG
    return bool(np.all(pattern == np.ravel(pattern)[0]))


def _is_matrix(arrays: Sequence[Any]) -> bool:
    return sum(size > 1 for size in np.broadcast_shapes(*map(np.shape, arrays))) > 1


def _walked(
    value: Value,
    index: Index,
    read: Callable[[Any, Index], Any],
    combine: Callable[[GraphNode, Sequence[Any]], Any],
    *,
    only_vectors: bool = False,
) -> Any:
    """Follows an index back to the constants. Axes of size 1 are broadcast."""
    seen: dict[Hashable, tuple[Index, Any]] = {}

    def visit(value: Value, index: Index) -> Any:
        own = zip(index[len(index) - len(value.shape) :], value.shape, strict=True)
        index = tuple(i if size > 1 else 0 for i, size in own)
        if (key := (value, *map(id, index))) not in seen:
            seen[key] = index, work_out(value, index)  # the index is kept, so that its ids are too
        return seen[key][1]

    def work_out(value: Value, index: Index) -> Any:
        if value.scalar is not None or value.data is not None:
            return value.scalar if value.data is None else read(value.data, index)
        if (node := value.producer) is None or len(node.outputs) > 1:
            return None
        if node.name == "iota":
            return in_dtype(index[node.params["dimension"]], value.dtype)
        if node.name in (*RESHAPES, "slice"):
            is_too_large = only_vectors and _regroups(node) and _is_matrix(index)
            return None if is_too_large else visit(node.inputs[0], _before(node, index))
        if node.name not in _TERMWISE:
            return None
        given = [visit(each, index) for each in node.inputs]
        return None if any(each is None for each in given) else combine(node, given)

    return visit(value, index)


def _before(node: GraphNode, index: Index) -> Index:
    params, shape = node.params, node.inputs[0].shape
    if node.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        steps = zip(params["start_indices"], strides, index, strict=True)
        return tuple(start + stride * i for start, stride, i in steps)
    if _regroups(node):
        return np.unravel_index(np.ravel_multi_index(index, node.outputs[0].shape), shape)
    places = axis_map(node)
    return tuple(index[places[axis]] if size > 1 else 0 for axis, size in enumerate(shape))


def _regroups(node: GraphNode) -> bool:
    """Returns whether it is a reshape that does more than add or drop axes of size 1."""
    before, after = ([n for n in x.shape if n != 1] for x in (node.inputs[0], node.outputs[0]))
    return node.name in ("reshape", "squeeze") and before != after


def _making(values: Iterable[Value]) -> list[Value]:
    """Returns the constants with all that they are made from, each once and in a fixed order."""
    found, pending = dict[Value, None](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = None
            pending += _operands(value)
    return list(found)


def _operands(value: Value) -> list[Value]:
    is_made = value.scalar is None and value.data is None
    return value.producer.inputs if value.producer and is_made else []


def structure(values: Sequence[Value]) -> Hashable:
    """Returns a key that is equal for constants which are made in the same way."""
    places = {value: place for place, value in enumerate(_making(values))}

    def described(value: Value) -> Hashable:
        node = value.producer if value.scalar is None else None
        how = (node.name, str(node.params)) if node else (value.scalar, id(value.data))
        return value.shape, value.dtype, how, *(places[each] for each in _operands(value))

    return *(places[each] for each in values), *map(described, places)
