"""Placing arrays on a Tensix grid. The host places a plain one for free; a placed one is copied."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import MemoryConfig, checked_config
from tessella.arrays._placement import common_device, is_on_tiles, placed_like
from tessella.chips._description import PAGE, DeviceLike
from tessella.chips._formats import BLOCK_FLOATS, BlockFloat, size_in_bytes
from tessella.core import _meshes
from tessella.core._arrays import as_array, home, home_beside
from tessella.core._conversions import converted
from tessella.core._located import Locate, location
from tessella.core.programs._layout import matrix, tensor_bytes
from tessella.errors import PlacementError, TileMemoryError, UnsupportedError
from tessella.ops.reshard._op import Reshard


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
        values: Any = x if isinstance(x, jax.ShapeDtypeStruct) else as_array("x", x)
        if jnp.issubdtype(values.dtype, jax.dtypes.extended):
            raise UnsupportedError(f"x is {values.dtype}; place its jax.random.key_data instead")
        is_traced = isinstance(values, jax.core.Tracer) and not _meshes.is_symbolic(values.shape)
        if name and is_traced and name in BLOCK_FLOATS:  # it is rounded as it is located
            values = values.astype(jax.eval_shape(lambda v: _on_host(v, name), values).dtype)
        elif name:
            values = _on_host(values, name)
        placed = GridShardedArray(values, config, chip)
        placed._block_float = BLOCK_FLOATS.get(name or "")
        _check_size(placed)
        if not is_traced:
            return placed
        # Inside `offload` the array is on the chip already, and is moved.
        return placed._holding(Locate(location(placed, is_result=True), "host")(values))
    array, own = as_array("x", x), str(x.data_format)
    target = home_beside(x, "x", config, chip, _meshes.shape_on_chip(jax.typeof(array)))
    becomes = None if name == own else name
    array = Reshard(home("x", x), target, chip, own, becomes)(array)
    array = converted(array, becomes, on_device=True) if becomes else array
    moved: GridShardedArray = placed_like(x, array, config, chip)
    moved._block_float = BLOCK_FLOATS.get(name or own)
    return moved


def _on_host(values: Any, name: str) -> Any:
    return converted(values, name, on_device=False)


def _check_size(placed: GridShardedArray) -> None:
    device, where = placed.device, home("x", placed)
    shape = _meshes.shape_on_chip(jax.typeof(placed.array))
    if _meshes.is_symbolic(shape):
        return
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
