"""Nearest upsampling of row-major images. A core reads a pixel once, and writes all its copies."""

import math

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir


class Upsample(StockOp):
    """Its operand and its result are [batch, height, width, channels]."""

    kind, keeps_format = "upsample", True

    @property
    def factors(self) -> tuple[int, int]:
        (_, height, width, _), (_, rows, columns, _) = self.operands[0].shape, self.result.shape
        return rows // height, columns // width

    @property
    def published_kind(self) -> str:
        return ""

    def reads_rows(self, operand: int) -> bool:
        return True

    def tensix(self) -> list[ir.Program]:
        (x,), size = self.operands, pieces.row_bytes(self.result)
        pages = ceil_div(size, PAGE * PAGE)
        pipe = ring("pixels", "uint8", 2 * pages)
        read = pieces.burst("x", x, 1, size)
        write = pieces.burst("result", self.result, math.prod(self.factors), size, writes=True)
        pixel = pieces.threads(
            filled([pipe], pages, [read, ir.Barrier()]),
            [],
            emptied([pipe], pages, [write, ir.Barrier()]),
        )
        return [pieces.dealt(self, math.prod(x.shape[:3]), [pipe], pixel)]
