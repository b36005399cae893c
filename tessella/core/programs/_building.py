"""Pieces that the tile programs of both chip families are built from."""

import collections
from collections.abc import Callable, Mapping

from tessella._frozen import Frozen
from tessella.core._tensor import Blocks
from tessella.sim import _program as ir
from tessella.sim._index import Index, Variable

Code = list[ir.Instruction]

FIRST_BAND = Variable("first band")
FIRST_COLUMN = Variable("first column")
FIRST_STRIP = Variable("first strip")


class Share(Frozen):
    """How much a tile does: bands of so many columns of pages, then strips of a column sum."""

    bands: int
    band_step: int
    columns: int
    width: int
    """Of its columns, in elements and without padding."""
    leads: bool
    """Whether it has its bands' first column."""
    strips: int


def group_by_share(
    blocks: Blocks, strips: Mapping[int, range], width: int, page_width: int
) -> dict[Share, dict[int, dict[str, int]]]:
    """Each share's tiles and their arguments, for rows of `width` elements."""
    groups: dict[Share, dict[int, dict[str, int]]] = collections.defaultdict(dict)
    nothing = range(0)
    for tile in sorted({*blocks, *strips}):
        bands, columns = blocks.get(tile, (nothing, nothing))
        summed = strips.get(tile, nothing)
        own_width = min(columns.stop * page_width, width) - columns.start * page_width
        share = Share(len(bands), bands.step, len(columns), own_width, 0 in columns, len(summed))
        groups[share][tile] = {
            FIRST_BAND.name: bands.start,
            FIRST_COLUMN.name: columns.start,
            FIRST_STRIP.name: summed.start,
        }
    return groups


def repeat(name: str, count: int, body: Callable[[Index], Code]) -> Code:
    if count <= 1:
        return body(0) if count == 1 else []
    return [ir.Repeat(name, count, body(Variable(name)))]


def in_chunks(name: str, total: int, size: int, body: Callable[[Index, int], Code]) -> Code:
    """Calls `body(which chunk, its length)`. The last chunk may be short."""
    whole, rest = divmod(total, size)
    return repeat(name, whole, lambda chunk: body(chunk, size)) + (
        body(whole, rest) if rest else []
    )
