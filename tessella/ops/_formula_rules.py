"""The derivative rules of a user's row kernel. Each derivative is another such kernel."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from tessella.kernels._request import extent_of
from tessella.numerics._derivatives import tangents, transposes
from tessella.numerics._expression import Extent, Node, full, operand
from tessella.numerics._formula import from_formula, to_formula
from tessella.ops._norm_across_chips import Bind
from tessella.ops._norm_call import NormCall
from tessella.ops._register import is_zero, zero_like


def jvp(bind: Bind, primals: Sequence[Any], changes: Sequence[Any], *, call: NormCall) -> Any:
    results, named = bind(call, *primals), dict(zip(call.operands, primals, strict=True))
    # A longer mark than any so far, so that a tangent's tangent has a name of its own.
    mark = " " + "'" * (1 + max(name.count("'") for name in (*named, *dict(call.results))))
    given = {n: t for n, t in zip(call.operands, changes, strict=True) if not is_zero(t)}
    inputs = {n: operand(n + mark, extent_of(n), t.dtype.name) for n, t in given.items()}
    nodes = {name + mark: node for name, node in tangents(_nodes(call), inputs).items()}
    derived = dataclasses.replace(
        call, mode="tangent", homes=(*call.homes, *((n + mark, home) for n, home in call.homes))
    )
    operands = named | {name + mark: change for name, change in given.items()}
    found = _launch(bind, derived, operands, nodes, {n + mark: t for n, t in call.results})
    names = (name + mark for name, _ in call.results)
    return results, [found.get(n, zero_like(r)) for n, r in zip(names, results, strict=True)]


def transpose(bind: Bind, cotangents: Sequence[Any], *operands: Any, call: NormCall) -> list[Any]:
    named = dict(zip(call.operands, operands, strict=True))
    wanted = {n: x.aval.dtype.name for n, x in named.items() if ad.is_undefined_primal(x)}
    known = {name: x for name, x in named.items() if name not in wanted}
    inputs = {}
    for (name, dtype), cotangent in zip(call.results, cotangents, strict=True):
        if is_zero(cotangent):
            continue
        own = name
        if extent_of(name) == Extent.PER_ROW:  # as terms that add up to it
            own, widths = f"full {name}", [(0, 0)] * (cotangent.ndim - 1)
            cotangent = jnp.pad(cotangent, [*widths, (0, named["x"].shape[-1] - 1)])
        known[own], inputs[name] = cotangent, operand(own, extent_of(own), dtype)
    nodes = transposes(_nodes(call), inputs, wanted)
    found = _launch(bind, dataclasses.replace(call, mode="backward"), known, nodes, wanted)
    return [found.get(name) for name in named]


def _nodes(call: NormCall) -> dict[str, Node]:
    nodes = from_formula(call.formula or ((), ()), keeps_stops=True)
    return {name: nodes[name] for name, _ in call.results}


def _launch(
    bind: Bind,
    call: NormCall,
    operands: Mapping[str, Any],
    nodes: Mapping[str, Node],
    dtypes: Mapping[str, str],
) -> dict[str, jax.Array]:
    nodes = {n: full(node) if extent_of(n) == Extent.FULL else node for n, node in nodes.items()}
    derived = dataclasses.replace(
        call,
        formula=to_formula(nodes),
        operands=tuple(operands),
        results=tuple((name, dtypes[name]) for name in nodes),
    )
    return dict(zip(nodes, bind(derived, *operands.values()), strict=True)) if nodes else {}
