"""Which cores' L1 holds an array. An array without a home is in DRAM, or spread over an IPU."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tessella._integers import ceil_div
from tessella.arrays._grid_sharded import cores_of
from tessella.arrays._memory_config import BufferType, MemoryConfig, shard_counts
from tessella.chips._description import PAGE, Device
from tessella.errors import PlacementError

Blocks = dict[int, tuple[range, range]]
"""Bands and columns of pages, by tile."""


@dataclasses.dataclass(frozen=True)
class Home:
    cores: tuple[int, ...]
    shard: tuple[int, int] | None = None
    """In bands and columns of pages. None if the pages are interleaved."""
    across: int = 1
    """The shard in row i and column j of the shards is on `cores[i * across + j]`."""

    def batched(self, size: int) -> Home:
        """For `size` such arrays, of which each core holds as much again."""
        if self.shard is None:
            return self
        return dataclasses.replace(self, shard=(self.shard[0] * size, self.shard[1]))

    def covers(self, bands: int, columns: int) -> bool:
        height, width = self.shard or (bands, columns)
        return bands <= height * (len(self.cores) // self.across) and columns <= width * self.across

    def shards(self, bands: int, columns: int) -> Blocks:
        """The parts of a matrix of so many pages."""
        if self.shard is None:
            return {}
        height, width = self.shard
        return {
            self.cores[i * self.across + j]: (
                range(band, min(band + height, bands)),
                range(column, min(column + width, columns)),
            )
            for i, band in enumerate(range(0, bands, height))
            for j, column in enumerate(range(0, columns, width))
        }

    def holders(self, bands: int, columns: int) -> int:
        return len(self.shards(bands, columns)) or min(len(self.cores), bands * columns)

    def pages_on_a_core(self, bands: int, columns: int) -> int:
        if self.shard is None:
            return ceil_div(bands * columns, len(self.cores))
        return math.prod(self.shard)


def home_of(
    name: str, config: MemoryConfig | None, device: Device, shape: Sequence[int], batch_axes: int
) -> Home | None:
    """For an array that has `shape` on one chip. Raises unless its shards cover it."""
    if config is None:
        return None
    cores, spec = cores_of(config, device), config.shard_spec
    if spec is None:
        return Home(cores) if config.buffer_type == BufferType.L1 else None
    down, across = shard_counts(config.memory_layout, spec.grid, spec.orientation)
    height, width = math.prod(shape[batch_axes:-1]), math.prod(shape[-1:])
    covered = down * spec.shape[0], across * spec.shape[1]
    if height > covered[0] or width > covered[1]:
        raise PlacementError(
            f"{name}, of shape {tuple(shape[batch_axes:])}, has {height} rows of width {width}, "
            f"but {config} holds {covered[0]} of width {covered[1]}; use larger shards or more "
            "cores, as create_sharded_memory_config(shape, ...) does"
        )
    if config.buffer_type == BufferType.DRAM:
        return None
    home = Home(cores, (spec.shape[0] // PAGE, spec.shape[1] // PAGE), across)
    return home.batched(max(math.prod(shape[:batch_axes]), 1))
