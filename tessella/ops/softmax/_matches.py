"""Recognises a softmax by its values for a row, with the scale and the masks before it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tessella.core.graph._algebra import ROW, Spread, arrays, behind, cone, narrow_shape, spread
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._vocabulary import SAME

MASKING = ("select", "add")
_BEFORE = (*SAME, *MASKING, "sub", "mul", "div")
_FURTHEST_BACK = 8


class Found(NamedTuple):
    x: Value
    axis: int
    last: GraphNode
    inner: list[GraphNode]
    masks: list[Value]


def softmaxes(found: Subject, exp: GraphNode) -> Iterator[Found]:
    """Those that take this exponential, each with more or less of what is around it."""
    for x in _roots(exp):
        known = spread(x, found, MASKING)
        for y, function in known.items():
            if y.shape == x.shape and y.producer and _is_softmax(function, x):
                inner, (axis,) = cone(y.producer, [x], known), function.axes
                if all(_lines_up(node, x, axis, known) for node in (*inner, y.producer)):
                    masks = dict.fromkeys(behind(each, inner) for each in function.others)
                    yield Found(x, axis, y.producer, inner, list(masks))


def scores_of(node: GraphNode) -> Value | None:
    """The operand of a scaling or a masking that it is applied to."""
    given = [each for each in arrays(node) if "float" in each.dtype]
    whole = [each for each in given if narrow_shape(each) == node.outputs[0].shape]
    if node.name in ("mul", "div") and len(given) > 1:
        return None
    # Of two such arrays, a mask is the one that no product led to.
    return max(whole, key=_is_from_a_product, default=None)


def _is_from_a_product(value: Value) -> bool:
    made = behind(value, [], (*_BEFORE, "transpose", "reshape", "tanh")).producer
    return bool(made and made.name in ("dot_general", *MASKING))


def _roots(exp: GraphNode) -> Iterator[Value]:
    x: Value | None = exp.inputs[0]
    for _ in range(_FURTHEST_BACK):
        if x is None:
            return
        yield x
        x = scores_of(x.producer) if x.producer and x.producer.name in _BEFORE else None


def _is_softmax(function: Spread, x: Value) -> bool:
    """Of any multiple of the row. A sum was taken to have the whole axis's terms."""
    row = function.row
    if len(function.axes) != 1 or np.shape(row) != ROW.shape or not (row > 0).all():
        return False
    slopes = np.diff(np.log(row)) / np.diff(ROW)
    total = row.mean() * x.shape[function.axes[0]]
    return bool(slopes[0] and np.allclose(slopes, slopes[0]) and np.isclose(total, 1))


def _lines_up(node: GraphNode, x: Value, axis: int, known: dict[Value, Spread]) -> bool:
    """Whether a statistic meets the row that it is of."""
    if not any(each in known and np.ndim(known[each].row) for each in node.inputs):
        return True
    statistics = (each for each in node.inputs if each in known and not np.ndim(known[each].row))
    kept = tuple(1 if i == axis else size for i, size in enumerate(x.shape))
    return all(narrow_shape(each) == kept for each in statistics)
