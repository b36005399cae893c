"""Says where attention's heads are taken apart and joined.

A projection has a token's heads side by side, and attention needs a matrix for each head. An
operand that no projection makes, such as a cache, is taken to be stored by heads already.
"""

import dataclasses
import math
from collections.abc import Sequence

from tessella.chips._description import Device
from tessella.core._tags import Located
from tessella.core.graph._algebra import arrays, subject
from tessella.core.graph._graph import Graph, GraphNode, Subject, Value
from tessella.core.graph._passes import kernel_of
from tessella.core.graph._rewriting import Rewriter
from tessella.core.graph._vocabulary import ELEMENTWISE, FREE_CAST, WRITTEN_CAST
from tessella.ops.attention._op import Attention
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.heads._patterns import heads_in
from tessella.ops.matmul._op import Matmul
from tessella.ops.norm._op import Norm
from tessella.ops.rope._op import Rope

BY_ATTENTION = "by_attention"
"""The parameter of a reshape or a slice that attention, or the launch beside it, does as well."""
_VIEWS = ("reshape", "cast", "stored", FREE_CAST, WRITTEN_CAST)


def with_heads(graph: Graph, device: Device) -> Graph:
    """Returns the graph with the kernels for heads in place of the transposes that they can do."""
    rewriter = _HeadFinder()
    for body in graph.nested():
        rewriter.look_through(subject(body.nodes, body.results, device, is_lowered=True))
    return rewriter.graph(graph) if rewriter.changes else graph


class _HeadFinder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.changes: dict[GraphNode, dict[str, object]] = {}
        self._sources: dict[GraphNode, Value] = {}

    def look_through(self, found: Subject) -> None:
        for node in found.named("transpose", "tagged"):
            if isinstance(op := kernel_of(node), Attention) and op.can_move:
                self._attention(node, op, found)
            elif node.name == "transpose" and not node.outputs[0].is_weight:
                self._transpose(node, found)

    def visit(self, node: GraphNode) -> None:
        inputs = [self.read(self._sources[node])] if node in self._sources else None
        self.keep(node, inputs, **self.changes.get(node, {}))

    def _transpose(self, node: GraphNode, found: Subject) -> None:
        if not (heads := heads_in(node, found)):
            return
        (name, reshape), (x,), (y,) = heads, node.inputs, node.outputs
        params = {"from": x.shape, "apart": y.shape if name == "create_heads" else x.shape}
        last, first = (node, reshape) if name == "create_heads" else (reshape, node)
        self.changes[last] = {"name": name, "params": params}
        self._sources[last] = first.inputs[0]

    def _attention(self, node: GraphNode, op: Attention, found: Subject) -> None:
        ways = [_way_back(x) for x in (node.inputs[1:4] if op.is_backward else node.inputs[:3])]
        projections = [way.pop() if way and _is_product(way[-1]) else None for way in ways]
        for way, projection in zip(ways, projections, strict=True):
            self._spare_views(way if projection else _leading_views(way, found))
        after, readers = _way_on(node.outputs[0], found)
        self._spare_views(after)
        if op.is_backward:
            for y in node.outputs[1:]:
                self._spare_views(_way_on(y, found)[0])
            return
        widths = [each.inputs[0].shape[-1] for each in readers]
        widths += [each.outputs[0].shape[-1] for each in projections[:1] if each]
        heads, _, width = op.q.shape
        own = math.gcd(heads, max(min(widths, default=0) // width, 1))
        splits = tuple(bool(each) and own > 1 for each in projections)
        is_shared = op.is_decode and _unsliced(node.inputs[1]) is _unsliced(node.inputs[2])
        op = dataclasses.replace(
            op,
            splits=splits if own > 1 else (),
            sequences=heads // own if own > 1 else 1,
            joins=own > 1 and bool(readers),
            values_in_keys=is_shared and not any(splits),
        )
        self.changes[node] = {"params": {**node.params, "tag": op}}

    def _spare_views(self, nodes: Sequence[GraphNode]) -> None:
        for node in nodes:
            if node.name in ("reshape", "slice") and node not in self.changes:
                self.changes[node] = {"params": {**node.params, BY_ATTENTION: True}}


def _is_product(node: GraphNode) -> bool:
    is_pointwise = node.name == "conv2d" and math.prod(node.inputs[1].shape[:-2]) == 1
    return node.name == "matmul" or is_pointwise or isinstance(kernel_of(node), Matmul)


def _keeps_heads(node: GraphNode) -> bool:
    is_termwise = node.name in (*_VIEWS, *ELEMENTWISE, "slice")
    return is_termwise or isinstance(kernel_of(node), Elementwise | Rope | Norm | Located)


def _way_back(x: Value) -> list[GraphNode]:
    """Returns the nodes that x comes through with its heads as they are, and last their product."""
    way: list[GraphNode] = []
    while (node := x.producer) and (_keeps_heads(node) or _is_product(node)) and arrays(node):
        way.append(node)
        if _is_product(node):
            break
        x = max(arrays(node), key=lambda each: not (each.is_weight or each.is_constant))
    return way


def _leading_views(way: Sequence[GraphNode], found: Subject) -> list[GraphNode]:
    """Returns the first nodes of a way back, as far as they are views that nothing else reads."""
    views = []
    for node in way:
        if node.name not in (*_VIEWS, "slice") or not found.only_reader(node.outputs[0]):
            break
        views.append(node)
    return views


def _way_on(y: Value, found: Subject) -> tuple[list[GraphNode], list[GraphNode]]:
    """Returns the views that follow attention's result, and the products that read it."""
    views, products, pending = [], [], [y]
    while pending:
        for node in filter(None, found.readers[pending.pop()]):
            if node.name in _VIEWS:
                views.append(node)
                pending += node.outputs
            elif _is_product(node):
                products.append(node)
    return views, products


def _unsliced(x: Value) -> Value:
    while (node := x.producer) and node.name in (*_VIEWS, "slice"):
        x = node.inputs[0]
    return x
