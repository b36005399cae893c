"""Lets kernels take over their neighbours' work, and brings their operands to their shapes."""

import dataclasses

from tessella.chips._description import Device
from tessella.core._grouping import groups_in, with_groups
from tessella.core._meaning import Fused
from tessella.core._op import Op
from tessella.core._patterns import Axes, arrangements
from tessella.core.graph._algebra import subject
from tessella.core.graph._graph import Graph, GraphNode, Subject
from tessella.core.graph._groups import reshaped
from tessella.core.graph._loading import mark_loaded, unmark_returned
from tessella.core.graph._passes import kernel_of
from tessella.core.graph._rewriting import Rewriter, like
from tessella.core.graph._vocabulary import FREE_CAST, RESHAPES, WRITTEN_CAST, holds


def grouped(graph: Graph, device: Device) -> Graph:
    """Returns the graph with its weights marked, and with one node for each kernel's group."""
    mark_loaded(graph, enters_bodies=True)
    unmark_returned(graph)
    bodies = [subject(b.nodes, b.results, device, is_lowered=True) for b in graph.nested()]
    groups = [group for found in bodies for group in groups_in(found, _is_on_the_chip)]
    return with_groups(graph, groups, is_lowered=True)


def _is_on_the_chip(node: GraphNode) -> bool:
    is_loaded = node.outputs[0].is_weight or node.outputs[0].is_constant
    return not is_loaded and any(x.size != 1 for x in (*node.inputs, *node.outputs))


def arranged(graph: Graph, device: Device) -> Graph:
    """Returns the graph with each fused kernel's arrays in its shapes, and with its free casts."""
    nodes = (node for body in graph.nested() for node in body.nodes)
    has_any = any(node.name == "cast" or _has_arrangement(node) for node in nodes)
    return _Arranger(graph, device).graph(graph) if has_any else graph


def _has_arrangement(node: GraphNode) -> bool:
    return isinstance(op := kernel_of(node), Op) and op.kind in arrangements and op.can_move


class _Arranger(Rewriter):
    def __init__(self, graph: Graph, device: Device) -> None:
        super().__init__()
        self._axes: dict[Fused, tuple[Axes | None, ...]] = {}
        self._casts = {
            node: name
            for body in graph.nested()
            for found in [subject(body.nodes, body.results, device, is_lowered=True)]
            for node in found.named("cast")
            if (name := _done_by_another(node, found))
        }

    def visit(self, node: GraphNode) -> None:
        op, meaning = kernel_of(node), node.meaning
        if node in self._casts:
            self.keep(node, name=self._casts[node])
        elif _has_arrangement(node) and isinstance(meaning, Fused):
            if meaning not in self._axes:
                self._axes[meaning] = arrangements[op.kind](op, meaning.body)
            self._arrange(node, meaning, self._axes[meaning])
        else:
            self.keep(node)

    def _arrange(self, node: GraphNode, meaning: Fused, axes: tuple[Axes | None, ...]) -> None:
        if not axes:
            self.keep(node)
            return
        (*given, made), (y,) = axes, node.outputs
        given += [None] * (len(node.inputs) - len(given))
        inputs = [
            self.view(node, self.read(x), (reshaped(own.shape),)) if own else self.read(x)
            for x, own in zip(node.inputs, given, strict=True)
        ]
        result = like(y, shape=made.shape if made else y.shape)
        params = {**node.params, "orders": [own.order if own else () for own in (*given, made)]}
        meaning = dataclasses.replace(meaning, shapes=(result.shape,))
        self.add(node, inputs=inputs, outputs=[result], params=params, meaning=meaning)
        self.values[y] = self.view(node, result, (reshaped(y.shape),))


def _done_by_another(cast: GraphNode, found: Subject) -> str | None:
    """A reduction widens what it reads, and a fused product writes any format."""
    (x,), (y,) = cast.inputs, cast.outputs
    if "float" not in y.dtype or y.is_weight or cast.scope.activations:
        return None
    readers = found.readers[y]
    if (
        "float" in x.dtype
        and holds(y.dtype, x.dtype)
        and all(n and n.name == "reduce" for n in readers)
    ):
        return FREE_CAST
    if cast.bound and cast.bound.kernel:  # it has bits of its own
        return None
    while (maker := x.producer) and maker.name in RESHAPES and found.only_reader(x):
        if maker.inputs[0].size != x.size:
            return None
        x = maker.inputs[0]
    if not maker or not found.only_reader(x) or found.place(maker) < 0 or len(maker.outputs) > 1:
        return None
    op = kernel_of(maker)
    is_a_product = isinstance(op, Op) and op.contracts and op.can_move
    return WRITTEN_CAST if is_a_product or maker.name in ("matmul", "conv2d", "reduce") else None
