"""The first stage, before differentiation: puts Tessella's primitives in place of JAX's ops."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from tessella._jax_versions import REMAT_PRIMITIVES
from tessella.chips._description import Device
from tessella.compiler._scope import settings_of
from tessella.core._op import op_classes
from tessella.core.graph._graph import Graph, GraphNode, Match, Value
from tessella.core.graph._passes import by_last, readers_of
from tessella.errors import TessellaError

_CONTAINERS = ("jit", "scan", "while", "cond", *REMAT_PRIMITIVES, "closed_call", "shard_map")
"""A function with a derivative rule of its own is left as it is."""


def substituted(graph: Graph, device: Device, placed: Mapping[Value, Any]) -> Any:
    """A jaxpr. The ops that are replaced stay in it, unused, for JAX to remove.

    Args:
        placed: for some arguments, an array with their placement.
    """
    matches = by_last(match for cls in op_classes() for match in cls.substitutes(graph))
    readers = readers_of(graph.nodes, graph.results)
    positions = {node: i for i, node in enumerate([*graph.nodes, None])}
    taken_over: dict[Value, Any] = {}
    eqns, traced = [], dict[Any, Any]()

    def variables(values: Iterable[Value]) -> list[Any]:
        return [taken_over.get(value, value.origin) for value in values]

    for node in graph.nodes:
        free = (m for m in matches[node] if not any(v in taken_over for v in _inner_results(m)))
        if match := next(free, None):
            inner = _inner_results(match)
            keeps = any(positions[each] > positions[node] for v in inner for each in readers[v])
            if eqn := _equation(match, keeps, device, placed, traced):
                eqns.append(eqn.replace(invars=variables(match.inputs)))
                taken_over.update(zip(inner, eqn.outvars[:-1], strict=False))
                continue
        by_variable = {id(value.origin): value for value in node.inputs}
        invars = variables(by_variable[id(var)] for var in node.origin.invars)
        eqns.append(node.origin.replace(invars=invars, params=_params(node, device)))
    return graph.origin.replace(eqns=eqns, outvars=variables(graph.results))


def _inner_results(match: Match) -> list[Value]:
    return [value for node in match.inner for value in node.outputs]


def _equation(
    match: Match, keeps: bool, device: Device, placed: Mapping[Value, Any], traced: dict[Any, Any]
) -> Any:
    """None if the chip cannot run it. Equal calls share a function, which is kept in `traced`."""

    def substitute(*arrays: jax.Array) -> Any:
        given = zip(match.inputs, arrays, strict=True)
        return match.function(
            [placed[v]._holding(x) if v in placed else x for v, x in given], device, keeps
        )

    last, avals = match.last.origin, tuple(value.origin.aval for value in match.inputs)
    key = match.function, keeps, avals, tuple(v if v in placed else None for v in match.inputs)
    function = traced.setdefault(key, jax.jit(substitute))
    try:
        with last.ctx.manager:
            (eqn,) = jax.make_jaxpr(lambda *xs: function(*xs))(*avals).eqns
    except TessellaError:
        return None
    (y,) = last.outvars
    if eqn.outvars[-1].aval.update(weak_type=False) != y.aval.update(weak_type=False):
        return None
    return eqn.replace(outvars=[*eqn.outvars[:-1], y], source_info=last.source_info)


def _params(node: GraphNode, device: Device) -> Any:
    """Its equation's, with the substitutes in its bodies."""
    eqn, regions = node.origin, {id(region.origin): region for region in node.regions}
    if eqn.primitive.name not in _CONTAINERS or settings_of(eqn.params.get("name", "")):
        return eqn.params

    def changed(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return substituted(regions[id(value)], device, {})
        if isinstance(value, ClosedJaxpr):
            return value.replace(jaxpr=changed(value.jaxpr))
        return tuple(map(changed, value)) if type(value) is tuple else value

    return {name: changed(value) for name, value in eqn.params.items()}
