"""Rewrites the norms in a jaxpr, each with the residual add before it, as the fused primitives."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from tessella._jax_versions import REMAT_PRIMITIVES
from tessella.arrays._placement import is_placed
from tessella.chips._description import Device
from tessella.errors import ClockError, TessellaError
from tessella.ops._clock._offloaded._scope import scope_of
from tessella.ops._counter_primitive import cycle_count_p
from tessella.ops._norm_binding import norm as fused_norm
from tessella.profiling._norm_algebra import Norm, norm_of, product_of, read

_CONTAINERS = ("jit", "scan", "while", "cond", *REMAT_PRIMITIVES, "closed_call", "shard_map")
"""A function with a derivative rule of its own is left as it is."""


def check_no_counters(jaxpr: Jaxpr) -> Jaxpr:
    if any(eqn.primitive is cycle_count_p for eqn in jaxpr.eqns):
        raise ClockError(
            "a counter inside offload cannot see the offloaded ops; write measure(offload(fn)), or "
            "read the counter outside"
        )
    for eqn in jaxpr.eqns:
        _map_bodies(eqn.params, check_no_counters)
    return jaxpr


def with_fused_norms(jaxpr: Any, device: Device, placed: Mapping[Var, Any]) -> Any:
    """The ops that are replaced stay, unused, for JAX to remove.

    Args:
        placed: for some arguments, an array with their placement.
    """
    known = read(jaxpr.eqns, {})
    found = (
        (var, norm_of(product_of(var, known), var.aval.shape))
        for eqn in jaxpr.eqns
        for var in eqn.outvars
        if var in known and len(eqn.outvars) == 1
    )
    norms = {var: norm for var, norm in found if norm}
    readers: dict[Any, list[JaxprEqn | None]] = collections.defaultdict(list)
    for reader, variables in (*((eqn, eqn.invars) for eqn in jaxpr.eqns), (None, jaxpr.outvars)):
        for var in variables:
            if isinstance(var, Var):
                readers[var].append(reader)
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    positions = {id(eqn): i for i, eqn in enumerate(jaxpr.eqns)}

    def is_last(var: Any) -> bool:
        """Whether anything but the rest of the same norm reads it."""
        longer = (r and len(r.outvars) == 1 and norms.get(r.outvars[0]) for r in readers[var])
        return not all(each and each.x is norms[var].x for each in longer)

    renamed: dict[Var, Var] = {}

    def current(variables: Any) -> list[Any]:
        return [renamed.get(var, var) if isinstance(var, Var) else var for var in variables]

    eqns, traced = [], dict[Any, Any]()
    for i, eqn in enumerate(jaxpr.eqns):
        y, fused = eqn.outvars[0] if eqn.outvars else None, None
        if y in norms and is_last(y):
            norm = norms[y]
            add = makers.get(norm.x)
            terms = (
                add.invars
                if add and norm.x not in renamed and _is_residual_add(add, y)
                else [norm.x]
            )
            is_read_later = any(r is None or positions[id(r)] > i for r in readers[norm.x])
            write_h = len(terms) > 1 and is_read_later
            fused = _fused_eqn(eqn, norm, terms, write_h, device, placed, traced)
        if fused:
            fused = fused.replace(invars=current(fused.invars))
            renamed |= {norm.x: fused.outvars[0]} if len(fused.outvars) > 1 else {}
            eqns.append(fused)
            continue
        params = eqn.params
        if eqn.primitive.name in _CONTAINERS and not scope_of(params.get("name", "")):
            params = _map_bodies(params, lambda inner: with_fused_norms(inner, device, {}))
        eqns.append(eqn.replace(invars=current(eqn.invars), params=params))
    return jaxpr.replace(eqns=eqns, outvars=current(jaxpr.outvars))


def _computed_in(x: Any, y: Any) -> Any:
    """The dtype of the fused norm. x is never rounded."""
    return x.aval.dtype if x.aval.dtype.itemsize >= y.aval.dtype.itemsize else y.aval.dtype


def _is_residual_add(add: Any, y: Any) -> bool:
    kind = y.aval.shape, _computed_in(add.outvars[0], y)
    return add.primitive.name == "add" and all(
        not hasattr(term, "val") and (term.aval.shape, term.aval.dtype) == kind
        for term in add.invars
    )


def _fused_eqn(
    last: Any,
    norm: Norm,
    terms: Any,
    write_h: bool,
    device: Device,
    placed: Mapping[Var, Any],
    traced: dict[Any, Any],
) -> JaxprEqn | None:
    """None if the chip cannot run it. Equal norms share a function, which is kept in `traced`."""
    (y,) = last.outvars
    named: dict[str, Any] = dict(zip(("x", "residual"), terms, strict=False)) | {
        "gamma": norm.gamma,
        "beta": norm.beta,
    }
    named = {name: var for name, var in named.items() if var is not None}

    def fused_norm_call(*arrays: jax.Array) -> list[jax.Array]:
        operands: dict[str, Any] = {}
        for (name, var), array in zip(named.items(), arrays, strict=True):
            if name in ("gamma", "beta"):
                array = jnp.ravel(
                    array if array.dtype.name in device.dtypes else array.astype(jnp.float32)
                )
            else:
                array = array.astype(_computed_in(norm.x, y))
            keeps_place = var in placed and array.shape == var.aval.shape
            operands[name] = placed[var]._holding(array) if keeps_place else array
        results = fused_norm(
            **operands,
            subtracts_mean=norm.subtracts_mean,
            eps=norm.eps,
            write_h=write_h,
            device=device,
        )
        *h, normalised = (r.array if is_placed(r) else r for r in results if r is not None)
        return [*h, normalised.astype(y.aval.dtype)]

    kinds = tuple((name, var.aval, var if var in placed else None) for name, var in named.items())
    key = kinds, y.aval, norm.subtracts_mean, norm.eps, write_h
    function = traced.setdefault(key, jax.jit(fused_norm_call))
    try:
        with last.ctx.manager:
            (eqn,) = jax.make_jaxpr(lambda *xs: function(*xs))(*(kind[1] for kind in kinds)).eqns
    except TessellaError:
        return None
    if eqn.outvars[-1].aval.update(weak_type=False) != y.aval.update(weak_type=False):
        return None
    fused: JaxprEqn = eqn.replace(
        invars=list(named.values()), outvars=[*eqn.outvars[:-1], y], source_info=last.source_info
    )
    return fused


def _map_bodies(params: Mapping[str, Any], change: Callable[[Jaxpr], Jaxpr]) -> dict[str, Any]:
    def mapped(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return change(value)
        if isinstance(value, ClosedJaxpr):
            return value.replace(jaxpr=change(value.jaxpr))
        is_branches = type(value) is tuple and value and isinstance(value[0], Jaxpr | ClosedJaxpr)
        return tuple(map(mapped, value)) if is_branches else value

    return {name: mapped(value) for name, value in params.items()}
