"""Finds what is worked out once, when a model is loaded. Both stages of the compiler ask this."""

from tessella.core._tags import Located
from tessella.core.graph._graph import Graph, GraphNode
from tessella.core.graph._passes import deciding_inputs, kernel_of, rests_on_a_guess
from tessella.core.graph._rewriting import FLOW
from tessella.core.graph._vocabulary import COLLECTIVES, ON_DATA


def mark_loaded(graph: Graph, *, enters_bodies: bool) -> None:
    """Marks all that is made of weights and constants alone as a weight, or as a constant."""
    for node in graph.nodes:
        if enters_bodies and node.name in FLOW:
            _mark_bodies(node)
        if _declares_a_weight(node):
            node.inputs[-1].is_weight = True
            node.inputs[-1].is_guessed |= node.params["tag"].is_guessed
        given = deciding_inputs(node)
        if _runs_on_the_chip(node) or not all(x.is_weight or x.is_constant for x in given):
            continue
        is_data = node.name == "constant" and not node.outputs[0].is_constant
        is_worked_out = (bool(given) or node.name == "iota") and node.name not in ON_DATA
        for value in node.outputs:
            value.is_weight = is_data or any(x.is_weight for x in given)
            value.is_guessed = any(x.is_guessed for x in given)
            value.is_constant = not value.is_weight and (value.is_constant or is_worked_out)


def unmark_returned(graph: Graph) -> None:
    """Gives work on weights back to the chip, if the call returns it."""
    pending = list(graph.results)
    while pending:
        node = pending.pop().producer
        if node is None or node.name == "constant" or _declares_a_weight(node):
            continue
        if any(x.is_weight for x in node.outputs):
            for value in node.outputs:
                value.is_weight = False
            pending += node.inputs


def _mark_bodies(node: GraphNode) -> None:
    for body in node.regions:
        if node.name == "shard_map":
            for shard, whole in zip(body.arguments, node.inputs, strict=True):
                shard.is_weight, shard.is_guessed = whole.is_weight, whole.is_guessed
        mark_loaded(body, enters_bodies=True)


def _declares_a_weight(node: GraphNode) -> bool:
    return isinstance(tag := node.params.get("tag"), Located) and tag.is_weight


def _runs_on_the_chip(node: GraphNode) -> bool:
    is_placed = not getattr(kernel_of(node), "can_move", True)
    name = node.params.get("collective", node.name)
    return is_placed or name in (*FLOW, "scan", *COLLECTIVES) or rests_on_a_guess(node)
