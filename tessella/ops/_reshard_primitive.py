"""The primitive that prices moving or converting an array on Tensix. It leaves values alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from tessella.chips._description import Device
from tessella.kernels._homes import Home
from tessella.kernels._request import ReshardRequest
from tessella.kernels.stock._request import Array, StockRequest
from tessella.ops import _meshes
from tessella.ops._arrays import is_symbolic
from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import lower_tagged
from tessella.planning._plan import check_fit


@dataclasses.dataclass(frozen=True)
class Reshard:
    source: Home | None
    target: Home | None
    device: Device
    source_format: str
    target_format: str

    def request(self, aval: Any) -> ReshardRequest | StockRequest:
        shape, dtype = _meshes.shape_on_chip(aval), self.source_format
        if dtype == self.target_format:
            return ReshardRequest(
                shape=shape, dtype=dtype, source=self.source, target=self.target, device=self.device
            )
        ends = Array(shape, dtype, self.source), Array(shape, self.target_format, self.target)
        return StockRequest(name="cast", operands=ends[:1], result=ends[1], device=self.device)


def resharded(x: Any, reshard: Reshard) -> Any:
    stays = (reshard.source, reshard.source_format) == (reshard.target, reshard.target_format)
    return x if stays or is_zero(x) else _reshard_p.bind(x, reshard=reshard)[0]


def _abstract_eval(x: Any, *, reshard: Reshard) -> list[Any]:
    if not is_symbolic(x.shape):
        check_fit(reshard.request(x))
    return [x]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, *, reshard: Reshard) -> Any:
    tag = _meshes.why_unpriced(ctx) or reshard.request(ctx.avals_in[0])
    return lower_tagged(ctx, [x], tag, lambda x: [x])


def _batch(args: Sequence[Any], dims: Sequence[int], *, reshard: Reshard) -> Any:
    x = jnp.moveaxis(args[0], dims[0], 0)
    size = _meshes.shape_on_chip(jax.typeof(x))[0]
    source, target = (each and each.batched(size) for each in (reshard.source, reshard.target))
    return [resharded(x, dataclasses.replace(reshard, source=source, target=target))], [0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, reshard: Reshard) -> Any:
    return [resharded(primals[0], reshard)], [resharded(tangents[0], reshard)]


def _transpose(cotangents: Sequence[Any], x: Any, *, reshard: Reshard) -> list[Any]:
    formats = reshard.target_format, reshard.source_format
    return [
        resharded(cotangents[0], Reshard(reshard.target, reshard.source, reshard.device, *formats))
    ]


_reshard_p = define_primitive(
    "grid_reshard",
    abstract_eval=_abstract_eval,
    lowering=_lowering,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
