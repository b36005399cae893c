"""ttnn's rotary embedding, in which a matmul swaps the halves of each pair."""

from tessella.core._stock import StockOp
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.sim._program import Program

_PASSES = [("matmul", 1), ("mul", 2), ("mul", 2), ("add", 2)]


class Rope(StockOp):
    kind = "rope"

    def tensix(self) -> list[Program]:
        return [rows_program(self, [Sweep(_PASSES)])]
