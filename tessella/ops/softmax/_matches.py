"""Recognises a softmax by its values for a row, with the scale and the masks before it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tessella.core.graph._algebra import ROW, Spread, arrays, behind, cone, narrow_shape, spread
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._vocabulary import RESHAPES, SAME

MASKING = ("select", "add")
_BEFORE = (*SAME, *MASKING, "sub", "mul", "div", "transpose")
_EXPONENTIALS = ("exp", "exp2")
_FURTHEST_BACK = 8
HIDDEN = -1e3
"""A score that is this far down has no weight."""


class Found(NamedTuple):
    x: Value
    axis: int
    last: GraphNode
    inner: list[GraphNode]
    masks: list[Value]
    known: dict[Value, Spread]

    def axis_in(self, value: Value) -> int:
        return self.known[value].order.index(self.axis)

    @property
    def slope(self) -> float:
        """What x is multiplied by on its way to the exponential."""
        row = self.known[self.last.outputs[0]].row
        return float(np.log(row[-1] / row[0]) / (ROW[-1] - ROW[0]))


def unshifted(core: Found) -> Found:
    """From before each row's maximum is subtracted, which the kernel does itself."""
    node = behind(core.x, [], SAME).producer
    is_shift = node and node.name == "sub" and node.inputs[0].shape == core.x.shape
    if node and is_shift and (narrow_shape(node.inputs[1]) or (1,))[core.axis :][:1] == (1,):
        return core._replace(x=node.inputs[0])
    return core


def is_plain(core: Found) -> bool:
    """Whether it keeps x's axes, and has no mask but one that x is already hidden by."""
    (y,), before = core.last.outputs, core.x.producer
    is_in_order = y.shape == core.x.shape and core.known[y].order == tuple(range(len(y.shape)))
    if not core.masks or not before or before.name != "select":
        return is_in_order and not core.masks
    fill, mask = before.inputs[-1].scalar, behind(before.inputs[0], [])
    return is_in_order and core.masks == [mask] and fill is not None and fill <= HIDDEN


def hides(node: GraphNode, core: Found) -> bool:
    """Whether it selects by the mask that the softmax's operand is hidden by."""
    return node.name == "select" and [behind(node.inputs[0], [])] == core.masks


def exponentials(found: Subject) -> Iterator[GraphNode]:
    """With the custom functions that take one."""
    for node in found.named(*_EXPONENTIALS, "call"):
        inside = (
            each for region in node.regions for body in region.nested() for each in body.nodes
        )
        if any(each.name in _EXPONENTIALS for each in (node, *inside)):
            yield node


def softmaxes(found: Subject, exp: GraphNode) -> Iterator[Found]:
    """Those that take this exponential, each with more or less of what is around it."""
    for x in _roots(exp):
        known = spread(x, found, MASKING)
        for y, function in known.items():
            if (
                y.size == x.size
                and y.producer
                and y.producer.name not in RESHAPES
                and _is_softmax(function, x)
            ):
                inner, (axis,) = cone(y.producer, [x], known), function.axes
                if all(_lines_up(node, axis, known) for node in (*inner, y.producer)):
                    masks = dict.fromkeys(behind(each, inner) for each in function.others)
                    yield Found(x, axis, y.producer, inner, list(masks), known)


def scores_of(node: GraphNode) -> Value | None:
    """The operand of a scaling or a masking that it is applied to."""
    given = [each for each in arrays(node) if "float" in each.dtype]
    if node.name in RESHAPES:
        return next(iter(given), None)
    whole = [each for each in given if narrow_shape(each) == node.outputs[0].shape]
    if node.name in ("mul", "div") and len(given) > 1:
        return None
    # Of two such arrays, a mask is the one that no product led to.
    return max(whole, key=_is_from_a_product, default=None)


def _is_from_a_product(value: Value) -> bool:
    made = behind(value, [], (*_BEFORE, "reshape", "tanh")).producer
    return bool(made and made.name in ("dot_general", *MASKING))


def _roots(exp: GraphNode) -> Iterator[Value]:
    x = next((each for each in arrays(exp) if "float" in each.dtype), None)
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
    if function.axes[0] < 0 or function.axes[0] not in function.order:
        return False
    slopes = np.diff(np.log(row)) / np.diff(ROW)
    total = row.mean() * x.shape[function.axes[0]]
    return bool(slopes[0] and np.allclose(slopes, slopes[0]) and np.isclose(total, 1))


def _lines_up(node: GraphNode, axis: int, known: dict[Value, Spread]) -> bool:
    """Whether a statistic meets the row that it is of."""
    given = [(each, known[each]) for each in node.inputs if each in known]
    kept = [
        tuple(1 if own == axis else size for own, size in zip(function.order, x.shape, strict=True))
        for x, function in given
        if np.ndim(function.row)
    ]
    statistics = (x for x, function in given if not np.ndim(function.row))
    return not kept or all(narrow_shape(each) == kept[0] for each in statistics)
