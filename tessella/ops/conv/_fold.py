"""ttnn's fold, which makes a row of each patch of a row-major image."""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir


class Fold(StockOp, kw_only=True):
    """Its arrays have a row for each patch. It is never stored."""

    only_moves, keeps_format = True, True
    parts: int
    """The image rows that a patch has. Each is read on its own."""

    @property
    def published_kind(self) -> str:
        return ""

    def tensix(self) -> list[ir.Program]:
        (x,), y, size = self.operands, self.result, pieces.row_bytes(self.result)
        pages = ceil_div(size, PAGE * PAGE)
        pipe = ring("patches", "uint8", 2 * pages)
        read = pieces.burst("x", x, self.parts, size // self.parts)
        write = pieces.burst("result", y, 1, size, writes=True)
        patch = pieces.threads(
            filled([pipe], pages, [read, ir.Barrier()]),
            [],
            emptied([pipe], pages, [write, ir.Barrier()]),
        )
        return [pieces.dealt(self, y.size // y.shape[-1], [pipe], patch)]
