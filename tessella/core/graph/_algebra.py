"""What the matchers ask of a graph, so that they know a function however it is spelled."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tessella.chips._description import Device
from tessella.core._tags import Included
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.graph._passes import readers_of
from tessella.core.graph._vocabulary import (
    ELEMENTWISE,
    RESHAPES,
    RETURNED,
    SAME,
    folded,
    in_dtype,
)

VIEWS = (*RESHAPES, *SAME)
IN_ORDER = tuple(name for name in VIEWS if name != "transpose")
"""The views that leave the elements in their order."""
_LONGEST_WAY_BACK = 24
_LOGICAL = ("and", "or", "not")
"""On integers these work on bits, which is not followed."""


def subject(
    nodes: Sequence[GraphNode], results: Sequence[Value], device: Device, *, is_lowered: bool
) -> Subject:
    _fold(nodes)
    return Subject(nodes, readers_of(nodes, results), device, is_lowered)


def _fold(nodes: Iterable[GraphNode]) -> None:
    """Marks the values that are made of constants alone."""
    for node in (each for each in nodes if len(each.outputs) == 1):
        numbers, (result,) = [each.scalar for each in node.inputs], node.outputs
        if node.name in (*VIEWS, *ELEMENTWISE, RETURNED):
            result.is_constant |= all(x.is_constant or x.data is not None for x in node.inputs)
        number = numbers[0] if node.name in (*RESHAPES, "pvary") else evaluated(node, numbers)
        if number is not None:
            result.scalar = float(number)


def evaluated(node: GraphNode, given: Sequence[Any]) -> Any:
    """Returns an elementwise node's value, as its dtype holds it. None if that is not known."""
    dtype = node.outputs[0].dtype
    if dtype == "bool":  # a large mask is worked out far sooner as booleans
        truths = (bool(x) if node.name in _LOGICAL and np.isscalar(x) else x for x in given)
        return folded(node.name, list(truths), node.params, bool)
    value = None if node.name in _LOGICAL else folded(node.name, given, node.params)
    return None if value is None else in_dtype(value, dtype)


def arrays(node: GraphNode) -> list[Value]:
    """The inputs that are no known number."""
    return [each for each in node.inputs if each.scalar is None]


def behind(value: Value, inner: list[GraphNode], names: Collection[str] = VIEWS) -> Value:
    """What the value is made from by such nodes, which are added to `inner`."""
    while (node := value.producer) and node.name in names and len(set(arrays(node))) == 1:
        inner.append(node)
        value = arrays(node)[0]
    return value


def behind_in_order(
    value: Value, inner: list[GraphNode], names: Collection[str] = VIEWS, *, free_axes: int = 0
) -> Value:
    """Works as `behind` does, but stops at a transpose that a chip would have to launch.

    The first `free_axes` axes may change places among themselves.
    """
    passed: list[GraphNode] = []
    first = behind(value, passed, names)
    moved = [] if value.is_constant else [node for node in passed if _reorders(node, free_axes)]
    inner += passed[: passed.index(moved[0])] if moved else passed
    return moved[0].outputs[0] if moved else first


def _reorders(node: GraphNode, free_axes: int) -> bool:
    """Returns whether the node is a transpose that changes the order of the stored elements."""
    if node.name != "transpose":
        return False
    stored = narrow_shape(node.inputs[0])
    axes = [max(axis, free_axes - 1) for axis in node.params["permutation"] if stored[axis] > 1]
    return axes != sorted(axes)


def narrow_shape(value: Value) -> tuple[int, ...]:
    """Returns its shape with 1 along the axes that it is a broadcast over."""
    known: dict[Value, tuple[int, ...]] = {}

    def visit(value: Value) -> tuple[int, ...]:
        if value not in known:
            known[value] = _narrow_shape(value, visit)
        return known[value]

    return visit(value)


