"""How ttnn cuts the images of a convolution or a pool over the cores.

A pixel is a row of channels. Each row of cores has a run of pixels, and each column of cores has
some of their channels. The rules are those of tt-metal's conv2d_utils.cpp.
"""

import dataclasses
from typing import Annotated

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.core._tensor import Home, Tensor
from tessella.core._ttnn_text import core_ranges, is_by_column, shard_layout

HEIGHT, BLOCK, WIDTH = "HEIGHT", "BLOCK", "WIDTH"
ALIGNMENT = 8
"""A row-major pixel's channels are padded to 16 bytes."""


class Cut(Frozen):
    """How the input's channels are cut. A convolution's bits take no more from its shards."""

    layout: Annotated[str, "layout"]
    channels: Annotated[int, "channels"]
    """Each core's, with their padding."""

    @property
    def pages(self) -> int:
        return ceil_div(self.channels, PAGE)


def filled(pages: int, cores: int) -> int:
    """Returns the most of those cores that equal shards of so many pages all reach."""
    return ceil_div(pages, ceil_div(pages, cores))


def grid_for(layout: str, device: Device, cores: int) -> tuple[int, int]:
    """Returns the most rows and columns of shards that so many cores can hold."""
    width, height = device.grid or (1, 1)
    if layout == BLOCK:
        return min(height, max(cores // width, 1)), min(width, cores)
    return (cores, 1) if layout == HEIGHT else (1, cores)


def ttnns_cut(layout: str, x: Tensor, across: int, *, is_row_major: bool) -> Cut:
    """Returns the cut that ttnn makes if it has that many columns of cores."""
    if layout == HEIGHT and is_row_major:
        return Cut(layout, ceil_div(x.shape[-1], ALIGNMENT) * ALIGNMENT)
    return Cut(layout, ceil_div(x.columns, across) * PAGE)


def cut_at(home: Home, x: Tensor, *, is_row_major: bool) -> Cut:
    """Returns the cut of an input that is sharded there."""
    if home.across == 1 and is_row_major:
        return ttnns_cut(HEIGHT, x, 1, is_row_major=True)
    return Cut(shard_layout(home), (home.shard or (0, x.columns))[1] * PAGE)


def home_for(layout: str, down: int, shard: tuple[int, int], columns: int, device: Device) -> Home:
    """Returns so many rows of shards from the first core, for an array of that many columns."""
    across = ceil_div(columns, shard[1])
    step = (device.grid or (1, 1))[0] if layout == BLOCK else across
    return Home(tuple(i * step + j for i in range(down) for j in range(across)), shard, across)


def turned(home: Home, device: Device) -> Home:
    """Returns the same block shards, going down the grid's columns."""
    width = (device.grid or (1, 1))[0]
    cores = tuple(core % width * width + core // width for core in home.cores)
    return dataclasses.replace(home, cores=cores)


def is_same_place(home: Home, other: Home | None, layout: str) -> bool:
    """Returns whether ttnn takes shards in that layout for those of a plan's array."""
    return home == other and shard_layout(home) == layout


def shards_text(home: Home, cut: Cut, device: Device) -> str:
    """Returns the input's memory config. A home alone says neither its layout nor its padding."""
    shape = [(home.shard or (1, 1))[0] * PAGE, cut.channels]
    order = "COL" if home.across > 1 and is_by_column(home, device) else "ROW"
    ranges = core_ranges(home.cores, (device.grid or (1, 1))[0])
    spec = f"ttnn.ShardSpec({ranges}, {shape}, ttnn.ShardOrientation.{order}_MAJOR)"
    kinds = f"ttnn.TensorMemoryLayout.{cut.layout}_SHARDED, ttnn.BufferType.L1"
    return f"ttnn.MemoryConfig({kinds}, {spec})"
