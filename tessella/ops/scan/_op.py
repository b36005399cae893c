"""A running sum, product or extreme. A triangular matrix scans each page, and a carry is added."""

from collections.abc import Sequence

from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Tiles
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.sim._program import Program


class Scan(StockOp):
    kind = "scan"
    primitive_name = "cumulative"  # JAX has a `scan` of its own

    def backward(self, varied: Sequence[bool]) -> Op | None:
        return self if self.name == "cumsum" else None

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return one_shard_each(first_axes, tiles)

    @property
    def operations(self) -> list[str]:
        return ["sequential", "add"]

    def tensix(self) -> list[Program]:
        return [rows_program(self, [Sweep([("matmul", 2), ("add", 2), ("copy", 1)])])]
