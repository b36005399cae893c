"""Finds each softmax, with the scale and the masks before it."""

from collections.abc import Iterator
from typing import NamedTuple

from tessella.core.graph._algebra import (
    arrays,
    behind,
    behind_in_order,
    cone,
    is_scaling,
    narrow_shape,
)
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._spread import FunctionOfRoot, is_whole, spread
from tessella.core.graph._strides import Strides
from tessella.core.graph._vocabulary import RESHAPES, RETURNED, SAME
from tessella.ops.softmax._algebra import Exponentials, Proof, proved

MASKING = ("select", "add")
_BEFORE = (*SAME, *MASKING, RETURNED, "sub", "mul", "div", "transpose")
_FURTHEST_BACK = 10


class FoundSoftmax(NamedTuple):
    """Nodes that are proved to take a softmax of x along one axis."""

    x: Value
    axis: int
    last: GraphNode
    inner: list[GraphNode]
    others: list[Value]
    """The other arrays that they read."""
    known: dict[Value, FunctionOfRoot]
    proof: Proof

    def axis_in(self, value: Value) -> int | None:
        """Returns the axis of one of its values that the softmax is taken along, if one is."""
        row = self.known[self.last.outputs[0]].row
        return _axis_of(row, self.known[value].strides, value.shape, self.axis)

    def is_laid_out_as_x(self, value: Value) -> bool:
        is_in_order = self.known[value].strides == Strides.whole(self.x.size)
        return is_in_order and value.shape == self.x.shape


def exponentials(found: Subject) -> Iterator[GraphNode]:
    return found.named("exp", "exp2")


def softmaxes(found: Subject, exp: GraphNode) -> Iterator[FoundSoftmax]:
    """Yields those that take this exponential, each with more or less of what is around it."""
    cores = list(_from_each_root(found, exp))
    # From a late root, a guard that tests the scores themselves looks like one more mask.
    for place, core in enumerate(cores):
        earlier = (each for each in cores[place:] if each.last is core.last)
        if not any({*each.others} < {*core.others} for each in earlier):
            yield core


def _from_each_root(found: Subject, exp: GraphNode) -> Iterator[FoundSoftmax]:
    """Yields those from the latest root first."""
    for x in _roots(exp):
        known = spread(x, found, Exponentials())
        for y, function in known.items():
            last, row = y.producer, function.row
            if not last or last.name in RESHAPES or not row or not is_whole(y, function, x):
                continue
            if len(row.runs) > 1 or not (proof := proved(function.form, row, x.size)):
                continue
            inner = cone(last, [x], known)
            summed = next(node for node in inner if node.name == "reduce").params["axes"]
            axis = _axis_of(row, known[x].strides, x.shape, max(summed, default=0))
            if axis is not None:
                others = dict.fromkeys(behind_in_order(each, inner) for each in function.others)
                yield FoundSoftmax(x, axis, last, inner, list(others), known, proof)


def scores_of(node: GraphNode) -> Value | None:
    """Returns the operand that a scaling, a masking or a view is applied to."""
    given = [each for each in arrays(node) if "float" in each.dtype]
    if node.name in RESHAPES:
        return next(iter(given), None)
    if node.name in ("mul", "div") and not is_scaling(node):
        return None
    whole = [each for each in given if narrow_shape(each) == node.outputs[0].shape]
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


def _axis_of(
    row: Strides | None, strides: Strides, shape: tuple[int, ...], likeliest: int
) -> int | None:
    """Rows of one element lie along every axis of size 1, and then the likeliest is taken."""
    axes = [axis for axis, own in enumerate(strides.by_axis(shape) or ()) if own == row]
    return likeliest if likeliest in axes else max(axes, default=None)
