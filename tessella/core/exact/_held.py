"""What is known of each array before kernels are chosen: its format, and whether it is a weight.

The second stage finds the same for itself, from the lowered program.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import Literal

from tessella._frozen import Frozen
from tessella._jax_versions import scan_carries
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._tags import Located
from tessella.core.graph._algebra import behind
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._passes import deciding_inputs, rests_on_a_guess
from tessella.core.graph._vocabulary import COLLECTIVES, COPIES, ON_DATA, RESHAPES, SAME


class Held(Frozen):
    format: str | None = None
    """If None, whatever reads it has the host bring it to the format of its own scope."""
    is_weight: bool = False
    is_constant: bool = False
    where: Located | None = None
    """If the caller has placed it. ttnn's own choice of a K block depends on that."""
    is_guessed: bool = False
    """Whether it is made from weights that the caller did not name."""
    is_drawn: bool = False
    """Whether it is random numbers that are still being shaped."""
    is_angle: bool = False
    """Whether it is a body's result of which only a sine is taken."""


UNKNOWN = Held()


def mark_loaded(graph: Graph, given: Sequence[Held]) -> None:
    """Marks the weights and the constants, with all that is made of them alone."""
    for value, held in zip(graph.arguments, given, strict=True):
        value.is_weight, value.is_constant = held.is_weight, held.is_constant
        value.is_guessed = held.is_guessed
    for value in graph.constants:
        value.is_weight = True
    for node in graph.nodes:
        for value in (x for x in node.inputs if isinstance(x.origin, Literal) and x.shape):
            value.is_weight = True
        op = node.params.get("op")
        op = getattr(op, "price", op)
        is_fixed = all(x.is_weight or x.is_constant for x in deciding_inputs(node))
        if is_fixed and (not isinstance(op, Op) or op.can_move) and not _runs_on_the_chip(node):
            for value in node.outputs:
                value.is_weight = any(x.is_weight for x in node.inputs)
                value.is_guessed = any(x.is_guessed for x in node.inputs)
                value.is_constant = not value.is_weight and node.name not in ON_DATA


def unmark_returned(graph: Graph) -> None:
    """Work on weights is the chip's if the call returns it."""
    pending = list(graph.results)
    while pending:
        if (node := pending.pop().producer) and any(x.is_weight for x in node.outputs):
            for value in node.outputs:
                value.is_weight = False
            pending += node.inputs


def _runs_on_the_chip(node: GraphNode) -> bool:
    is_flow = node.name in ("scan", "while", "cond", "shard_map")
    return is_flow or node.name in COLLECTIVES or rests_on_a_guess(node)


def format_after(node: GraphNode, formats: Mapping[Value, str | None]) -> str | None:
    """Of a node that is bound to no kernel."""
    if where := getattr(node.params.get("op"), "where", None):
        return where.block_float or formats.get(node.inputs[0])
    own = {formats.get(each) for each in node.inputs if "float" in each.dtype}
    keeps = node.name in (*RESHAPES, *SAME, *COPIES, "pvary")
    keeps &= node.name != "cast" or node.settings.activations is not None
    return own.pop() if keeps and len(own) == 1 else None


def read_as(value: Value, settings: Settings, *, is_matrix: bool) -> str:
    """The format of an operand that has none yet."""
    if "float" not in value.dtype:
        return value.dtype
    if value.is_weight or value.is_constant or value.size == 1 or is_looked_up(value):
        return settings.weights_format(is_matrix=is_matrix and value.is_weight) or value.dtype
    return settings.activations or value.dtype


def is_looked_up(value: Value) -> bool:
    """Rows of a table of weights, which keep its format."""
    node = behind(value, [], (*RESHAPES, *SAME)).producer
    return bool(node and node.name == "gather" and node.inputs[0].is_weight)


def in_body(eqn: Any, body: Any, held: Sequence[Held]) -> list[Held]:
    """For the arguments of one of the equation's bodies. What a loop carries is unknown."""
    params, count = eqn.params, len(body.invars)
    own = list(held[len(held) - count :])
    if eqn.primitive.name == "while":
        start = 0 if body is params["cond_jaxpr"].jaxpr else params["cond_nconsts"]
        fixed = count - len(eqn.outvars)
        return [*held[start : start + fixed], *[UNKNOWN] * (count - fixed)]
    if eqn.primitive.name == "scan":
        for place in scan_carries(eqn):
            own[place] = UNKNOWN
    return own
