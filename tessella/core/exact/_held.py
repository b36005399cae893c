"""What is known of each array before kernels are chosen: its format, and whether it is a weight."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import Literal

from tessella._frozen import Frozen
from tessella._jax_versions import scan_carries
from tessella.core._op import PrimitiveOp
from tessella.core._scope import Settings
from tessella.core._tags import Located
from tessella.core.graph._algebra import behind
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._loading import mark_loaded
from tessella.core.graph._vocabulary import COPIES, RESHAPES, SAME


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
    scalar: float | None = None
    """The number that a body's argument is everywhere, if there is one."""
    order: tuple[int, ...] = ()
    """The order in which its axes are stored, unless that is their own."""

    def batched(self) -> "Held":
        """Returns the same for a batch of such arrays, along a new first axis."""
        order = (0, *(axis + 1 for axis in self.order)) if self.order else ()
        return dataclasses.replace(self, order=order)


UNKNOWN = Held()


def mark_given(graph: Graph, given: Sequence[Held]) -> None:
    """Marks a jaxpr's weights and constants, with all that is made of them alone."""
    for value, held in zip(graph.arguments, given, strict=True):
        value.is_weight, value.is_constant = held.is_weight, held.is_constant
        value.is_guessed = held.is_guessed
        value.order = held.order if len(held.order) == len(value.shape) else ()
    literals = (x for node in graph.nodes for x in node.inputs if isinstance(x.origin, Literal))
    for value in (*graph.constants, *(x for x in literals if x.shape)):
        value.is_weight = True
    mark_loaded(graph, enters_bodies=False)


def format_of(value: Value, node: GraphNode, formats: Mapping[Value, str | None]) -> str | None:
    """Of a result of a node that is bound to no kernel."""
    op = node.params.get("op")
    if isinstance(op, PrimitiveOp) and op.keeps_dtypes and node.scope.activations:
        return value.dtype
    if where := getattr(op, "where", None):
        return where.block_float or formats.get(node.inputs[0])
    own = {formats.get(each) for each in node.inputs if "float" in each.dtype}
    keeps = node.name in (*RESHAPES, *SAME, *COPIES, "pvary")
    keeps &= node.name != "cast" or node.scope.activations is not None
    if keeps and "float32" in own and None not in own:  # a join keeps the wider part's bits
        return "float32"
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
