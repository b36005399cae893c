"""Which values of a graph depend on which, through calls, loops and branches too."""

import collections
from collections.abc import Callable, Iterable, Iterator

from tessella._jax_versions import scan_carries
from tessella.core.graph._graph import Graph, GraphNode, Value

Passes = Callable[[GraphNode], bool]
"""Says whether a search goes on through a node."""
_Edges = dict[Value, list[tuple[Value, GraphNode | None]]]


class Flow:
    """A value that enters or leaves a body is followed as if the body were written in its place."""

    def __init__(
        self, graph: Graph, operands: Callable[[GraphNode], list[Value]] = lambda node: node.inputs
    ) -> None:
        """`operands` gives the inputs of a node that its results are taken to depend on."""
        self._operands = operands
        self.nodes: list[GraphNode] = []
        """Those that do work of their own, at any depth, in program order."""
        self._readers: _Edges = collections.defaultdict(list)
        self._sources: _Edges = collections.defaultdict(list)
        self._add(graph)

    def after(self, starts: Iterable[Value], passes: Passes = lambda _: True) -> set[Value]:
        """Returns those values, and all that are made from them by nodes that pass."""
        return _reached(self._readers, starts, passes)

    def before(self, starts: Iterable[Value], passes: Passes = lambda _: True) -> set[Value]:
        """Returns those values, and all that they are made from by nodes that pass."""
        return _reached(self._sources, starts, passes)

    def _add(self, graph: Graph) -> None:
        for node in graph.nodes:
            through: GraphNode | None = None
            if pairs := list(_handed_on(node)):
                for region in node.regions:
                    self._add(region)
            else:
                self.nodes.append(through := node)
                pairs = [(x, y) for x in self._operands(node) for y in node.outputs]
            for source, reader in pairs:
                self._readers[source].append((reader, through))
                self._sources[reader].append((source, through))


def _reached(edges: _Edges, starts: Iterable[Value], passes: Passes) -> set[Value]:
    pending = list(reached := set(starts))
    while pending:
        for value, node in edges.get(pending.pop(), ()):
            if value not in reached and (node is None or passes(node)):
                reached.add(value)
                pending.append(value)
    return reached


def _handed_on(node: GraphNode) -> Iterator[tuple[Value, Value]]:
    """Yields each value that crosses the edge of one of the node's bodies, with what it becomes."""
    if node.name == "while":
        yield from _around_a_while(node)
    elif node.name in ("call", "shard_map", "scan", "cond"):
        operands = node.inputs[1:] if node.name == "cond" else node.inputs
        for body in node.regions:
            yield from zip(operands, body.arguments, strict=True)
            yield from zip(body.results, node.outputs, strict=True)
            if node.name == "scan":
                carried = (body.arguments[place] for place in scan_carries(node.origin))
                yield from zip(body.results, carried, strict=False)


def _around_a_while(loop: GraphNode) -> Iterator[tuple[Value, Value]]:
    """A jaxpr passes each body its own constants first. In StableHLO a loop carries everything."""
    test, body = loop.regions
    if "body_jaxpr" in loop.params and loop.params["body_jaxpr"].jaxpr is test.origin:
        test, body = body, test
    first, carried = loop.params.get("cond_nconsts", 0), len(loop.inputs) - len(loop.outputs)
    yield from zip([*loop.inputs[:first], *loop.inputs[carried:]], test.arguments, strict=True)
    yield from zip(loop.inputs[first:], body.arguments, strict=True)
    yield from zip(loop.inputs[carried:], loop.outputs, strict=True)
    for ends in (loop.outputs, test.arguments[first:], body.arguments[carried - first :]):
        yield from zip(body.results, ends, strict=True)
