"""A transpose, by pages or by the rows of their faces."""

from collections.abc import Sequence
from typing import Annotated

from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Tiles
from tessella.core.programs import _vertices as vertices
from tessella.ops.transpose._tensix import transpose_program
from tessella.sim import _program as ir


class Transpose(StockOp, kw_only=True):
    kind, keeps_format, has_operand_shape = "transpose", True, True
    permutation: Annotated[tuple[int, ...], "permutation"]
    by_rows: Annotated[bool, "by_rows"] = False
    """Whether its arrays are row-major."""

    @property
    def published_options(self) -> tuple[str, ...]:
        kernel = "row-major" if self.by_rows else "pages" if self.keeps_pages else "rows of faces"
        return (kernel, *super().published_options) if self.device.family == "tensix" else ()

    @property
    def keeps_pages(self) -> bool:
        """Whether the last two axes stay last."""
        rank = len(self.permutation)
        return set(self.permutation[-2:]) == {rank - 2, rank - 1}

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return self.permutation[0] == 0 and one_shard_each(first_axes, tiles)

    def tensix(self) -> list[ir.Program]:
        return [transpose_program(self)]

    def ipu_spread(self) -> vertices.SpreadWork:
        return vertices.spread_moved(self)
