"""All-gather and reduce-scatter that know where on the chip their arrays are."""

import operator
from typing import Any

import jax
from jax.typing import ArrayLike

from tessella.arrays import _placement as placement
from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._memory_config import MemoryConfig
from tessella.chips._description import DeviceLike
from tessella.core import _meshes
from tessella.core._arrays import as_array, check_type, home, home_beside
from tessella.core._conversions import converted
from tessella.errors import PlacementError, _ArgumentError
from tessella.ops.collective._op import Collective
from tessella.ops.collective._programs import Kind, result_shape
from tessella.ops.reshard._op import Reshard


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
    return collective("all_gather", x, axis_name, axis, memory_config, device)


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
    return collective("reduce_scatter", x, axis_name, axis, memory_config, device)


def collective(
    name: Kind,
    x: Any,
    axis_name: Any,
    axis: Any,
    memory_config: Any,
    device: DeviceLike,
    **sharing: Any,
) -> Any:
    """`sharing` has the `Collective`'s fields that say how it shares the chip with kernels."""
    if placement.is_on_tiles(x):
        raise PlacementError(f"x is {x._whereabouts}; {name} takes x.array, or an array on a grid")
    chip, array = placement.common_device([("x", x)], device), as_array("x", x)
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
    config = placement.result_config(x, memory_config, keeps_shape=False)
    shape = result_shape(name, _meshes.shape_on_chip(jax.typeof(array)), axis, chips)
    source, target = home("x", x), home_beside(x, "the result", config, chip, shape)
    (array,) = _meshes.varying_alike([array], chip_axes)
    block_float = placement.block_float_of(x)
    stored = str(block_float or array.dtype)
    if chips == 1:
        array = Reshard(source, target, chip, stored)(array)
    else:
        array = Collective(name, axis, chip, chip_axes, source, target, stored, **sharing)(array)
    array = converted(array, stored, on_device=True) if block_float else array
    return placement.placed_like(x, array, config, chip)
