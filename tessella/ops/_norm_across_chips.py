"""A norm that needs other chips' data, as kernels on one chip with collectives between them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella.kernels._norm_math import shared_statistics
from tessella.kernels._request import NormRequest
from tessella.ops import _meshes
from tessella.ops._collective_primitive import CollectiveCall
from tessella.ops._norm_call import NormCall, is_parameter

Bind = Callable[..., list[jax.Array]]
"""Binds a `NormCall` to its operands."""


def phases(call: NormCall, dtypes: Sequence[Any], shape: Sequence[int]) -> list[NormCall]:
    """The kernels for rows that `call.chips` share: this chip's statistics, then the rest."""
    merge = dataclasses.replace(call, phase="merge", chip_axes=())
    names = shared_statistics(merge.request(dtypes, shape))
    if not names:
        return [dataclasses.replace(call, chips=1, chip_axes=())]
    results = tuple((name, "float32") for name in names)
    gathered = (f"{name} {chip}" for name in names for chip in range(call.chips))
    return [
        dataclasses.replace(call, phase="statistics", results=results, chip_axes=()),
        dataclasses.replace(merge, operands=(*call.operands, *gathered)),
    ]


def phase_requests(
    call: NormCall, dtypes: Sequence[Any], shape: Sequence[int]
) -> list[NormRequest]:
    return [
        each.request([*dtypes, *["float32"] * (len(each.operands) - len(dtypes))], shape)
        for each in (phases(call, dtypes, shape) if call.chip_axes else [call])
    ]


def in_phases(bind: Bind, call: NormCall, *operands: jax.Array) -> list[jax.Array]:
    shape = operands[0].shape
    *first, last = phases(call, [operand.dtype for operand in operands], shape)
    if not first:
        return bind(last, *operands)
    own = bind(first[0], *operands)
    gather = CollectiveCall("all_gather", call.chip_axes, 0, call.device, is_stack=True)
    everyones = gather.bind(jnp.stack(own))
    gathered = (
        everyones[chip * len(own) + i] for i in range(len(own)) for chip in range(call.chips)
    )
    return bind(last, *operands, *gathered)


def cuts_a_sum(call: NormCall, x: Any) -> bool:
    """Whether explicit mesh axes leave a chip with only some terms of a sum."""
    return any(_cutting(call, x))


def _cutting(call: NormCall, x: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    summed_rows = range(call.group_axes, x.ndim - 1) if call.sums_rows else ()
    return _meshes.cutting(x, summed_rows), _meshes.cutting(x, [-1])


def on_each_chip(bind: Bind, call: NormCall, *operands: jax.Array) -> list[jax.Array]:
    """Each chip sums its own rows, and the sums are all-reduced.

    Cut rows are all-gathered, so that a sharding never changes their bits.
    """
    x = jax.typeof(operands[0])
    over_rows, over_width = _cutting(call, x)

    def whole(name: str, part: jax.Array) -> jax.Array:
        gather = CollectiveCall("all_gather", over_width, call.width_axis(name, part), call.device)
        return gather.bind(part) if over_width else part

    def own_part(name: str, result: jax.Array, width: int) -> jax.Array:
        if over_width and not (name == "y" and call.kcat_pages):
            first = jax.lax.axis_index(over_width) * width
            result = jax.lax.dynamic_slice_in_dim(
                result, first, width, call.width_axis(name, result)
            )
        if over_rows and is_parameter(name):
            result = CollectiveCall("all_reduce", over_rows, 0, call.device).bind(result)
        return result

    def run(*parts: jax.Array) -> list[jax.Array]:
        results = bind(call, *map(whole, call.operands, parts))
        names = (name for name, _ in call.results)
        return [own_part(*each, parts[0].shape[-1]) for each in zip(names, results, strict=True)]

    in_specs = tuple(call.spec_of(name, x.sharding.spec) for name in call.operands)
    out_specs = [call.spec_of(name, x.sharding.spec) for name, _ in call.results]
    return list(_meshes.per_chip(run, x.sharding.mesh, in_specs, out_specs)(*operands))
