"""What the matchers ask of a graph, so that they know a function however it is spelled."""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tessella.chips._description import Device
from tessella.core._tags import Included
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.graph._passes import readers_of
from tessella.core.graph._vocabulary import ELEMENTWISE, RESHAPES, SAME, folded

PROBE = np.array([-30, -2.75, -1.5, -0.25, 0.5, 1.25, 2.75, 30])
"""A function is known by its values here."""
ROW = np.array([-2.75, -1.5, -0.25, 0.5, 1.25, 2.0])
"""And one that reduces, by its values for this row."""
VIEWS = (*RESHAPES, *SAME)
_LONGEST_SPREAD, _LONGEST_WAY_BACK = 60, 24


def subject(
    nodes: Sequence[GraphNode], results: Sequence[Value], device: Device, *, is_lowered: bool
) -> Subject:
    _fold(nodes)
    return Subject(nodes, readers_of(nodes, results), device, is_lowered)


def _fold(nodes: Iterable[GraphNode]) -> None:
    """Marks the values that are made of constants alone."""
    for node in (each for each in nodes if len(each.outputs) == 1):
        numbers, (result,) = [each.scalar for each in node.inputs], node.outputs
        if node.name in (*VIEWS, *ELEMENTWISE):
            result.is_constant |= all(x.is_constant or x.data is not None for x in node.inputs)
        number = numbers[0] if node.name in (*RESHAPES, "pvary") else evaluated(node, numbers)
        is_rounded = "int" in result.dtype and node.name in ("cast", "div")
        if number is not None:
            result.scalar = float(np.trunc(number) if is_rounded else number)


def evaluated(node: GraphNode, given: Sequence[Any]) -> Any:
    """An elementwise node's value, or that of a call of such nodes. None if it is not known."""
    if node.name != "call":
        return folded(node.name, given, node.params)
    if len(node.regions) != 1 or len(node.outputs) != 1 or any(x is None for x in given):
        return None
    (body,) = node.regions
    known = dict(zip(body.arguments, given, strict=False))
    for each in body.nodes:
        operands: list[Any] = [known.get(value, value.scalar) for value in each.inputs]
        spreads = each.name == "broadcast_in_dim" and np.ndim(operands[0]) == 0
        known |= dict.fromkeys(each.outputs, operands[0] if spreads else evaluated(each, operands))
    return known.get(body.results[0])


def arrays(node: GraphNode) -> list[Value]:
    """The inputs that are no known number."""
    return [each for each in node.inputs if each.scalar is None]


def behind(value: Value, inner: list[GraphNode], names: Collection[str] = VIEWS) -> Value:
    """What the value is made from by such nodes, which are added to `inner`."""
    while (node := value.producer) and node.name in names and len(set(arrays(node))) == 1:
        inner.append(node)
        value = arrays(node)[0]
    return value


def narrow_shape(value: Value) -> tuple[int, ...]:
    """With 1 along the axes that it is a broadcast over."""
    node = value.producer
    if value.scalar is not None:
        return (1,) * len(value.shape)
    if (
        node
        and node.name in ELEMENTWISE
        and node.inputs
        and (value.dtype == "bool" or len(arrays(node)) == 1)
    ):
        ones = (1,) * len(value.shape)
        return np.broadcast_shapes(ones, *map(narrow_shape, arrays(node)))
    if node is None or node.name not in VIEWS:
        return value.shape
    before = narrow_shape(node.inputs[0])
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


class Spread(NamedTuple):
    """A function of one array, which is reduced over its `axes` on the way."""

    row: Any
    """Its value for `ROW`: a number if it is a statistic."""
    order: tuple[int, ...]
    """The array's axis that each of its own is. One that a reshape made is negative."""
    axes: tuple[int, ...] = ()
    others: tuple[Value, ...] = ()
    """The other arrays that it takes in, and that were taken to change nothing."""


def spread(root: Value, found: Subject, neutral: Collection[str]) -> dict[Value, Spread]:
    """All that is a function of the root, and of other arrays only through `neutral` nodes."""
    known, pending = (
        {root: Spread(ROW, tuple(range(len(root.shape))))},
        collections.deque(found.readers[root]),
    )
    while pending and len(known) < _LONGEST_SPREAD:
        node = pending.popleft()
        if node is None or len(node.outputs) != 1 or node.outputs[0] in known:
            continue
        missing = [each for each in arrays(node) if each not in known]
        if any(comes_from(each, root) for each in missing if node.name in (*neutral, "call")):
            continue
        if (result := _spread_over(node, known, neutral)) is not None:
            known[node.outputs[0]] = result
            pending += found.readers[node.outputs[0]]
    return known


def comes_from(value: Value, root: Value) -> bool:
    """As far as a few steps back show."""
    level = {value}
    for _ in range(_LONGEST_WAY_BACK):
        if root in level:
            return True
        level = {x for each in level if each.producer for x in arrays(each.producer)}
    return False


def _spread_over(
    node: GraphNode, known: dict[Value, Spread], neutral: Collection[str]
) -> Spread | None:
    missing = [each for each in arrays(node) if each not in known]
    if (missing and node.name not in (*neutral, "call")) or known.keys().isdisjoint(node.inputs):
        return None
    given = [known[each] for each in node.inputs if each in known]
    axes = {each.axes for each in given} - {()}
    others = tuple(dict.fromkeys([*(x for each in given for x in each.others), *missing]))
    row, order, *_ = max(given, key=lambda each: (np.ndim(each.row), len(each.order)))
    if node.name == "call":
        inside = _spread_inside(node, known, neutral)
        row, order, own, _ = inside or (None, (), (), ())
        axes |= {own} - {()}
    elif node.name == "reduce":
        by, x = node.params.get("by"), node.inputs[0]
        axes.add(tuple(sorted(order[axis] for axis in node.params["axes"])))
        order = tuple(each for axis, each in enumerate(order) if axis not in node.params["axes"])
        count = x.size // max(node.outputs[0].size, 1)
        row = row.max() if by == "max" else row.mean() * count if by == "sum" else None
    elif missing:
        passes_through = node.name != "select" or node.inputs[0] not in known
        row = row if passes_through and len(given) == 1 else None
    elif node.name in RESHAPES:
        before = {new: order[old] for old, new in axis_map(node).items()}
        order = tuple(before.get(axis, ~axis) for axis in range(len(node.outputs[0].shape)))
    else:
        row = evaluated(node, [known[x].row if x in known else x.scalar for x in node.inputs])
    order = order or tuple(~axis for axis in range(len(node.outputs[0].shape)))  # a scalar spreads
    return (
        None if row is None or len(axes) > 1 else Spread(row, order, min(axes, default=()), others)
    )


def _spread_inside(
    call: GraphNode, known: dict[Value, Spread], neutral: Collection[str]
) -> Spread | None:
    """Of a function with a derivative rule of its own."""
    body = call.regions[0]
    passed = list(zip(body.arguments, call.inputs, strict=False))
    inside = {own: known[given] for own, given in passed if given in known}
    for own, given in passed:
        own.scalar = given.scalar
    _fold(body.nodes)
    for node in (each for each in body.nodes if len(each.outputs) == 1):
        if result := _spread_over(node, inside, neutral):
            inside[node.outputs[0]] = result
    return inside.get(body.results[0])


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
