"""Finds a rotary embedding: one array, whose halves or neighbours two tables mix."""

from collections.abc import Iterator
from typing import NamedTuple

from tessella.core.graph._algebra import VIEWS, arrays, behind
from tessella.core.graph._casts import behind_exactly, rounds
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.ops.rope._proof import Rotation, rotation_of

_CUTS = ("slice", "split", "unstack", "rev")
_JOINS = ("concatenate", "stack")
_LINEAR = (*VIEWS, *_CUTS, *_JOINS, "add", "sub", "negate", "mul", "real", "imag", "complex")
_OF_PAIRS = ("cast", "reshape")
_MOST_NODES = 40


class FoundRope(NamedTuple):
    last: GraphNode
    x: Value
    tables: list[Value]
    inner: list[GraphNode]
    rotation: Rotation


def rotations(found: Subject) -> Iterator[FoundRope]:
    order = {node: i for i, node in enumerate(found.nodes)}
    for last in found.named("add", *_JOINS):
        if "float" in last.outputs[0].dtype:  # a table may be as large as x, and on either side
            for each in filter(None, (_walked_back(last, order, side) for side in (1, -1))):
                yield from _with_surroundings(each, found)


def _walked_back(last: GraphNode, order: dict[GraphNode, int], side: int) -> FoundRope | None:
    """Goes back, latest first, until one array as large as the result is all that is left."""
    size, nodes, tables = last.outputs[0].size, list[GraphNode](), list[Value]()
    node, frontier = last, set(last.outputs)
    while len(nodes) < _MOST_NODES and node.name in _LINEAR:
        given = sorted(arrays(node)[::side], key=_table_first)
        if node.name == "mul" and len(given) == 2:
            tables.append(given.pop(0))
        nodes.append(node)
        frontier = frontier.difference(node.outputs).union(given)
        if len(frontier) == 1 and (x := next(iter(frontier))).size == size and tables:
            names = {each.name for each in nodes}
            if not (names & set(_CUTS) and names & set(_JOINS)):
                return None
            if rounds(nodes, x.dtype, behind_exactly(x, [], ("cast",)).dtype):
                return None
            rotation = rotation_of(x, tables, nodes[::-1])
            return rotation and FoundRope(last, x, tables, nodes[1:], rotation)
        producers = [made for each in frontier if (made := each.producer) and made in order]
        if not producers:
            return None
        node = max(producers, key=order.__getitem__)
    return None


def _table_first(value: Value) -> tuple[bool, int]:
    """A table comes from a sine or a cosine, or is the smaller."""
    whole = behind(value, [], (*VIEWS, *_CUTS, *_JOINS, "negate"))
    return not whole.producer or whole.producer.name not in ("sine", "cosine"), whole.size


def _with_surroundings(core: FoundRope, found: Subject) -> Iterator[FoundRope]:
    """With the reshapes and casts of x and of the result, and then with the tables' making."""
    inner, last = list(core.inner), core.last
    by_twos = any(each.outputs[0].shape[-1:] == (2,) for each in (*inner, last))
    x = behind_exactly(core.x, inner, _OF_PAIRS if by_twos else ("cast",))
    yield core._replace(x=x, inner=list(inner))
    while (after := found.only_reader(last.outputs[0])) and after.name in _OF_PAIRS:
        if after.name == "reshape" and last.outputs[0].shape[-1] != 2:
            break
        if rounds([last], x.dtype, after.outputs[0].dtype):
            break
        inner, last = [*inner, last], after
    yield core
    yield core._replace(last=last, x=x, inner=inner)
    pending, tables, making = list(core.tables), [], list[GraphNode]()
    while pending:
        node = (table := pending.pop()).producer
        if node and node.name in (*VIEWS, *_JOINS, "complex"):
            pending, making = pending + arrays(node), [*making, node]
        else:
            tables.append(table)
    yield FoundRope(last, x, tables, inner + making, core.rotation)
