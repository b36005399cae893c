"""An array that a `MemoryConfig` lays out on a Tensix chip."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from tessella.arrays._cores import listed
from tessella.arrays._memory_config import (
    BufferType,
    MemoryConfig,
    ShardOrientation,
    checked_config,
)
from tessella.arrays._placed import PlacedArray
from tessella.chips._description import Device, DeviceLike
from tessella.chips._formats import BlockFloat
from tessella.errors import PlacementError, UnsupportedError


@jax.tree_util.register_pytree_with_keys_class
class GridShardedArray(PlacedArray):
    """An array that is interleaved over DRAM or L1, or cut into shards in the cores' L1.

    It is a pytree with one leaf, and its config and device are static. Axes that `vmap` or `scan`
    put in front are batch axes. On a mesh, the config describes one chip's part.
    `grid_put` makes one, and checks that it fits.
    """

    __slots__ = ("_block_float", "_memory_config", "_rank")

    def __init__(self, array: Any, memory_config: MemoryConfig, device: DeviceLike = None) -> None:
        super().__init__(array, device)
        self._memory_config = checked_config(memory_config)
        self._rank = len(self._array.shape) if memory_config.is_sharded() else 0
        self._block_float: BlockFloat | None = None
        cores_of(memory_config, self._device)

    @property
    def memory_config(self) -> MemoryConfig:
        return self._memory_config

    @property
    def data_format(self) -> Any:
        """`bfloat8_b` or `bfloat4_b`, whose values `array` holds exactly; otherwise the dtype."""
        return self._block_float or self.dtype

    @property
    def tiles(self) -> tuple[int, ...]:
        """The cores of the shard grid in the order of their shards, or all if there are none."""
        return cores_of(self._memory_config, self._device)

    def __repr__(self) -> str:
        where = f"{self._block_float} in " * bool(self._block_float) + str(self._memory_config)
        return f"GridShardedArray({self._array!r}, {where}, device={self._device!r})"

    @property
    def _whereabouts(self) -> str:
        return f"in {self._memory_config}"

    @property
    def _batch_axes(self) -> int:
        return self.ndim - self._rank if self._memory_config.is_sharded() else 0

    def _holding(self, array: Any) -> GridShardedArray:
        return self._unchecked(
            array, self._memory_config, self._device, self._rank, self._block_float
        )

    def _check_axes(self) -> None:
        shape = getattr(self._array, "shape", None)
        if shape is not None and len(shape) < self._rank:
            raise PlacementError(
                f"an array of rank {self._rank} in {self._memory_config} now has shape "
                f"{tuple(shape)}. vmap and scan cannot map over a sharded array's own axes; map "
                "over a plain array and place it inside the function"
            )

    @classmethod
    def _unchecked(
        cls,
        array: Any,
        memory_config: MemoryConfig,
        device: Device,
        rank: int,
        block_float: BlockFloat | None,
    ) -> GridShardedArray:
        placed = object.__new__(cls)
        placed._array, placed._memory_config, placed._device = array, memory_config, device
        placed._rank = rank if memory_config.is_sharded() else 0  # interleaved, any shape will do
        placed._block_float = block_float
        return placed

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        key = jax.tree_util.GetAttrKey("array")
        return [(key, self._array)], (
            self._memory_config,
            self._device,
            self._rank,
            self._block_float,
        )

    @classmethod
    def tree_unflatten(cls, placement: tuple[Any, ...], leaves: Iterable[Any]) -> GridShardedArray:
        (leaf,) = leaves
        return cls._unchecked(leaf, *placement)


def cores_of(config: MemoryConfig, device: Device) -> tuple[int, ...]:
    """The tile ids of `GridShardedArray.tiles`. Raises if the chip lacks any."""
    if device.grid is None:
        raise UnsupportedError(
            f"{device} is an IPU, and has neither DRAM nor a core grid for {config}; use a "
            "plain array or tile_put_sharded"
        )
    if (spec := config.shard_spec) is None or config.buffer_type == BufferType.DRAM:
        return tuple(range(device.num_tiles))
    (columns, rows), last = device.grid, spec.grid.bounding_box().end
    if last.x >= columns or last.y >= rows:
        raise PlacementError(
            f"{device} has no core (x={last.x}, y={last.y}) for {config}; keep x below {columns} "
            f"and y below {rows}"
        )
    cores = listed(spec.grid, by_column=spec.orientation == ShardOrientation.COL_MAJOR)
    return tuple(core.y * columns + core.x for core in cores)
