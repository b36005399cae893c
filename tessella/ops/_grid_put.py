"""Placing arrays on a Tensix grid. The host places a plain one for free; a placed one is copied."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.typing import ArrayLike, DTypeLike

from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import MemoryConfig, checked_config
from tessella.arrays._placement import common_device, is_on_tiles, placed_like
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import PAGE, Device
from tessella.errors import PlacementError, TileMemoryError, UnsupportedError
from tessella.kernels._homes import Home, home_of
from tessella.kernels._request import ReshardRequest
from tessella.kernels._reshard import matrix
from tessella.kernels._shards import tensor_bytes
from tessella.ops import _meshes
from tessella.ops._arrays import as_array, is_symbolic
from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import lower_tagged
from tessella.planning._plan import check_fit


def grid_put(
    x: ArrayLike | GridShardedArray | jax.ShapeDtypeStruct,
    memory_config: MemoryConfig,
    data_format: DTypeLike | None = None,
    device: DeviceLike = None,
) -> GridShardedArray:
    """Lays x out on a Tensix chip. If x is there already, in another config, that costs cycles.

    Args:
        data_format: float32 or bfloat16, to which the host converts a plain x. If None, x's dtype.
        device: the chip; if None, that of a placed x, else the default device.

    Raises:
        PlacementError: the shards do not cover x, or the chip lacks one of the cores.
        TileMemoryError: x does not fit.
    """
    if is_on_tiles(x):
        raise PlacementError(
            f"x is {x._whereabouts}; move it with tile_put_sharded, or pass x.array to take it "
            "through the host, which is not counted"
        )
    chip, config = common_device([("x", x)], device), checked_config(memory_config)
    if not isinstance(x, GridShardedArray):
        values = x if isinstance(x, jax.ShapeDtypeStruct) else as_array("x", x)
        if jnp.issubdtype(values.dtype, jax.dtypes.extended):
            raise UnsupportedError(f"x is {values.dtype}; place its jax.random.key_data instead")
        placed = GridShardedArray(values, config, chip)
        return _checked_size(placed._holding(_converted(values, data_format, chip)))
    if _converted(jax.ShapeDtypeStruct(x.shape, x.dtype), data_format, chip).dtype != x.dtype:
        raise UnsupportedError(
            f"x is {x.dtype} on the chip, and resharding does not convert it to {data_format}; "
            "pass x.array to convert it on the host"
        )
    if config == x.memory_config:
        return x
    array = as_array("x", x)
    target = home_beside(x, "x", config, chip, _meshes.shape_on_chip(jax.typeof(array)))
    moved: GridShardedArray = placed_like(
        x, resharded(array, home("x", x), target, chip), config, chip
    )
    return moved


def home(name: str, array: Any) -> Home | None:
    if not isinstance(array, GridShardedArray):
        return None
    shape = _meshes.shape_on_chip(jax.typeof(array.array))
    return home_beside(array, name, array.memory_config, array.device, shape)


def home_beside(
    x: Any, name: str, config: MemoryConfig | None, device: Device, shape: Sequence[int]
) -> Home | None:
    """Of an array that has the batch axes of x, and `shape` on one chip."""
    if config and config.is_sharded() and is_symbolic(shape):
        raise PlacementError(f"{name} has the symbolic shape {shape}; {config} needs a fixed one")
    batch_axes = x._batch_axes if isinstance(x, GridShardedArray) else 0
    return home_of(name, config, device, shape, batch_axes)


def _converted(values: Any, data_format: Any, device: Device) -> Any:
    if data_format is None:
        return values
    name = device._checked_dtype("data_format", data_format)
    is_shape = isinstance(values, jax.ShapeDtypeStruct)
    return values.update(dtype=jnp.dtype(name)) if is_shape else values.astype(name)


def _checked_size(placed: GridShardedArray) -> GridShardedArray:
    device, where = placed.device, home("x", placed)
    shape = _meshes.shape_on_chip(jax.typeof(placed.array))
    if is_symbolic(shape):
        return placed
    tensor = matrix("x", shape, placed.dtype.name)
    size, room, place = tensor_bytes(tensor, device._page_shape), device._dram_bytes, "in DRAM"
    if where:
        size = (
            where.pages_on_a_core(*tensor.pages(device._page_shape))
            * PAGE**2
            * placed.dtype.itemsize
        )
        room, place = device._usable_memory, "on one core"
    if size > room:
        raise TileMemoryError(
            f"{placed.dtype} of shape {shape} in {placed.memory_config} puts {size:,} bytes "
            f"{place}, and {device} has {room:,}; spread it over more cores or chips"
        )
    return placed


def resharded(x: Any, source: Home | None, target: Home | None, device: Device) -> Any:
    if source == target or is_zero(x):
        return x
    return _reshard_p.bind(x, reshard=_Reshard(source, target, device))[0]


@dataclasses.dataclass(frozen=True)
class _Reshard:
    """The reshard primitive's parameter. The primitive leaves values as they are."""

    source: Home | None
    target: Home | None
    device: Device

    def request(self, aval: Any) -> ReshardRequest:
        return ReshardRequest(
            shape=_meshes.shape_on_chip(aval), dtype=aval.dtype.name, **vars(self)
        )


def _abstract_eval(x: Any, *, reshard: _Reshard) -> list[Any]:
    if not is_symbolic(x.shape):
        check_fit(reshard.request(x))
    return [x]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, *, reshard: _Reshard) -> Any:
    tag = _meshes.why_unpriced(ctx) or reshard.request(ctx.avals_in[0])
    return lower_tagged(ctx, [x], tag, lambda x: [x])


def _batch(args: Sequence[Any], dims: Sequence[int], *, reshard: _Reshard) -> Any:
    x = jnp.moveaxis(args[0], dims[0], 0)
    size = _meshes.shape_on_chip(jax.typeof(x))[0]
    source, target = (each and each.batched(size) for each in (reshard.source, reshard.target))
    return [resharded(x, source, target, reshard.device)], [0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, reshard: _Reshard) -> Any:
    return [resharded(*primals, **vars(reshard))], [resharded(*tangents, **vars(reshard))]


def _transpose(cotangents: Sequence[Any], x: Any, *, reshard: _Reshard) -> list[Any]:
    return [resharded(cotangents[0], reshard.target, reshard.source, reshard.device)]


_reshard_p = define_primitive(
    "grid_reshard",
    abstract_eval=_abstract_eval,
    lowering=_lowering,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
