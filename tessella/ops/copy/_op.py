"""A copy reads as much as it writes, and an update is made in place."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._streams import elementwise_program
from tessella.ops.copy._prefetch import prefetch_program
from tessella.ops.copy._rows import relayout_program, reshape_program, row_copy_program
from tessella.sim._program import Program


class Copy(StockOp):
    """A `reshape` makes row-major rows of another width.

    A `prefetch` brings weights from their banks to L1, while other kernels run.
    """

    kind, keeps_format = "copy", True
    is_of_pages: bool = False
    """Whether a reshape converts its own arrays, since their caller has placed them in pages."""
    by_rows: Annotated[bool, "by_rows"] = False
    """Whether the arrays of a slice, a pad or a concatenation are row-major."""

    @property
    def runs_beside(self) -> bool:
        return self.name == "prefetch"

    @property
    def published_kind(self) -> str:
        is_timed = super().published_kind and self.name in ("concat", "tilize", "untilize")
        return self.name if is_timed else ""

    @property
    def published_options(self) -> tuple[str, ...]:
        return *["row-major"] * self.by_rows, *super().published_options

    def expanded(self) -> Sequence[Op]:
        if not self.is_of_pages:
            return [self]
        (x,), y = self.operands, self.result
        alone = dataclasses.replace(self, is_of_pages=False)
        return [
            dataclasses.replace(alone, name="untilize", result=x),
            dataclasses.replace(alone, name="tilize", operands=(y,)),
        ]

    def buffer_bytes(self) -> int:
        """ttnn's conversions buffer a whole page row, as it is read and as it is written."""
        if self.name not in ("tilize", "untilize"):
            return super().buffer_bytes()
        row = self.result.columns * (self.operands[0].page_bytes + self.result.page_bytes)
        return max(super().buffer_bytes(), min(2 * row, self.device._usable_memory // 2))

    def tensix(self) -> list[Program]:
        if self.name in ("tilize", "untilize"):
            return [relayout_program(self)]
        if self.name == "prefetch":
            return [prefetch_program(self)]
        if self.name == "reshape":
            return [reshape_program(self)]
        if self.by_rows:
            return [row_copy_program(self, awaits_rows=self.name in ("concat", "move"))]
        return [elementwise_program(dataclasses.replace(self, name="copy"))]

    def ipu_spread(self) -> vertices.SpreadWork:
        return vertices.spread_moved(self)
