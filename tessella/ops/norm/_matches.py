"""Finds the norms in a jaxpr's graph, each with the residual add before it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.arrays._placement import is_placed
from tessella.chips._description import Device
from tessella.core._arrays import as_array
from tessella.core.graph._algebra import IN_ORDER
from tessella.core.graph._graph import Graph, GraphNode, Match, Readers, Value
from tessella.core.graph._passes import readers_of
from tessella.ops.norm._algebra import FoundNorm, norm_of, product_of, read
from tessella.ops.norm._binding import norm

_WIDE = 2048
"""From this width on, the buffers for a residual can overflow L1 without ttnn foreseeing it."""
_MOST_NODES = 64
"""No spelling of a norm has more."""
_BETWEEN = (*IN_ORDER, "add", "mul")
_NEAR = 4
"""So many such nodes may stand between a norm and a matmul that shares its shards."""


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
        match = functools.partial(_match, node, found, dtype=dtype, options=options)
        if options:
            is_between = _is_from_matmul(x) and _is_for_matmul(y, readers)
            match = functools.partial(match, is_between_matmuls=is_between)
        is_sum = (
            (add := x.producer) and add.name == "add" and _are_terms(add.inputs, y.shape, dtype)
        )
        if add and is_sum and not (options and _keeps_its_add(x, node, readers)):
            yield match(add.inputs, [add])
        yield match([x], [])


def _options(policy: Any) -> tuple[tuple[str, Any], ...]:
    if policy is None or policy.norm != "ttnn":
        return ()
    names = "math_fidelity", "fp32_accumulate", "approximate"
    return ("strategy", "ttnn"), *((name, getattr(policy, name)) for name in names)


def _keeps_its_add(x: Value, last: GraphNode, readers: Readers) -> bool:
    """Returns whether ttnn's norm, which gives only y, should leave the sum x to an add.

    It must if x reaches anything but through the norm's last node.
    """
    if x.shape[-1] >= _WIDE:
        return True
    pending, seen = [x], {last}
    while pending:
        for node in readers[pending.pop()]:
            if node is None or len(seen) > _MOST_NODES:
                return True
            if node not in seen:
                seen.add(node)
                pending += node.outputs
    return False


def _is_from_matmul(x: Value, depth: int = _NEAR) -> bool:
    if not (node := x.producer) or node.name not in (*_BETWEEN, "dot_general") or not depth:
        return False
    whole = (each for each in node.inputs if each.size == x.size)
    return node.name == "dot_general" or any(_is_from_matmul(each, depth - 1) for each in whole)


def _is_for_matmul(y: Value, readers: Readers, depth: int = _NEAR) -> bool:
    return any(
        node.name == "dot_general"
        or (node.name in _BETWEEN and depth and _is_for_matmul(node.outputs[0], readers, depth - 1))
        for node in filter(None, readers[y])
    )


def _are_terms(values: Sequence[Value], shape: tuple[int, ...], dtype: str) -> bool:
    return all(not v.is_constant and (v.shape, v.dtype) == (shape, dtype) for v in values)


def _match(
    last: GraphNode,
    found: FoundNorm,
    terms: list[Value],
    inner: list[GraphNode],
    *,
    dtype: str,
    options: Any,
    is_between_matmuls: bool = False,
) -> Match:
    roles = dict(zip(("x", "residual"), terms, strict=False))
    roles |= {role: v for role, v in (("gamma", found.gamma), ("beta", found.beta)) if v}
    options = (("eps", found.eps), *options)
    dtypes = dtype, last.outputs[0].dtype
    function = _Fused(tuple(roles), found.subtracts_mean, options, *dtypes, is_between_matmuls)
    return Match(last, list(roles.values()), inner, substitute=function)


class _Fused(Frozen):
    roles: tuple[str, ...]
    centres: bool
    options: tuple[tuple[str, Any], ...]
    working_dtype: str
    result_dtype: str
    is_between_matmuls: bool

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
        own: dict[str, Any] = {"write_h": keeps_h, "is_between_matmuls": self.is_between_matmuls}
        *h, y = jax.tree.leaves(norm(operands, options, centres=self.centres, **own))
        return [*h, y.astype(self.result_dtype)]
