"""The base of the passes that make a new graph of an old one, and leave the old one as it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._groups import Views

FLOW = ("while", "cond", "shard_map")
"""The control flow of StableHLO, whose bodies may read the values around them."""


class Rewriter:
    """Copies a graph. A pass overrides `visit`, and adds other nodes in place of some."""

    def __init__(self, *, enters_bodies: bool = True) -> None:
        self.enters_bodies = enters_bodies
        self.nodes: list[GraphNode] = []
        """Those of the body that is being written."""
        self.values: dict[Value, Value] = {}
        """The new value for each old one."""

    def graph(self, old: Graph) -> Graph:
        around, self.nodes = self.nodes, []
        arguments = self.enter(old)
        for node in old.nodes:
            self.visit(node)
        new = Graph(arguments, self.nodes, self.leave(old))
        self.nodes = around
        return new

    def enter(self, body: Graph) -> list[Value]:
        """Returns the arguments of a body that is about to be written."""
        return [self.define(each) for each in body.arguments]

    def leave(self, body: Graph) -> list[Value]:
        """Returns the results of a body that has been written."""
        return [self.read(each) for each in body.results]

    def visit(self, node: GraphNode) -> None:
        self.keep(node)

    def read(self, old: Value) -> Value:
        """Returns the new value. A jaxpr's literals and constants are met without a definition."""
        return self.values.get(old) or self.define(old)

    def define(self, old: Value) -> Value:
        self.values[old] = new = like(old)
        return new

    def keep(
        self, node: GraphNode, inputs: Sequence[Value] | None = None, **changes: Any
    ) -> GraphNode:
        """Adds a copy of the node, with these fields changed."""
        given = [self.read(each) for each in node.inputs] if inputs is None else list(inputs)
        enters = self.enters_bodies and node.name in FLOW
        regions = [self.graph(body) for body in node.regions] if enters else node.regions
        outputs = [self.define(each) for each in node.outputs]
        return self.add(node, **{"inputs": given, "outputs": outputs, "regions": regions} | changes)

    def add(self, beside: GraphNode, **changes: Any) -> GraphNode:
        """Adds a node that has the other's scope and settings."""
        self.nodes.append(node := dataclasses.replace(beside, **changes))
        return node

    def step(
        self,
        beside: GraphNode,
        name: str,
        params: Mapping[str, Any],
        x: Value,
        shape: Sequence[int],
    ) -> Value:
        """Adds a node that gives the elements of x in another shape, and returns its result."""
        result = like(x, shape=tuple(shape), order=())
        fields = {"inputs": [x], "outputs": [result], "regions": [], "bound": None, "order": ()}
        self.add(beside, name=name, params=params, meaning=None, **fields)
        return result

    def view(self, beside: GraphNode, x: Value, views: Views) -> Value:
        """Adds those of the views that change anything."""
        for view in views:
            shape = view.shape_after(x.shape)
            if view.is_permutation and list(view.sizes) != sorted(view.sizes):
                x = self.step(beside, "transpose", {"permutation": view.sizes}, x, shape)
            elif shape != x.shape:
                x = self.step(beside, "reshape", {}, x, shape)
        return x


def like(value: Value, **changes: Any) -> Value:
    """Returns a value that nothing makes yet, of which the same is known."""
    fields: dict[str, Any] = vars(value) | changes | {"producer": None}
    return Value(**fields)
