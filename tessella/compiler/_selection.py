"""The second stage, after vmap, grad and remat: a stock kernel for each op. It changes no value."""

from collections.abc import Mapping, Sequence
from typing import Any

from tessella.compiler._from_stablehlo import from_stablehlo
from tessella.compiler._storage import Storage
from tessella.core._op import op_classes
from tessella.core._stock import StockOp
from tessella.core.graph._graph import Graph, GraphNode, Match, Settings, Value
from tessella.core.graph._passes import by_last, inline


def selected(symbols: Any, function: str, settings: Settings) -> Graph:
    """The offloaded function's graph, with each node's `op` and `is_free` filled in."""
    stock = (cls for cls in op_classes() if issubclass(cls, StockOp))
    kernels = {name: cls for cls in stock for name in cls.computes}
    graph = inline(from_stablehlo(symbols, function, settings))
    storage = Storage(graph, kernels)
    for node in _fused(storage.work, storage.uses):
        op = kernels[node.name].select(node)
        node.op = _on_tiles(op, node) or op
    return graph


def _fused(nodes: Sequence[GraphNode], uses: Mapping[Value, int]) -> list[GraphNode]:
    """The nodes that are left. The last of each chain stands for it."""
    matches = by_last(match for cls in op_classes() for match in cls.fusions(nodes))
    absorbed = set[GraphNode]()
    for node in reversed(nodes):
        whole = (each for each in matches[node] if _hides_nothing_used(each, uses))
        if node not in absorbed and (match := next(whole, None)):
            node.name, node.inputs = match.name, match.inputs
            absorbed.update(match.inner)
    return [node for node in nodes if node not in absorbed]


def _hides_nothing_used(match: Match, uses: Mapping[Value, int]) -> bool:
    reads = [value.stored for node in (*match.inner, match.last) for value in node.inputs]
    return all(uses[node.outputs[0]] == reads.count(node.outputs[0]) for node in match.inner)


def _on_tiles(op: StockOp, node: GraphNode) -> StockOp | None:
    """If all that varies along the first axis is on the same tiles, the result is there too."""
    varying = [
        each
        for each in node.inputs
        if each.view.shape[:1] not in ((), (1,)) or each.stored.location.tiles
    ]
    places = {each.stored.location.tiles for each in varying}
    if len(places) != 1 or not (tiles := places.pop()):
        return None
    own = op.on_tiles(node, varying, tiles)
    if own and own.result_tiles:
        node.outputs[0].location = varying[0].stored.location
    return own
