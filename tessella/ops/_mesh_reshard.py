"""Resharding over explicit mesh axes, with the all-gather that it takes in the open."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from tessella.chips._description import Device
from tessella.ops import _meshes
from tessella.ops._collective_primitive import CollectiveCall
from tessella.ops._register import define_primitive, is_zero


def conformed(
    arrays: Sequence[jax.Array], shardings: Sequence[Any], device: Device, axes: Iterable[str] = ()
) -> list[jax.Array]:
    """Gives all operands one mesh type, which varies over the manual `axes` too."""
    pairs = zip(arrays, shardings, strict=True)
    return _meshes.varying_alike([with_sharding(*pair, device) for pair in pairs], axes)


def with_sharding(x: jax.Array, sharding: Any, device: Device) -> jax.Array:
    if not sharding.mesh.explicit_axes or jax.typeof(x).sharding.spec == sharding.spec:
        return x
    result: jax.Array = _mesh_reshard_p.bind(x, sharding=sharding, device=device)[0]
    return result


def _gather_then_slice(x: jax.Array, *, sharding: Any, device: Device) -> list[jax.Array]:
    """Taking a chip's own part of what it has is free."""
    own, wanted = (
        tuple(map(_meshes.axis_names, s.spec)) for s in (jax.typeof(x).sharding, sharding)
    )
    cut = [axis for axis, names in enumerate(own) if wanted[axis][: len(names)] != names]

    def gather(part: jax.Array) -> jax.Array:
        for axis in cut:
            part = CollectiveCall("all_gather", own[axis], axis, device).bind(part)
        return part

    if cut:
        whole = jax.P(*(None if axis in cut else names or None for axis, names in enumerate(own)))
        x = _meshes.per_chip(gather, sharding.mesh, jax.typeof(x).sharding.spec, whole)(x)
    return [jax.sharding.reshard(x, sharding)]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, **params: Any) -> Any:
    return mlir.lower_fun(functools.partial(_gather_then_slice, **params))(ctx, x)


def _batch(args: Sequence[Any], dims: Sequence[int], *, sharding: Any, device: Device) -> Any:
    x = jnp.moveaxis(args[0], dims[0], 0)
    spec = jax.P(jax.typeof(x).sharding.spec[0], *sharding.spec)
    return [with_sharding(x, sharding.update(spec=spec), device)], [0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return [with_sharding(*primals, **params)], [with_sharding(*tangents, **params)]


def _transpose(cotangents: Sequence[Any], x: Any, *, sharding: Any, device: Device) -> list[Any]:
    back = sharding.update(spec=x.aval.sharding.spec)
    return [None if is_zero(each) else with_sharding(each, back, device) for each in cotangents]


_mesh_reshard_p = define_primitive(
    "mesh_reshard",
    abstract_eval=lambda x, *, sharding, device: [x.update(sharding=sharding)],
    lowering=_lowering,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
