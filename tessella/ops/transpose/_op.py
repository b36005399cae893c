"""A transpose, by pages or by the rows of their faces."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Tiles
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._rings import emptied, ring
from tessella.core.programs._streams import elementwise_program
from tessella.sim import _program as ir

_FACE_ROWS = 2 * PAGE
"""A page is four faces of 16 rows. Moving its rows apart takes a transfer for each."""


class Transpose(StockOp, kw_only=True):
    kind, keeps_format, has_operand_shape = "transpose", True, True
    permutation: Annotated[tuple[int, ...], "permutation"]

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return self.permutation[0] == 0 and one_shard_each(first_axes, tiles)

    def tensix(self) -> list[ir.Program]:
        return [_tensix_program(self)]

    def ipu_spread(self) -> vertices.SpreadWork:
        return vertices.spread_moved(self)


def _tensix_program(op: Transpose) -> ir.Program:
    """Whole pages move if the last two axes stay last. Otherwise each row of a face does."""
    (source,), rank = op.operands, len(op.permutation)
    *leading, height, width = op.result.shape
    padded = (*leading, ceil_div(height, PAGE) * PAGE, width)
    result = dataclasses.replace(op.result, shape=padded)
    if set(op.permutation[-2:]) == {rank - 2, rank - 1}:
        name = "copy" if op.permutation[-1] == rank - 1 else "transpose"
        like = dataclasses.replace(source, shape=padded)
        by_pages = dataclasses.replace(op, name=name, operands=(like,), result=result)
        return elementwise_program(by_pages)
    pipe, size = ring("pipe", source.dtype, 2), source.page_bytes // _FACE_ROWS
    scatter = pieces.burst("result", op.result, _FACE_ROWS, size, writes=True)
    write = emptied([pipe], 1, [scatter, ir.Barrier()])
    page = pieces.threads(pieces.read(pipe, source, 1), [], write)
    return pieces.dealt(op, source.pages, [pipe], page)
