"""Rounds the arguments and the results of an offloaded call where no kernel does."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import Var

from tessella.core._priced import Priced
from tessella.core._primitive import equation_of
from tessella.core.exact import _held
from tessella.core.exact._exact import Rounded, RoundedCotangent
from tessella.core.graph._flow import Flow
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._passes import readers_of
from tessella.core.graph._vocabulary import COPIES, ELEMENTWISE, RESHAPES, SAME

_STEPPING = ("floor", "ceil", "round_nearest_even", "round_nearest_afz")
_RANKING = ("sort", "top_k", "argmax", "argmin")
_CHOOSING = (*_STEPPING, *_RANKING)
"""These have no recipe that would round what they read, and rounding later is not the same."""
_NEED_ALL_BITS = ("compare", "sine", "cosine")
"""An argument that is compared may hold a sentinel, such as -999, or positions."""
_MOVING = frozenset((*RESHAPES, *SAME, *COPIES, "gather", "pvary"))


def with_rounded_arguments(jaxpr: Any, graph: Graph, formats: Mapping[Value, str | None]) -> Any:
    """Returns the jaxpr with the arguments rounded first that an op ranks or takes whole parts of.

    An argument that is read twice gets its gradient rounded, since that is a sum which no kernel
    has been bound to.
    """
    if not any(node.scope.values == "chip" and node.scope.activations for node in graph.nodes):
        return jaxpr
    flow, readers = Flow(graph), readers_of(graph.nodes, graph.results)

    def read_by(names: Sequence[str]) -> Iterator[Value]:
        return (x for node in flow.nodes if node.name in names for x in node.inputs)

    chosen_from = flow.before(read_by(_CHOOSING), lambda node: node.name in _MOVING)
    chosen_from -= flow.before(
        read_by(_NEED_ALL_BITS), lambda node: node.name in _MOVING or node.name in ELEMENTWISE
    )
    invars, eqns = list(jaxpr.invars), []
    for place, x in enumerate(graph.arguments):
        reader = next(filter(None, readers[x]), None)
        if not (reader and _has_format(reader, x) and (name := reader.scope.activations)):
            continue
        is_rounded = x in chosen_from and not (formats[x] or x.is_weight)
        if is_rounded or len(readers[x]) > 1:
            rounding = Rounded(name) if is_rounded else RoundedCotangent(name)
            invars[place] = Var(x.origin.aval)
            eqns.append(_applied(rounding, reader, invars[place], x.origin))
    return jaxpr.replace(invars=invars, eqns=[*eqns, *jaxpr.eqns])


def rounded_result(value: Value, formats: Mapping[Value, str | None]) -> Any:
    """Returns an equation that rounds the result to the policy's format, if no kernel has."""
    node = value.producer
    if not (node and _has_format(node, value)) or formats.get(value):
        return None
    name = _held.read_as(value, node.scope, is_matrix=False)
    is_placed_or_exact = not isinstance(node.params.get("op"), Priced | None)
    if name == value.dtype or (is_placed_or_exact and not node.regions):
        return None
    return _applied(Rounded(name), node, value.origin, Var(value.origin.aval))


def _has_format(node: GraphNode, value: Value) -> bool:
    """Returns whether the node's scope stores the value in another format than its dtype."""
    is_asked = node.scope.values == "chip" and node.scope.activations
    return bool(is_asked and "float" in value.dtype and value.size > 1)


def _applied(rounding: Any, beside: GraphNode, operand: Any, result: Any) -> Any:
    eqn = equation_of(rounding, beside.origin)
    return eqn.replace(invars=[operand], outvars=[result], effects=frozenset())
