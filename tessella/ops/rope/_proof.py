"""Proves that nodes rotate pairs of elements in each row, by following every element of a row.

The nodes only move elements, add them and multiply them by tables. So one row stands for all, and
each of its elements is a short sum of x's elements with signs.
"""

import functools
import math
from collections.abc import Collection, Sequence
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
    tables: int
    """How many tables it has been multiplied by."""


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


def is_rotation(x: Value, tables: Collection[Value], nodes: Sequence[GraphNode]) -> bool:
    """Returns whether the nodes, in order, turn the halves or the neighbours of x's rows."""
    numbers: dict[Value, int] = {}

    def array(value: Value) -> _RotatedArray:
        number = numbers.setdefault(value, len(numbers))
        return _RotatedArray(
            number, value.shape, value.scalar, value in tables, "complex" in value.dtype
        )

    def step(node: GraphNode) -> _RotationStep:
        given = [(name, node.params[name]) for name in _PARAMS if name in node.params]
        params = tuple((name, tuple(each) if np.ndim(each) else each) for name, each in given)
        inputs, outputs = tuple(map(array, node.inputs)), tuple(map(array, node.outputs))
        return _RotationStep(node.name, inputs, outputs, params)

    return x.size > 0 and _is_rotation(array(x), tuple(map(step, nodes)))


@functools.lru_cache(maxsize=1024)
def _is_rotation(x: _RotatedArray, steps: tuple[_RotationStep, ...]) -> bool:
    # A row is the last axis, or the last two where one of them counts the halves of a pair.
    rows = [x.shape[-1:], x.shape[-2:]] if 2 in x.shape[-2:] else [x.shape[-1:]]
    return any(
        _rotates(_last_row(x, len(x.shape) - len(row), steps))
        for row in rows
        if math.prod(row) <= _WIDEST_ROW
    )


def _last_row(x: _RotatedArray, leading: int, steps: Sequence[_RotationStep]) -> _Row | None:
    shape = (1,) * leading + x.shape[leading:]
    positions = np.arange(math.prod(shape)).reshape(shape)
    known = {x: _Row(_each(lambda i: (_Term(i, 1, 0),), positions), leading)}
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
            return _times(a, 1, 1) + _times(a, 1j, 1) if is_complex else _times(a, 1, 1)
        case "real" | "imag", a:
            return _each(_real_part, _times(a, 1 if step.name == "real" else -1j))
    return None


def _times(elements: np.ndarray, number: complex, tables: int = 0) -> np.ndarray:
    def scaled(terms: tuple[_Term, ...]) -> tuple[_Term, ...]:
        return tuple(_Term(t.position, t.sign * number, t.tables + tables) for t in terms)

    return _each(scaled, elements)


def _real_part(terms: tuple[_Term, ...]) -> tuple[_Term, ...]:
    return tuple(each._replace(sign=each.sign.real) for each in terms if each.sign.real)


def _each(function: Any, elements: np.ndarray) -> np.ndarray:
    made: np.ndarray = np.frompyfunc(function, 1, 1)(elements)
    return made


def _rotates(row: _Row | None) -> bool:
    """Returns whether each pair of results mixes one pair of x, with one of four terms negated."""
    if row is None or row.elements.size % 2:
        return False
    results, half = row.elements.ravel().tolist(), row.elements.size // 2
    if any(len(terms) != 2 or any(each.tables != 1 for each in terms) for terms in results):
        return False
    pairings = [(i, i + half) for i in range(half)], [(2 * i, 2 * i + 1) for i in range(half)]

    def mixes(made: tuple[int, int], read: tuple[int, int]) -> bool:
        pair = [results[i] for i in made]
        signs = [each.sign for terms in pair for each in terms]
        reads_both = all({each.position for each in terms} == set(read) for terms in pair)
        return reads_both and signs.count(1) == 3 and signs.count(-1) == 1

    return any(all(map(mixes, made, read)) for made in pairings for read in pairings)
