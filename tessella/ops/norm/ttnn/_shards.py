"""The shards that ttnn's norm takes, and what of them decides its bits.

The rules are those of tt-metal's layernorm_device_operation.cpp, and the stages those of its
sharded_layernorm_factory_helpers.cpp.
"""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.core._tensor import Home, Tensor, sharded_home, usual_shardings
from tessella.core._ttnn_text import is_by_column


class RowSplit(Frozen):
    """All that the bits of a sharded norm depend on. It is false for interleaved arrays."""

    shard: Annotated[tuple[int, int], "shard"] = (0, 0)
    first_stage: Annotated[int, "first_stage"] = 0
    """How many cores' sums are added up first."""
    rows: Annotated[int, "rows"] = 0
    """Those of x. Under `vmap` each member has so many."""
    matrix_rows: Annotated[int, "matrix_rows"] = 0

    def __bool__(self) -> bool:
        return bool(self.first_stage)

    def combiners(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the core that adds up each row's sums. They share a shard's page rows in runs."""
        rows = np.arange(math.prod(shape[:-1])).reshape(shape[:-1]) % self.rows
        matrix, row = np.divmod(rows, self.matrix_rows or self.rows)
        bands, height = matrix * ceil_div(self.matrix_rows, PAGE) + row // PAGE, self.shard[0]
        return np.asarray(bands % height // ceil_div(height, self.first_stage))


INTERLEAVED = RowSplit()


def _bounds(home: Home, device: Device) -> tuple[int, int]:
    """Returns the columns and the rows of the least rectangle around its cores."""
    ys, xs = zip(*(divmod(core, (device.grid or (1, 1))[0]) for core in home.cores), strict=True)
    return max(xs) - min(xs) + 1, max(ys) - min(ys) + 1


def is_a_rectangle(home: Home, device: Device) -> bool:
    """Returns whether its cores fill one, as ttnn 0.76.0 demands and other versions do not."""
    return math.prod(_bounds(home, device)) == len(home.cores)


def split_of(x: Tensor, device: Device) -> RowSplit:
    """Returns how x's shards cut it, or `INTERLEAVED` if it has none that any ttnn takes.

    Every core must have one, and they must be no wider than so many cores need.
    """
    if not (x.home and x.shard and device.grid):
        return INTERLEAVED
    (columns, rows), cores = _bounds(x.home, device), x.home.across
    if len(x.home.cores) != len(x.shards) or x.shard[1] != ceil_div(x.columns, cores):
        return INTERLEAVED
    if cores == len(x.home.cores) and min(columns, rows) > 1:
        if not is_by_column(x.home, device):
            cores = columns
        elif rows == device.grid[1]:
            cores = rows
    return RowSplit(x.shard, cores, math.prod(x.shape[:-1]), x.matrix_rows)


def suits_every_version(x: Tensor, device: Device) -> bool:
    """Returns whether both ttnn 0.66.0 and 0.76.0 take x's shards.

    The first wants them equally high. Those of whole rows count as height shards.
    """
    if not (x.home and (split := split_of(x, device))):
        return False
    return x.home.across > 1 and not x.bands % split.shard[0] and is_a_rectangle(x.home, device)


def home_with(split: RowSplit, x: Tensor, device: Device) -> Home | None:
    """Returns a home that cuts x so. Two stages take a rectangle, with the first along its rows."""
    cores, grid_columns = ceil_div(x.columns, split.shard[1]), (device.grid or (1, 1))[0]
    if cores == split.first_stage:
        return sharded_home(x, split.shard, device)
    places = (divmod(core, split.first_stage) for core in range(cores))
    return Home(tuple(i * grid_columns + j for i, j in places), split.shard, cores)


def usual_splits(x: Tensor, device: Device) -> Iterator[RowSplit]:
    """Yields the block and width shards of a matmul's result, or the nearest that ttnn takes."""
    grid_columns, grid_rows = device.grid or (1, 1)
    for home in usual_shardings(x, device, device.num_tiles):
        (height, width), cores = home.shard or (0, 0), home.across
        height = next(n for n in range(min(height, x.bands), x.bands + 1) if not x.bands % n)
        sides = (n for n in range(grid_columns, 1, -1) if not cores % n and cores <= n * grid_rows)
        split = RowSplit((height, width), next(sides, cores), x.size // x.shape[-1], x.matrix_rows)
        placed = x.at(home_with(split, x, device))
        if suits_every_version(placed, device) and split_of(placed, device) == split:
            yield split
