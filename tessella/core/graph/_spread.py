"""Works out, symbolically, every value that is a function of one array and of its statistics.

This module follows views, casts and reductions, and checks that each statistic meets the elements
that it was taken of. What the arithmetic means is left to an `Algebra`.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from tessella.core.graph._algebra import arrays, behind, comes_from
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._strides import Strides
from tessella.core.graph._vocabulary import ELEMENTWISE, RESHAPES, RETURNED, SAME, holds

_MOST_VALUES = 60


class Other(NamedTuple):
    """An operand that does not depend on the root, such as a mask or a norm's weight."""

    source: Value
    """The array that it is a view of."""
    strides: Strides | None
    """Which element of the source meets each of the root's. None where it meets a statistic."""


class Algebra(Protocol):
    """Gives each value a symbolic form. A method returns None for what it cannot express."""

    @property
    def root(self) -> Hashable:
        """The form of the array that all starts from."""

    def applied(self, node: GraphNode, operands: Sequence[Any]) -> Hashable | None:
        """Each operand of the elementwise node is a form, a float or an `Other`."""

    def reduced(self, node: GraphNode, form: Any, terms: int) -> Hashable | None: ...


class FunctionOfRoot(NamedTuple):
    """What is known of one value."""

    form: Any
    strides: Strides
    """Through the root."""
    row: Strides | None = None
    """The elements that each of its statistics is taken over. None if it has none."""
    others: tuple[Value, ...] = ()
    """The other arrays that it takes in."""
    rounded_to: str | None = None
    """A dtype that it was cast to, which cannot hold the root's. No arithmetic may follow that."""


def spread(root: Value, found: Subject, algebra: Algebra) -> dict[Value, FunctionOfRoot]:
    """Returns the values that the algebra can express as functions of the root."""
    known = {root: FunctionOfRoot(algebra.root, Strides.whole(root.size))}
    pending = collections.deque(found.readers[root] if root.size and "float" in root.dtype else ())
    while pending and len(known) < _MOST_VALUES:
        node = pending.popleft()
        if node is None or len(node.outputs) != 1 or node.outputs[0] in known:
            continue
        if node.outputs[0].size <= root.size and (result := _after(node, root, known, algebra)):
            known[node.outputs[0]] = result
            pending += found.readers[node.outputs[0]]
    return known


def _after(
    node: GraphNode, root: Value, known: dict[Value, FunctionOfRoot], algebra: Algebra
) -> FunctionOfRoot | None:
    if node.name == "select" and (choice := node.inputs[0].scalar) is not None:
        chosen = node.inputs[1 if choice else 2]
        return known.get(chosen) if len(node.inputs) == 3 else None
    if node.name in (*ELEMENTWISE, "integer_pow") and node.name != "cast":
        return _combined(node, root, known, algebra)
    if (given := known.get(node.inputs[0])) is None:
        return None
    if node.name in RESHAPES:
        strides = given.strides.viewed(node)
        return None if strides is None else given._replace(strides=strides)
    if node.name == "cast":
        return _cast(given, node.outputs[0].dtype, root)
    if node.name == "reduce":
        return _reduced(node, given, root, algebra)
    return given if node.name in (*SAME, RETURNED) else None


def _cast(given: FunctionOfRoot, dtype: str, root: Value) -> FunctionOfRoot | None:
    if given.rounded_to or "float" not in dtype:
        return given if dtype == given.rounded_to else None
    return given if holds(dtype, root.dtype) else given._replace(rounded_to=dtype)


def _reduced(
    node: GraphNode, given: FunctionOfRoot, root: Value, algebra: Algebra
) -> FunctionOfRoot | None:
    (x, *start), (result,) = node.inputs, node.outputs
    if "by" not in node.params or given.rounded_to or not is_whole(x, given, root):
        return None
    if node.params["by"] == "sum" and any(each.scalar != 0 for each in start):
        return None
    parts = given.strides.reduced(x.shape, node.params["axes"])
    if parts is None or given.row not in (None, parts[1]):
        return None
    form = algebra.reduced(node, given.form, x.size // result.size)
    return None if form is None else FunctionOfRoot(form, *parts, given.others)


def _combined(
    node: GraphNode, root: Value, known: dict[Value, FunctionOfRoot], algebra: Algebra
) -> FunctionOfRoot | None:
    (result,), given = node.outputs, [known[x] for x in node.inputs if x in known]
    missing = [x for x in arrays(node) if x not in known]
    rounded_to = next((each.rounded_to for each in given if each.rounded_to), None)
    rows = {each.row for each in given} - {None}
    only_picks = node.name == "select" and sum(x in known for x in node.inputs[1:]) == 1
    if len(rows) > 1 or (rounded_to and not only_picks):
        return None
    strides: Strides | None = Strides.of([(result.size, 0)])
    for x in (each for each in node.inputs if each in known):
        own = known[x].strides.broadcast(x.shape, result.shape)
        strides = strides.met_by(own) if strides and own else None
    if strides is None:
        return None
    frame = strides if result.size == root.size and not strides.repeats else None
    operands = [
        known[x].form if x in known else _other(x, result, frame) if x in missing else x.scalar
        for x in node.inputs
    ]
    form = algebra.applied(node, operands)
    # An operand that comes from the root may yet become known. The node is then visited again.
    if form is None or any(comes_from(each, root) for each in missing):
        return None
    others = dict.fromkeys([*(x for each in given for x in each.others), *missing])
    return FunctionOfRoot(form, strides, next(iter(rows), None), tuple(others), rounded_to)


def _other(operand: Value, result: Value, frame: Strides | None) -> Other:
    views: list[GraphNode] = []
    source = behind(operand, views, RESHAPES)
    strides: Strides | None = Strides.whole(source.size)
    for view in reversed(views):
        strides = strides and strides.viewed(view)
    strides = strides and strides.broadcast(operand.shape, result.shape)
    return Other(source, strides.in_order_of(frame) if strides and frame else None)


def is_whole(value: Value, known: FunctionOfRoot, root: Value) -> bool:
    """Returns whether the value has one element for each of the root's."""
    return value.size == root.size and not known.strides.repeats
