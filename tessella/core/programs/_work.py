"""Which pages of a norm each tile works on."""

import itertools
from collections.abc import Iterable

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import Device
from tessella.core._tensor import Blocks
from tessella.core.programs._layout import Layout, deal
from tessella.numerics._arithmetic import IpuArithmetic

_FEWEST_IPU_COLUMNS = 2 * IpuArithmetic.lanes
"""Narrower parts of a row save less than a tenth of the cost of starting a vertex."""


class Work(Frozen):
    blocks: Blocks
    teams: tuple[tuple[int, ...], ...] = ()
    """The tiles that share the same bands, from left to right, if they finish sums together."""


def whole_rows(layout: Layout, *, evenly: bool = False) -> Work:
    """`evenly` takes the fewest tiles that give none more bands than the busiest would have anyway.

    A tile with fewer bands would only take memory's time from those that finish last.
    """
    if layout.shards and all(columns.start == 0 for _, columns in layout.shards.values()):
        return Work(layout.shards)
    bands = layout.share_out(layout.group_bands)
    if evenly and layout.tiles is None:
        needed = ceil_div(layout.bands, max(map(len, bands.values())))
        bands = deal(layout.bands, list(bands)[:needed])
    return Work({tile: (share, range(layout.columns)) for tile, share in bands.items()})


def any_pages(layout: Layout) -> Work:
    """For elementwise work, which is also cut by columns if there are few bands."""
    if layout.shards or layout.tiles is not None:
        return Work(layout.shards) if layout.shards else whole_rows(layout)
    bands = layout.share_out(layout.group_bands).values()
    tiles = layout.working_tiles
    parts = deal(layout.columns, range(len(tiles) // len(bands))).values()
    return Work(dict(zip(tiles, itertools.product(bands, parts), strict=False)))


def split_rows(layout: Layout) -> Work:
    """A sharded x is split as it lies. Otherwise, of G teams, team g takes bands g, g + G, ..."""
    blocks = layout.shards
    if not blocks:
        tiles, columns, each = layout.working_tiles, layout.columns, _columns_each(layout)
        parts = [range(first, min(first + each, columns)) for first in range(0, columns, each)]
        teams = min(layout.bands, len(tiles) // len(parts))
        bands = (range(team, layout.bands, teams) for team in range(teams))
        blocks = dict(zip(tiles, itertools.product(bands, parts), strict=False))
    by_bands = itertools.groupby(blocks, key=lambda tile: blocks[tile][0])
    return Work(blocks, tuple(tuple(team) for _, team in by_bands))


def _columns_each(layout: Layout) -> int:
    """On Tensix one page, until a row has more pages than the chip has cores."""
    tiles = len(layout.working_tiles)
    together = ceil_div(layout.block, layout.device._page_shape[1])
    if layout.device.family == "tensix":
        columns = ceil_div(layout.columns, tiles)
    else:
        columns = max(ceil_div(layout.columns, max(tiles // layout.bands, 1)), _FEWEST_IPU_COLUMNS)
    return ceil_div(columns, together) * together


def rectangles(cores: Iterable[int], device: Device) -> list[tuple[int, int]]:
    """Returns the first and the last core of each of some rectangles that cover these exactly.

    They are the runs along the grid's rows, each joined to an equal one above it.
    """
    members, width = set(cores), (device.grid or (device.num_tiles,))[0]
    firsts = sorted(c for c in members if c % width == 0 or c - 1 not in members)
    lasts = sorted(c for c in members if (c + 1) % width == 0 or c + 1 not in members)
    corners: dict[tuple[int, int], int] = {}
    for first, last in zip(firsts, lasts, strict=True):
        corners[first, last] = corners.pop((first - width, last - width), first)
    return [(corner, last) for (_, last), corner in corners.items()]
