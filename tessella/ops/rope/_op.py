"""ttnn's rotary embeddings. The reader waits for each page of x and of the tables."""

import math
from collections.abc import Sequence
from typing import Annotated

from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Tiles
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir


class Rope(StockOp, kw_only=True):
    """Its operands are x and one table, which stands for both."""

    kind, keeps_format = "rope", True
    pairs_neighbours: Annotated[bool, "pairs_neighbours"] = True
    """Whether neighbours pair up, which a matmul swaps. If not, the halves are read crosswise."""

    @property
    def rounds(self) -> bool:
        return True

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """The opposite rotation."""
        op = None if self.is_backward or any(varied[1:]) else self.differentiated(varied[:1])
        return op and op.relocated(op.operands[:1], op.results)

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """It takes its rows in any order. Pairs that are an axis of their own stay in the row."""
        within_rows = 2 if shape[-1] == 2 else 1
        return self.can_move and order[-within_rows:] == tuple(range(len(order)))[-within_rows:]

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return one_shard_each(first_axes, tiles)

    @property
    def operations(self) -> list[str]:
        return ["copy", "mul", "mul", "add"]

    def tensix(self) -> list[ir.Program]:
        x, table, width = self.operands[0], self.operands[-1], self.result.columns
        swap = ("matmul", 1) if self.pairs_neighbours else ("mul", 2)
        work = [swap, ("mul", 2), ("mul", 2), ("add", 2)]
        if x.shard and x.home == self.result.home:
            at_once = width if self.pairs_neighbours else 1
            code: Code = (
                []
                if table.shard
                else [pieces.burst("tables", table, 2 * width, awaited=width), ir.Barrier()]
            )
            code += [
                ir.Repeat(
                    "pages", math.prod(x.shard) // at_once, pieces.passes(self, work, at_once)
                )
            ]
            cohort = pieces.cohort(self, list(x.shards), [], pieces.threads([], code, []))
            return [pieces.program(self, [cohort])]
        pipe, out = ring("in", x.dtype, 2), ring("out", self.result.dtype, 2)
        read = [x, table, table] if self.pairs_neighbours else [x, table, table, x]
        reads: Code = [s for each in read for s in (pieces.burst("x", each, 1), ir.Barrier())]
        compute = emptied([pipe], 1, filled([out], 1, pieces.passes(self, work, 1)))
        page = pieces.threads(
            filled([pipe], 1, reads), compute, pieces.written(out, self.result, 1)
        )
        return [pieces.dealt(self, x.bands, [pipe, out], pieces.looped(width, page))]
