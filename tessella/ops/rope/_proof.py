"""Proves that nodes rotate pairs of elements in each row, by following every element of a row.

The nodes only move elements, add them and multiply them by tables. So one row stands for all, and
each of its elements is a short sum of x's elements with signs.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import SAME

_PARAMS = (
    *("axis", "dimension", "dimensions", "permutation", "sizes"),
    *("start_indices", "limit_indices", "strides"),
)
_WIDEST_ROW = 1 << 14
"""Following a row takes time for each element, and heads are far narrower than this."""
_MOST_TERMS = 4
"""A complex product has this many. Without a bound, each addition could double them."""


class _Term(NamedTuple):
    position: int
    """The element of x's row that it is a multiple of."""
    sign: complex
    tables: tuple[tuple[int, int], ...]
    """The tables that it has been multiplied by, each as its number and the place in its row."""


class Rotation(NamedTuple):
    """How a row is turned. Its pairs are either neighbours, or an element of each half."""

    width: int
    reads_neighbours: bool
    writes_neighbours: bool
    whole_tables: tuple[int, int] | None
    """The cosines and the sines, if it is `x * cosines + turned * sines` as ttnn has it."""


class _Row(NamedTuple):
    elements: np.ndarray
    """Each is a tuple of terms. The axes that count rows have size 1."""
    leading: int
    """How many such axes there are."""
    order: tuple[Any, ...] = ()
    """The transposes that those axes have been through."""


class _RotatedArray(NamedTuple):
    number: int
    shape: tuple[int, ...]
    scalar: float | None
    is_table: bool
    is_complex: bool


class _RotationStep(NamedTuple):
    """All that the proof reads of a node. A model's layers have equal steps, and share a proof."""

    name: str
    inputs: tuple[_RotatedArray, ...]
    outputs: tuple[_RotatedArray, ...]
    params: tuple[tuple[str, Any], ...]


def rotation_of(x: Value, tables: Sequence[Value], nodes: Sequence[GraphNode]) -> Rotation | None:
    """Returns how the nodes, in order, turn x's rows, if they do. It numbers tables as listed."""
    numbers = {table: tables.index(table) for table in tables}

    def array(value: Value) -> _RotatedArray:
        number = numbers.setdefault(value, len(tables) + len(numbers))
        return _RotatedArray(
            number, value.shape, value.scalar, value in tables, "complex" in value.dtype
        )

    def step(node: GraphNode) -> _RotationStep:
        given = [(name, node.params[name]) for name in _PARAMS if name in node.params]
        params = tuple((name, tuple(each) if np.ndim(each) else each) for name, each in given)
        inputs, outputs = tuple(map(array, node.inputs)), tuple(map(array, node.outputs))
        return _RotationStep(node.name, inputs, outputs, params)

    return _rotation(array(x), tuple(map(step, nodes))) if x.size > 0 else None


@functools.lru_cache(maxsize=1024)
def _rotation(x: _RotatedArray, steps: tuple[_RotationStep, ...]) -> Rotation | None:
    # A row is the last axis, or the last two where one of them counts the halves of a pair.
    rows = [x.shape[-1:], x.shape[-2:]] if 2 in x.shape[-2:] else [x.shape[-1:]]
    narrow = (row for row in rows if math.prod(row) <= _WIDEST_ROW)
    found = (_rotation_in(_last_row(x, len(x.shape) - len(row), steps)) for row in narrow)
    return next(filter(None, found), None)


def _last_row(x: _RotatedArray, leading: int, steps: Sequence[_RotationStep]) -> _Row | None:
    shape = (1,) * leading + x.shape[leading:]
    positions = np.arange(math.prod(shape)).reshape(shape)
    known = {x: _Row(_each(lambda i: (_Term(i, 1, ()),), positions), leading)}
    for step in steps:
        given = [known[each] for each in step.inputs if each in known]
        others = [each for each in step.inputs if each.scalar is None and each not in known]
        if len({row[1:] for row in given}) != 1 or not all(each.is_table for each in others):
            return None
        if (made := _after(step, given, math.prod(x.shape[:leading]))) is None:
            return None
        if any(len(terms) > _MOST_TERMS for row in made for terms in row.elements.flat):
            return None
        known.update(zip(step.outputs, made, strict=True))
    return known[steps[-1].outputs[0]]


def _after(step: _RotationStep, given: list[_Row], rows: int) -> list[_Row] | None:
    (elements, leading, order), shape = given[0], step.outputs[0].shape
    if step.name in ("reshape", "squeeze", "broadcast_in_dim"):
        counts = (n for n in reversed(range(len(shape))) if math.prod(shape[:n]) == rows)
        if (leading := next(counts, -1)) < 0 or math.prod(shape) != math.prod(step.inputs[0].shape):
            return None
        return [_Row(elements.reshape((1,) * leading + shape[leading:]), leading, order)]
    if step.name == "transpose":
        permutation = dict(step.params)["permutation"]
        if sorted(permutation[:leading]) != list(range(leading)):
            return None
        if permutation[:leading] != tuple(range(leading)):
            order += (step.inputs[0].shape[:leading], permutation[:leading])
        return [_Row(elements.transpose(permutation), leading, order)]
    if any(each.shape[:leading] != step.inputs[0].shape[:leading] for each in step.outputs):
        is_product = step.name == "mul" and math.prod(shape[:leading]) == rows
        if not is_product:
            return None
    operands = [each.elements for each in given]
    made = _moved(step, operands, leading) or [_combined(step, operands)]
    shapes = ((1,) * leading + each.shape[leading:] for each in step.outputs)
    if [np.shape(each) for each in made] != list(shapes):
        return None
    return [_Row(each, leading, order) for each in made]


