"""Placing arrays on a Tensix grid. The host places a plain one for free; a placed one is copied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import MemoryConfig, checked_config
from tessella.arrays._placement import common_device, is_on_tiles, placed_like
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import BLOCK_FLOATS, BlockFloat, size_in_bytes
from tessella.errors import PlacementError, TileMemoryError, UnsupportedError
from tessella.kernels._homes import Home, home_of
from tessella.kernels._reshard import matrix
from tessella.kernels._shards import tensor_bytes
from tessella.ops import _meshes
from tessella.ops._arrays import as_array, is_symbolic
from tessella.ops._conversions import converted
from tessella.ops._reshard_primitive import Reshard, resharded


def grid_put(
    x: ArrayLike | GridShardedArray | jax.ShapeDtypeStruct,
    memory_config: MemoryConfig,
    data_format: DTypeLike | BlockFloat | None = None,
    device: DeviceLike = None,
) -> GridShardedArray:
    """Lays x out on a Tensix chip. If x is there already, in another config, that costs cycles.

    Args:
        data_format: float32, bfloat16, `bfloat8_b` or `bfloat4_b`; if None, x's own. The host
            converts a plain x. The chip converts a placed one, and rounds differently.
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
    name = None if data_format is None else chip._checked_dtype("data_format", data_format)
    if not isinstance(x, GridShardedArray):
        values = x if isinstance(x, jax.ShapeDtypeStruct) else as_array("x", x)
        if jnp.issubdtype(values.dtype, jax.dtypes.extended):
            raise UnsupportedError(f"x is {values.dtype}; place its jax.random.key_data instead")
        values = converted(values, name, on_device=False) if name else values
        placed = GridShardedArray(values, config, chip)
        placed._block_float = BLOCK_FLOATS.get(name or "")
        return _checked_size(placed)
    array, own = as_array("x", x), str(x.data_format)
    target = home_beside(x, "x", config, chip, _meshes.shape_on_chip(jax.typeof(array)))
    array = resharded(array, Reshard(home("x", x), target, chip, own, name or own))
    if name not in (None, own):
        array = converted(array, name, on_device=True)
    moved: GridShardedArray = placed_like(x, array, config, chip)
    moved._block_float = BLOCK_FLOATS.get(name or own)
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


def _checked_size(placed: GridShardedArray) -> GridShardedArray:
    device, where = placed.device, home("x", placed)
    shape = _meshes.shape_on_chip(jax.typeof(placed.array))
    if is_symbolic(shape):
        return placed
    tensor = matrix("x", shape, str(placed.data_format))
    size, room, place = tensor_bytes(tensor, device._page_shape), device._dram_bytes, "in DRAM"
    if where:
        size = size_in_bytes(
            where.pages_on_a_core(*tensor.pages((PAGE, PAGE))) * PAGE**2, tensor.dtype
        )
        room, place = device._usable_memory, "on one core"
    if size > room:
        raise TileMemoryError(
            f"{placed.data_format} of shape {shape} in {placed.memory_config} puts {size:,} bytes "
            f"{place}, and {device} has {room:,}; spread it over more cores or chips"
        )
    return placed
