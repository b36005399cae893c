"""Finds the norms in a jaxpr's graph, each with the residual add before it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.arrays._placement import is_placed
from tessella.chips._description import Device
from tessella.core._arrays import as_array
from tessella.core.graph._graph import Graph, GraphNode, Match, Value
from tessella.core.graph._passes import readers_of
from tessella.ops.norm._algebra import FoundNorm, norm_of, product_of, read
from tessella.ops.norm._binding import norm


def norms_in(graph: Graph, policy_at: Callable[[GraphNode], Any]) -> Iterator[Match]:
    known, readers = read(graph.nodes), readers_of(graph.nodes, graph.results)
    norms = {
        node: found
        for node in graph.nodes
        if len(node.outputs) == 1
        and (y := node.outputs[0]) in known
        and (found := norm_of(product_of(y, known), y.shape))
    }
    for node, found in norms.items():
        (y,), x = node.outputs, found.x
        if all(each in norms and norms[each].x is x for each in readers[y]):
            continue  # only the rest of the same norm reads it
        # x is never rounded.
        dtype = x.dtype if jnp.dtype(x.dtype).itemsize >= jnp.dtype(y.dtype).itemsize else y.dtype
        options = _options(policy_at(node))
        if (add := x.producer) and add.name == "add" and _are_terms(add.inputs, y.shape, dtype):
            yield _match(node, found, add.inputs, [add], dtype, options)
        yield _match(node, found, [x], [], dtype, options)


def _options(policy: Any) -> tuple[tuple[str, Any], ...]:
    if policy is None or policy.norm != "ttnn":
        return ()
    own = ((name, getattr(policy, name)) for name in ("math_fidelity", "fp32_accumulate"))
    return ("strategy", "ttnn"), *own


def _are_terms(values: Sequence[Value], shape: tuple[int, ...], dtype: str) -> bool:
    return all(not v.is_constant and (v.shape, v.dtype) == (shape, dtype) for v in values)


def _match(
    last: GraphNode,
    found: FoundNorm,
    terms: list[Value],
    inner: list[GraphNode],
    dtype: str,
    options: Any,
) -> Match:
    roles = dict(zip(("x", "residual"), terms, strict=False))
    roles |= {role: v for role, v in (("gamma", found.gamma), ("beta", found.beta)) if v}
    options = (("eps", found.eps), *options)
    function = _Fused(tuple(roles), found.subtracts_mean, options, dtype, last.outputs[0].dtype)
    return Match(last, list(roles.values()), inner, substitute=function)


class _Fused(Frozen):
    roles: tuple[str, ...]
    centres: bool
    options: tuple[tuple[str, Any], ...]
    working_dtype: str
    result_dtype: str

    def __call__(self, given: Sequence[Any], device: Device, keeps_h: bool) -> list[jax.Array]:
        def prepared(role: str, operand: Any) -> Any:
            array = as_array(role, operand)
            if role in ("x", "residual"):
                array = array.astype(self.working_dtype)
            else:
                array = (array if array.dtype.name in device.dtypes else array.astype("f")).ravel()
            keeps_place = is_placed(operand) and array.shape == operand.shape
            return operand._holding(array) if keeps_place else array

        operands = {role: prepared(role, x) for role, x in zip(self.roles, given, strict=True)}
        options: Any = dict(self.options, device=device)
        *h, y = jax.tree.leaves(norm(operands, options, centres=self.centres, write_h=keeps_h))
        return [*h, y.astype(self.result_dtype)]