def _moved(step: _RotationStep, operands: list[np.ndarray], leading: int) -> list[Any] | None:
    params = dict(step.params)
    x: Any = operands[0]
    axis = params.get("axis", params.get("dimension", min(params.get("dimensions") or [leading])))
    if axis < leading or len(operands) != len(step.inputs):
        return None
    match step.name:
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            cuts = list(map(slice, params["start_indices"], params["limit_indices"], strides))
            return [x[(..., *cuts[leading:])]]
        case "split":
            return list(np.split(x, np.cumsum(params["sizes"])[:-1], axis))
        case "unstack":
            return [np.take(x, [i], axis).squeeze(axis) for i in range(x.shape[axis])]
        case "rev":
            return [np.flip(x, params["dimensions"])]
        case "concatenate":
            return [np.concatenate(operands, axis)]
        case "stack":
            return [np.stack(operands, axis)]
    return [x] if step.name in SAME else None


def _combined(step: _RotationStep, operands: list[np.ndarray]) -> Any:
    numbers = [each.scalar for each in step.inputs if each.scalar is not None]
    applied: list[Any] = [step.name, *operands]
    match applied:
        case "add", a, b:
            return a + b
        case "sub" | "complex", a, b:
            return a + _times(b, -1 if step.name == "sub" else 1j)
        case "negate", a:
            return _times(a, -1)
        case "mul", a if numbers:
            return _times(a, numbers[0])
        case "mul", a:
            is_complex = step.outputs[0].is_complex  # a table is then two real ones
            a = _by_table(a, next((x.number for x in step.inputs if x.is_table), -1))
            return a + _times(a, 1j) if is_complex else a
        case "real" | "imag", a:
            return _each(_real_part, _times(a, 1 if step.name == "real" else -1j))
    return None


def _times(elements: np.ndarray, number: complex) -> np.ndarray:
    return _each(lambda terms: tuple(t._replace(sign=t.sign * number) for t in terms), elements)


def _by_table(elements: np.ndarray, table: int) -> np.ndarray:
    def multiplied(place: int) -> tuple[_Term, ...]:
        return tuple(t._replace(tables=(*t.tables, (table, place))) for t in elements.flat[place])

    return _each(multiplied, np.arange(elements.size).reshape(elements.shape))


def _real_part(terms: tuple[_Term, ...]) -> tuple[_Term, ...]:
    return tuple(each._replace(sign=each.sign.real) for each in terms if each.sign.real)


def _each(function: Any, elements: np.ndarray) -> np.ndarray:
    made: np.ndarray = np.frompyfunc(function, 1, 1)(elements)
    return made


def _rotation_in(row: _Row | None) -> Rotation | None:
    """Each pair of results must mix one pair of x, with one of four terms negated."""
    if row is None or row.order or row.elements.size % 2:
        return None
    results, width = row.elements.ravel().tolist(), row.elements.size
    if any(len(terms) != 2 or any(len(t.tables) != 1 for t in terms) for terms in results):
        return None

    def pairs(are_neighbours: bool) -> list[tuple[int, int]]:
        half = width // 2
        return [(2 * i, 2 * i + 1) if are_neighbours else (i, i + half) for i in range(half)]

    def mixes(made: tuple[int, int], read: tuple[int, int]) -> bool:
        pair = [results[i] for i in made]
        signs = [each.sign for terms in pair for each in terms]
        reads_both = all({each.position for each in terms} == set(read) for terms in pair)
        return reads_both and signs.count(1) == 3 and signs.count(-1) == 1

    for reads, writes in itertools.product((False, True), repeat=2):
        if all(map(mixes, pairs(writes), pairs(reads))):
            return Rotation(width, reads, writes, _whole_tables(results, pairs(writes)))
    return None


def _whole_tables(
    results: Sequence[tuple[_Term, ...]], pairs: Sequence[tuple[int, int]]
) -> tuple[int, int] | None:
    cosines, sines = (t.tables[0][0] for t in sorted(results[0], key=lambda t: t.position))

    def is_plain(place: int, other: int, sign: int) -> bool:
        terms = _Term(place, 1, ((cosines, place),)), _Term(other, sign, ((sines, place),))
        return set(results[place]) == set(terms)

    are_plain = all(is_plain(a, b, -1) and is_plain(b, a, 1) for a, b in pairs)
    return (cosines, sines) if are_plain else None
