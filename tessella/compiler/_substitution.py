"""Puts the primitives that have the chip's bits in place of JAX's ops. That changes values."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from tessella.chips._description import Device
from tessella.core._patterns import substitutions
from tessella.core.graph._graph import Graph, GraphNode, Match, Value
from tessella.core.graph._passes import by_last, readers_of
from tessella.errors import TessellaError


def substituted(
    graph: Graph, device: Device, placed: Mapping[Value, Any], policy_at: Callable[[GraphNode], Any]
) -> Any:
    """A jaxpr. The ops that are replaced stay in it, unused.

    Args:
        placed: for some arguments, an array with their placement.
    """
    matches = by_last(match for find in substitutions for match in find(graph, policy_at))
    readers = readers_of(graph.nodes, graph.results)
    positions = {node: i for i, node in enumerate([*graph.nodes, None])}
    taken_over: dict[Value, Any] = {}
    eqns, traced, made = [], dict[Any, Any](), dict[Any, Any]()

    def variables(values: Iterable[Value]) -> list[Any]:
        return [taken_over.get(value, value.origin) for value in values]

    for node in graph.nodes:
        if earlier := next(filter(None, (made.get(_call(m)) for m in matches[node])), None):
            taken_over[node.outputs[0]] = earlier
            continue
        free = (m for m in matches[node] if not any(v in taken_over for v in _inner_results(m)))
        if match := next(free, None):
            inner = _inner_results(match)
            keeps = any(positions[each] > positions[node] for v in inner for each in readers[v])
            if eqn := _equation(match, keeps, device, placed, traced):
                eqns.append(eqn.replace(invars=variables(match.inputs)))
                taken_over.update(zip(inner, eqn.outvars[:-1], strict=False))
                made[_call(match)] = eqn.outvars[-1]
                continue
        by_variable = {id(value.origin): value for value in node.inputs}
        invars = variables(by_variable[id(var)] for var in node.origin.invars)
        eqns.append(node.origin.replace(invars=invars))
    return graph.origin.replace(eqns=eqns, outvars=variables(graph.results))


def _call(match: Match) -> Any:
    return match.substitute, *match.inputs


def _inner_results(match: Match) -> list[Value]:
    return [value for node in match.inner for value in node.outputs]


def _equation(
    match: Match, keeps: bool, device: Device, placed: Mapping[Value, Any], traced: dict[Any, Any]
) -> Any:
    """None if the chip cannot run it. Equal calls share a function, which is kept in `traced`."""

    if (replacement := match.substitute) is None:
        return None

    def substitute(*arrays: jax.Array) -> Any:
        given = zip(match.inputs, arrays, strict=True)
        return replacement(
            [placed[v]._holding(x) if v in placed else x for v, x in given], device, keeps
        )

    last, avals = match.last.origin, tuple(value.origin.aval for value in match.inputs)
    key = match.substitute, keeps, avals, tuple(v if v in placed else None for v in match.inputs)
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
