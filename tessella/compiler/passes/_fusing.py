"""Fuses what the first stage could not see, and drops the nodes that do nothing."""

from collections.abc import Sequence

from tessella.chips._description import Device
from tessella.compiler._from_stablehlo import described
from tessella.compiler._matching import fusions_in
from tessella.core._meaning import Fused
from tessella.core._tags import Tag
from tessella.core.graph._algebra import subject
from tessella.core.graph._graph import Graph, GraphNode, Match, Value
from tessella.core.graph._groups import permuted
from tessella.core.graph._passes import only_drops_axes, repeated_operand
from tessella.core.graph._rewriting import Rewriter
from tessella.core.graph._vocabulary import RESHAPES
from tessella.ops.sampling._patterns import searches_in

_KEPT_IF_UNREAD = ("tagged", "custom_call", "while", "cond", "shard_map", "unsized")
"""These may have effects, or have been kept by JAX for a reason."""


def simplified(graph: Graph, device: Device) -> Graph:
    """Returns the graph without `x * 1`, `x + 0` and sums over one term.

    A search whose extreme nothing reads becomes one node that gives only the indices.
    """
    # Making a subject works out the scalars.
    bodies = [subject(b.nodes, b.results, device, is_lowered=True) for b in graph.nested()]
    searches = {node for found in bodies for node in searches_in(found)}
    nodes = (node for body in graph.nested() for node in body.nodes)
    has_any = any(repeated_operand(node) or only_drops_axes(node) for node in nodes)
    return _Simplifier(searches).graph(graph) if has_any or searches else graph


class _Simplifier(Rewriter):
    def __init__(self, searches: set[GraphNode]) -> None:
        super().__init__()
        self._searches = searches

    def visit(self, node: GraphNode) -> None:
        if node.bound and node.bound.kernel:
            self.keep(node)
        elif x := repeated_operand(node):
            self.values[node.outputs[0]] = self.read(x)
        elif only_drops_axes(node):
            self.keep(node, [self.read(node.inputs[0])], name="reshape", params={})
        elif node in self._searches:
            self._search(node)
        else:
            self.keep(node)

    def _search(self, node: GraphNode) -> None:
        """The kernel searches along the last axis."""
        x, (axis,) = self.read(node.inputs[0]), node.params["axes"]
        order = (*(each for each in range(len(x.shape)) if each != axis), axis)
        rows, indices = self.view(node, x, (permuted(order),)), self.define(node.outputs[1])
        params = {"is_least": node.params["by"] == "argmin"}
        self.add(node, name="argmax", params=params, inputs=[rows], outputs=[indices], regions=[])


def fused(graph: Graph, device: Device) -> Graph:
    """Returns the graph with one tagged node for each fusion, and without what it stands for."""
    matches = [
        match
        for body in graph.nested()
        for match in fusions_in(
            body.nodes, body.results, device, is_lowered=True, can_bind=_has_one_kernels_values
        )
    ]
    return without_dead_nodes(_Fuser(matches).graph(graph) if matches else graph)


def _has_one_kernels_values(match: Match) -> bool:
    """Nodes that have the values of several kernels are priced as those."""
    work = (n for n in (*match.inner, match.last) if n.name not in RESHAPES)
    kernels = {id(node.bound) if node.bound and node.bound.kernel else None for node in work}
    return len(kernels) <= 1


class _Fuser(Rewriter):
    def __init__(self, matches: Sequence[Match]) -> None:
        super().__init__()
        self._matches = {match.last: match for match in matches}

    def visit(self, node: GraphNode) -> None:
        if not (match := self._matches.get(node)) or match.price is None:
            self.keep(node)
            return
        body, tag = self._body(match), match.price
        meaning = Fused(_name(tag), lambda: body, described(tag))
        # An export from before tag format 8 may have the values of several kernels.
        bound = next(filter(None, (each.bound for each in (node, *match.inner))), None)
        inputs = [self.read(x) for x in body.arguments]
        self.keep(node, inputs, name="tagged", params={"tag": tag}, meaning=meaning, bound=bound)

    def _body(self, match: Match) -> Graph:
        """Returns the match's nodes, with those that make the constants which they read."""
        nodes, pending = dict[GraphNode, None](), [match.last, *match.inner]
        while pending:
            nodes[node := pending.pop()] = None
            made = (x.producer for x in node.inputs if x.is_constant and x not in match.inputs)
            pending += [each for each in made if each and each not in nodes]
        ordered = _in_order(match.last, set(nodes), match.inputs)
        made_inside = {x for node in ordered for x in node.outputs}
        read = (x for node in ordered for x in node.inputs if x not in made_inside)
        others = [x for x in dict.fromkeys(read) if x not in match.inputs]
        return Graph([*match.inputs, *others], ordered, list(match.last.outputs))


def _in_order(last: GraphNode, nodes: set[GraphNode], inputs: Sequence[Value]) -> list[GraphNode]:
    """Returns those of the nodes that the last depends on, each after what it reads."""
    ordered: dict[GraphNode, None] = {}

    def add(node: GraphNode) -> None:
        for x in node.inputs:
            if x not in inputs and x.producer in nodes and x.producer not in ordered:
                add(x.producer)
        ordered[node] = None

    add(last)
    return list(ordered)


def _name(tag: Tag) -> str:
    return str(getattr(tag, "name", tag.kind))


def without_dead_nodes(graph: Graph) -> Graph:
    """Returns the graph without the nodes whose results nothing reads."""
    needed: set[Value] = set()

    def pruned(body: Graph) -> Graph:
        needed.update(body.results)
        kept = []
        for node in reversed(body.nodes):
            if (
                node.name in _KEPT_IF_UNREAD
                or not node.outputs
                or needed.intersection(node.outputs)
            ):
                needed.update(node.inputs)
                node.regions = [pruned(each) for each in node.regions]
                kept.append(node)
        return Graph(body.arguments, kept[::-1], body.results)

    return pruned(graph)
