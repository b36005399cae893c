"""The collective primitive: one of JAX's own, tagged with its chip and its arrays' homes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from tessella._integers import ceil_div
from tessella.chips._description import Device
from tessella.kernels._collective import result_shape
from tessella.kernels._homes import Home
from tessella.kernels._request import Collective, CollectiveRequest
from tessella.ops import _meshes
from tessella.ops._arrays import is_symbolic
from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import lower_tagged
from tessella.planning._plan import check_fit

_TRANSPOSES: dict[Collective, Collective] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
}


@dataclasses.dataclass(frozen=True)
class CollectiveCall:
    name: Collective
    chip_axes: tuple[str, ...]
    axis: int
    device: Device
    source: Home | None = None
    target: Home | None = None
    data_format: str | None = None
    is_stack: bool = False
    """The operand stands for several arrays, along axis 0, that each have pages of their own."""

    def bind(self, x: Any) -> jax.Array:
        if self.chips(jax.typeof(x)) == 1:
            return jnp.asarray(x)
        result: jax.Array = _collective_p.bind(x, call=self)[0]
        return result

    def chips(self, aval: Any) -> int:
        return math.prod(aval.sharding.mesh.shape[axis] for axis in self.chip_axes)

    def request(self, aval: Any) -> CollectiveRequest:
        shape, page = _meshes.shape_on_chip(aval), self.device._page_shape[0]
        if self.is_stack:
            shape = shape[0], ceil_div(math.prod(shape[1:-1]), page) * page, shape[-1]
        return CollectiveRequest(
            name=self.name,
            shape=shape,
            dtype=self.data_format or aval.dtype.name,
            axis=self.axis,
            chips=self.chips(aval),
            device=self.device,
            source=self.source,
            target=self.target,
        )

    def apply(self, x: jax.Array) -> list[jax.Array]:
        if self.name == "all_gather":
            return [lax.all_gather(x, self.chip_axes, axis=self.axis, tiled=True)]
        if self.name == "reduce_scatter":
            return [lax.psum_scatter(x, self.chip_axes, scatter_dimension=self.axis, tiled=True)]
        return [lax.psum(x, self.chip_axes)]


def _abstract_eval(x: Any, *, call: CollectiveCall) -> list[Any]:
    if not is_symbolic(x.shape):
        check_fit(call.request(x))
    return [x.update(shape=result_shape(call.name, x.shape, call.axis, call.chips(x)))]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, *, call: CollectiveCall) -> Any:
    tag = _meshes.why_unpriced(ctx, [call.axis]) or call.request(ctx.avals_in[0])
    return lower_tagged(ctx, [x], tag, call.apply)


def _batch(args: Sequence[Any], dims: Sequence[int], *, call: CollectiveCall) -> Any:
    x = jnp.moveaxis(args[0], dims[0], 0)
    source, target = (home and home.batched(len(x)) for home in (call.source, call.target))
    return [dataclasses.replace(call, axis=call.axis + 1, source=source, target=target).bind(x)], [
        0
    ]


def _transpose(cotangents: Sequence[Any], x: Any, *, call: CollectiveCall) -> list[Any]:
    name = _TRANSPOSES[call.name]
    reverse = dataclasses.replace(call, name=name, source=call.target, target=call.source)
    return [None if is_zero(cotangent) else reverse.bind(cotangent) for cotangent in cotangents]


_collective_p = define_primitive(
    "collective",
    abstract_eval=_abstract_eval,
    lowering=_lowering,
    batch=_batch,
    jvp=lambda primals, tangents, *, call: ([call.bind(*primals)], [call.bind(*tangents)]),
    transpose=_transpose,
)
