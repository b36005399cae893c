"""All-gather and reduce-scatter that know where on the chip their arrays are."""

import operator
from typing import Any

import jax
from jax.typing import ArrayLike

from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import MemoryConfig
from tessella.arrays._placement import (
    block_float_of,
    common_device,
    is_on_tiles,
    placed_like,
    result_config,
)
from tessella.chips._catalog import DeviceLike
from tessella.errors import PlacementError, _ArgumentError
from tessella.kernels._collective import result_shape
from tessella.kernels._request import Collective
from tessella.ops import _meshes
from tessella.ops._arrays import as_array
from tessella.ops._collective_primitive import CollectiveCall
from tessella.ops._conversions import converted
from tessella.ops._grid_put import home, home_beside
from tessella.ops._norm_arguments import check_type
from tessella.ops._reshard_primitive import Reshard, resharded


def all_gather(
    x: ArrayLike | GridShardedArray,
    axis_name: _meshes.AxisName,
    *,
    axis: int = -1,
    memory_config: MemoryConfig | None = None,
    device: DeviceLike = None,
) -> Any:
    """Joins every chip's x along `axis`, as `jax.lax.all_gather` does with `tiled=True`.

    JAX's own collectives are priced too, as from DRAM to DRAM. Use this one for placed arrays.

    Args:
        axis_name: one or more mesh axes of the enclosing `jax.shard_map`.
        memory_config: where the result goes, on Tensix. If None, to interleaved L1 if x is there,
            and otherwise to DRAM.
        device: the chip; if None, that of a placed x, else the default device.
    """
    return _collective("all_gather", x, axis_name, axis, memory_config, device)


def reduce_scatter(
    x: ArrayLike | GridShardedArray,
    axis_name: _meshes.AxisName,
    *,
    axis: int = -1,
    memory_config: MemoryConfig | None = None,
    device: DeviceLike = None,
) -> Any:
    """Sums x over the chips, and leaves each with its own part along `axis`.

    It is `jax.lax.psum_scatter` with `tiled=True`, and adds in XLA's order. The other arguments
    are as for `all_gather`.
    """
    return _collective("reduce_scatter", x, axis_name, axis, memory_config, device)


def _collective(
    name: Collective, x: Any, axis_name: Any, axis: Any, memory_config: Any, device: DeviceLike
) -> Any:
    if is_on_tiles(x):
        raise PlacementError(f"x is {x._whereabouts}; {name} takes x.array, or an array on a grid")
    chip, array = common_device([("x", x)], device), as_array("x", x)
    check_type("x", array, chip)
    chip_axes, chips = _meshes.axis_names(axis_name), _meshes.checked_axis_size(axis_name)
    if not chip_axes or not all(map(_meshes.is_mesh_axis, chip_axes)):
        raise _ArgumentError(
            f"axis_name={axis_name!r} is not a mesh axis of a jax.shard_map; under vmap, use "
            "jax.lax's collectives"
        )
    if not hasattr(axis, "__index__") or not -array.ndim <= operator.index(axis) < array.ndim:
        raise _ArgumentError(f"x, of shape {array.shape}, has no axis {axis!r}")
    axis = operator.index(axis) % array.ndim
    if name == "reduce_scatter" and array.shape[axis] % chips:
        raise _ArgumentError(
            f"axis {axis} of x, of shape {array.shape}, cannot be scattered evenly over {chips} "
            f"chips; pad it to a multiple of {chips}"
        )
    config = result_config(x, memory_config, keeps_shape=False)
    shape = result_shape(name, _meshes.shape_on_chip(jax.typeof(array)), axis, chips)
    source, target = home("x", x), home_beside(x, "the result", config, chip, shape)
    (array,) = _meshes.varying_alike([array], chip_axes)
    block_float = block_float_of(x)
    stored = str(block_float or array.dtype)
    if chips == 1:
        array = resharded(array, Reshard(source, target, chip, stored, stored))
    else:
        array = CollectiveCall(name, chip_axes, axis, chip, source, target, stored).bind(array)
    array = converted(array, stored, on_device=True) if block_float else array
    return placed_like(x, array, config, chip)