def _narrow_shape(value: Value, of_operand: Callable[[Value], tuple[int, ...]]) -> tuple[int, ...]:
    node, ones = value.producer, (1,) * len(value.shape)
    if value.scalar is not None:
        return ones
    is_termwise = node and node.name in ELEMENTWISE and node.inputs
    if node and is_termwise and (value.dtype == "bool" or len(arrays(node)) == 1):
        return np.broadcast_shapes(ones, *map(of_operand, arrays(node)))
    if node is None or node.name not in (*VIEWS, RETURNED):
        return value.shape
    before = of_operand(node.inputs[0])
    if before == node.inputs[0].shape and node.name != "broadcast_in_dim":
        return value.shape
    sizes = {new: before[old] for old, new in axis_map(node).items()}
    spread = node.name == "broadcast_in_dim"
    return tuple(sizes.get(axis, 1 if spread else n) for axis, n in enumerate(value.shape))


def axis_map(node: GraphNode) -> dict[int, int]:
    """Where each axis of an elementwise node's or a view's operand goes, if it stays whole."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.name == "transpose":
        return {old: new for new, old in enumerate(node.params["permutation"])}
    if node.name == "broadcast_in_dim":
        return dict(enumerate(node.params["broadcast_dimensions"]))
    if node.name not in RESHAPES:
        return {axis: axis for axis in range(len(after))}
    places = {(math.prod(after[:i]), size): i for i, size in enumerate(after)}
    keys = ((i, (math.prod(before[:i]), size)) for i, size in enumerate(before))
    return {old: places[key] for old, key in keys if key in places}


def cone(last: GraphNode, stops: Collection[Value], known: Collection[Any]) -> list[GraphNode]:
    """The nodes that make the `known` values on the way from `stops` to `last`."""
    found: dict[GraphNode, None] = {}
    pending = list(last.inputs)
    while pending:
        value = pending.pop()
        if value in known and value not in stops and (n := value.producer) and n not in found:
            found[n] = None
            pending += n.inputs
    return list(found)


def is_scaling(node: GraphNode) -> bool:
    """Returns whether the node multiplies or divides one array by a number."""
    given = arrays(node)
    is_by_a_number = node.name in ("mul", "div") and len(given) == 1
    return is_by_a_number and (node.name == "mul" or given[0] is node.inputs[0])


def comes_from(value: Value, root: Value) -> bool:
    """Returns whether the value is made from the root, as far as a few steps back show."""
    level = {value}
    for _ in range(_LONGEST_WAY_BACK):
        if root in level:
            return True
        level = {x for each in level if each.producer for x in arrays(each.producer)}
    return False


def accepted(matches: Iterable[Match], found: Subject) -> Iterator[Match]:
    """The largest first, and none that overlaps another, or hides a value that is used."""
    taken, peeled = set[GraphNode](), collections.defaultdict[Value, list[GraphNode]](list)
    ordered = sorted(matches, key=lambda each: -len(set(each.inner)))
    for match in ordered:
        for value in match.inputs:
            peeled[value] += match.inner
    for match in ordered:
        # A view at its end is left to a match that reads what is behind it.
        behind_it = (peeled[value] for node in match.inner for value in node.outputs)
        if match.last.name in VIEWS and any(match.last in nodes for nodes in behind_it):
            continue
        own = {*match.inner, match.last}
        work = {n for n in own if n.name not in VIEWS} | {match.last}
        hidden = (v for n in work - {match.last} for v in n.outputs if v not in match.shown)
        is_whole = isinstance(match.price, Included) or all(
            _stays_in(v, own, found) for v in hidden
        )
        if is_whole and taken.isdisjoint(work) and match.last.outputs[0].size:
            taken |= work
            yield match


def _stays_in(value: Value, own: set[GraphNode], found: Subject) -> bool:
    return all(
        reader in own and (reader.name not in VIEWS or _is_hidden(reader, own, found))
        for reader in found.readers[value]
        if value.scalar is None
    )


def _is_hidden(view: GraphNode, own: set[GraphNode], found: Subject) -> bool:
    """The match's last node is the only one of which none of its own reads the result."""
    (result,) = view.outputs
    return own.isdisjoint(found.readers[result]) or _stays_in(result, own, found)
