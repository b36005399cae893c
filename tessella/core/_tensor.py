"""An op's operand or result, without its data, and the cores whose L1 holds it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Self

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.arrays._grid_sharded import cores_of
from tessella.arrays._memory_config import BufferType, MemoryConfig, shard_counts
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import size_in_bytes
from tessella.errors import PlacementError

Blocks = dict[int, tuple[range, range]]
"""Bands and columns of pages, by tile."""


class Home(Frozen):
    """An array without one is in DRAM, or spread over an IPU."""

    cores: Annotated[tuple[int, ...], "cores"]
    shard: Annotated[tuple[int, int] | None, "shard"] = None
    """In bands and columns of pages. None if the pages are interleaved."""
    across: Annotated[int, "across"] = 1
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


Tiles = tuple[int, ...]


class Tensor(Frozen):
    shape: Annotated[tuple[int, ...], "shape"]
    """With 1 along the axes that it is broadcast over."""
    dtype: Annotated[str, "dtype"]
    home: Annotated[Home | None, "home"] = None
    in_banks: Annotated[bool, "in_banks"] = False
    """Width-sharded in DRAM."""
    matrix_rows: int = 0
    """The rows of each of its matrices, if those are padded to whole pages apart."""

    def __post_init__(self) -> None:
        """Seen in another shape, a sharded array's pages are somewhere on its cores."""
        if self.home and not self.home.covers(self.bands, self.columns):
            object.__setattr__(self, "home", Home(self.home.cores))

    def with_first_axis(self, resized: Callable[[int], int]) -> Self:
        first, *rest = self.shape or (1,)
        return dataclasses.replace(self, shape=(resized(first), *rest))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bands(self) -> int:
        rows = math.prod(self.shape[:-1])
        if self.matrix_rows and not rows % self.matrix_rows:
            return rows // self.matrix_rows * ceil_div(self.matrix_rows, PAGE)
        return ceil_div(rows, PAGE)

    @property
    def columns(self) -> int:
        return ceil_div(math.prod(self.shape[-1:]), PAGE)

    @property
    def pages(self) -> int:
        return self.bands * self.columns

    @property
    def page_bytes(self) -> int:
        return size_in_bytes(PAGE * PAGE, "bfloat16" if self.dtype == "bool" else self.dtype)

    @property
    def shard(self) -> tuple[int, int] | None:
        return self.home.shard if self.home else None

    @property
    def shards(self) -> Blocks:
        return self.home.shards(self.bands, self.columns) if self.home else {}

    @property
    def bytes_on_a_core(self) -> int:
        """The room that it takes in every core's L1."""
        pages = self.home.pages_on_a_core(self.bands, self.columns) if self.home else 0
        return pages * self.page_bytes

    def at(self, home: Home | None) -> Self:
        return dataclasses.replace(self, home=home)

    def batched(self, size: int) -> Self:
        """For so many such arrays, along the first axis."""
        first, *rest = self.shape or (1,)
        home = self.home and self.home.batched(size)
        return dataclasses.replace(self, shape=(size * first, *rest), home=home)


def interleaved_l1(device: Device) -> Home:
    return Home(tuple(range(device.num_tiles)))


def sharded_home(tensor: Tensor, shard: tuple[int, int], device: Device) -> Home | None:
    """Blocks lie on a rectangle of the grid, and other shards row by row. None without room."""
    down, across = ceil_div(tensor.bands, shard[0]), ceil_div(tensor.columns, shard[1])
    width, height = device.grid or (0, 0)
    if min(down, across) == 1:
        fits = down * across <= device.num_tiles
        return Home(tuple(range(down * across)), shard, across) if fits else None
    places = [(i, j) for i in range(down) for j in range(across)]
    if across <= width and down <= height:
        return Home(tuple(i * width + j for i, j in places), shard, across)
    if down <= width and across <= height:
        return Home(tuple(j * width + i for i, j in places), shard, across)
    return None


def even_share(pages: int, parts: int) -> int:
    """Equal shards are worth a third more on each core."""
    least = ceil_div(pages, parts)
    return next((n for n in range(least, least * 4 // 3 + 1) if not pages % n), least)


def usual_shardings(tensor: Tensor, device: Device, cores: int) -> list[Home]:
    """By height, in blocks and by width, each on as many cores as it can use."""
    width, height = device.grid or (1, 1)
    width, height = min(width, cores), min(height, max(cores // width, 1))
    grids = [(cores, 1), (height, width), *[(1, cores)] * (tensor.bands < height)]
    shards = dict.fromkeys(
        (even_share(tensor.bands, y), even_share(tensor.columns, x)) for y, x in grids
    )
    return [home for shard in shards if (home := sharded_home(tensor, shard, device))]
