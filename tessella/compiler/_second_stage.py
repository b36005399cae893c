"""The second stage, after vmap, grad and remat: kernels, layouts and memory, and no values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tessella.compiler._epilogues import Epilogues
from tessella.compiler._footprint import footprint_of
from tessella.compiler._from_stablehlo import from_stablehlo
from tessella.compiler._layouts import choose_layouts
from tessella.compiler._matching import fusions_in
from tessella.compiler._storage import Storage, bodies
from tessella.core._op import Op, op_classes
from tessella.core._scope import Settings
from tessella.core._stock import StockOp
from tessella.core._tags import MODELLED, XLA, Computed, OnHost
from tessella.core._tensor import Tensor
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._passes import inline, live_nodes
from tessella.core.graph._vocabulary import COLLECTIVES

_FLOW = ("while", "cond", "shard_map")


def selected(symbols: Any, function: str, settings: Settings) -> Graph:
    """The offloaded function's graph, with each node's `launches` and `is_free` filled in."""
    stock = (cls for cls in op_classes() if issubclass(cls, StockOp))
    kernels = {name: cls for cls in stock for name in cls.computes}
    graph = inline(from_stablehlo(symbols, function, settings))
    for body in bodies(graph):
        _match(body, settings)
    storage = Storage(graph, kernels)
    for work in storage.work.values():
        epilogues = Epilogues(storage.uses)
        for node in work:
            if op := node.op or kernels[node.name].select(node):
                _assign(node, op)
                epilogues.take(node)
            node.is_free = op is not None
        epilogues.finish()
    given = set(graph.arguments)
    for body in bodies(graph):
        for value in body.arguments if body is not graph else ():
            _store(value, None if value.stored is not value else settings.activations)
        for node in (each for each in body.flat() if each.op):
            _settle(node, given)
    for body in bodies(graph):
        if settings.optimize and settings.device.family == "tensix":
            choose_layouts(body, settings.device)
        for node in body.flat():
            own = node.launches or (node.op.expanded() if node.op and not node.op.is_empty else ())
            node.launches = [*own, *storage.written.get(node, ())]
    graph.footprint = footprint_of(graph, settings.device)
    return graph


def lacking_kernels(graph: Graph) -> str:
    """Says which ops are left to the host, if any that work on arrays are."""
    names = {
        tag.name if isinstance(tag := node.params.get("tag"), OnHost) else _name(node)
        for body in bodies(graph)
        for node in body.flat()
        if not node.is_free and node.name not in (*_FLOW, *COLLECTIVES)
        if node.name != "tagged" or isinstance(node.params["tag"], OnHost)
        if any(each.size > 1 for each in node.outputs)
    }
    return ", ".join(sorted(names)) and (
        f"offload has no kernel for {', '.join(sorted(names))}, so the count leaves that out as "
        "host work; write it with other ops, or call it outside offload"
    )


def lacking_bits(graph: Graph) -> str:
    """Says which kernels keep XLA's values, if any do."""
    launches = (op for body in bodies(graph) for node in body.flat() for op in node.launches)
    names = ", ".join(sorted({op.name for op in launches if op.known_bits == XLA}))
    return names and (
        f"the chip's arithmetic for {names} is not known, so the values are XLA's; write it with "
        "other ops, or leave out strict=True"
    )


def _name(node: GraphNode) -> str:
    attributes = node.origin.attributes
    return (
        str(attributes["call_target_name"].value) if "call_target_name" in attributes else node.name
    )


def _match(body: Graph, settings: Settings) -> None:
    """For what the first stage could not see. The last node of each match stands for it."""
    nodes = list(body.flat())
    matches = fusions_in(nodes, body.results, settings.device, is_lowered=True)
    for match in matches:
        made = {value for node in match.inner for value in node.outputs}
        read = (x for node in (*match.inner, match.last) for x in node.inputs if x not in made)
        others = dict.fromkeys(x for x in read if x not in match.inputs)
        last = match.last
        if parts := {node.bound_as.bits for node in (*match.inner, last) if node.bound_as}:
            last.bound_as = Computed(XLA if XLA in parts else MODELLED)  # it has their values
        last.name, last.inputs, last.params = (
            "tagged",
            [*match.inputs, *others],
            {"tag": match.price},
        )
    inner = {node for match in matches for node in match.inner}
    kept = [*body.results, *(x for node in nodes if node not in inner for x in node.reads())]
    for node in inner.difference(live_nodes(nodes, kept)):
        node.name, node.inputs, node.outputs, node.is_free = "fused", [], [], True


def _assign(node: GraphNode, op: Op) -> None:
    node.op, node.can_move = _on_tiles(op, node) if isinstance(op, StockOp) else op, op.can_move
    for value, tensor in zip(node.outputs, op.results, strict=False):
        value.matrix = tensor if tensor.size == value.size else None


def _on_tiles(op: StockOp, node: GraphNode) -> StockOp:
    """If all that varies along the first axis is on the same tiles, the result is there too."""
    varying = [
        each
        for each in node.inputs
        if each.view.shape[:1] not in ((), (1,)) or each.stored.location.tiles
    ]
    places = {each.stored.location.tiles for each in varying}
    if len(places) != 1 or not (tiles := places.pop()) or op.tiles:
        return op
    own = op.on_tiles(node, varying, tiles)
    if own and own.result_tiles:
        node.outputs[0].location = varying[0].stored.location
    return own or op


def _settle(node: GraphNode, given: set[Value]) -> None:
    """Gives the op its arrays as they now lie, in the policy's formats, and its options."""
    op, settings = node.op, node.settings
    if op is None:
        return
    if node.can_move:
        formats: dict[int, str] = {}
        for i, value in enumerate(each.stored for each in node.inputs):
            if value.is_weight:
                own = settings.weights_format(is_matrix=op.is_matrix(i))
                _store(value, own)
                # Weights that two kernels want in different formats are loaded in both.
                formats |= (
                    {i: own} if own and "float" in value.dtype and not value.is_placed else {}
                )
            elif value in given and value.size > 1:
                _store(value, settings.activations)
        kept = node.inputs[0].stored.location.block_float if node.inputs else None
        for value in node.outputs:
            keeps = isinstance(op, StockOp) and op.keeps_format and kept
            _store(value, kept if keeps else settings.activations)
        found = enumerate(_found(op.operands, node.inputs))
        operands = [dataclasses.replace(x, dtype=formats.get(i, x.dtype)) for i, x in found]
        op = op.relocated(operands, _found(op.results, node.outputs))
    if node.bound_as:
        op = op.known_as(node.bound_as.bits)
    elif settings.values == "chip" and isinstance(op, StockOp) and op.bits == XLA and not op.rounds:
        op = op.known_as(MODELLED)
    node.op = op.within(settings)


def _store(value: Value, name: str | None) -> None:
    """A format that was set before stays."""
    if name and "float" in value.dtype and not (value.location.block_float or value.is_placed):
        value.location = dataclasses.replace(value.location, block_float=name)


def _found(tensors: Sequence[Tensor], values: Sequence[Value]) -> list[Tensor]:
    found = [value.tensor(each.shape) for each, value in zip(tensors, values, strict=False)]
    for tensor, value in zip(found, values, strict=False):
        stored = value.stored
        if not (stored.matrix or stored.location.home) and tensor.size == stored.size:
            stored.matrix = tensor
    return [*found, *tensors[len(found) :]]
