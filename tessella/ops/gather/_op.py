"""Rows by their indices: an embedding, its gradient, and a cache's update."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir

_WIDEST = 64
"""In pages. A wider row goes in parts."""


class Gather(StockOp, kw_only=True):
    """Its name is `gather`, `scatter` or `update_cache`, and its arrays are the rows that move."""

    kind, keeps_format = "gather", True
    table: Annotated[tuple[int, ...], "table"] = ()
    """The shape of what a gather reads from, and so of its gradient."""
    sequences: Annotated[int, "sequences"] = 1
    """A core takes each one's updates."""
    is_loaded: bool = False
    """Whether it looks up rows of weights."""

    @property
    def rounds(self) -> bool:
        return self.name == "scatter" and "float" in self.result.dtype

    @property
    def parts(self) -> int:
        """ttnn's tables are bfloat16, so float32 weights are the sum of three."""
        is_wide = self.operands[0].dtype == self.result.dtype == "float32"
        return 3 if is_wide and self.is_loaded and self.device.family == "tensix" else 1

    def backward(self, varied: Sequence[bool]) -> Op | None:
        return dataclasses.replace(self, name="scatter") if self.name == "gather" else None

    def expanded(self) -> Sequence[Op]:
        """A gradient starts as zeros. The parts of float32 rows are widened and added up."""
        if self.parts > 1:
            wide = self.result.at(None)
            narrow = dataclasses.replace(wide, dtype="bfloat16")
            part: list[Op] = [self.relocated([narrow], [narrow])]
            if any(size % PAGE for size in wide.shape):  # only whole pages are tilized on the way
                part.append(self.launching(Copy, name="tilize", operands=(narrow,), result=narrow))
            part.append(self.launching(Elementwise, name="cast", operands=(narrow,), result=wide))
            first, last = (
                self.launching(Elementwise, name="add", operands=(wide, wide), result=total)
                for total in (wide, self.result)
            )
            return [*part, *part, first, *part, last]
        if self.name != "scatter" or not self.table:
            return [self]
        whole = dataclasses.replace(self.result, shape=self.table)
        zero = Tensor((1,), whole.dtype)
        clear = self.launching(Elementwise, name="copy", operands=(zero,), result=whole)
        return [clear, dataclasses.replace(self, table=())]

    @property
    def published_kind(self) -> str:
        return super().published_kind and {"gather": "embedding"}.get(self.name, self.name)

    def tensix(self) -> list[ir.Program]:
        return [_gathered(self) if self.name == "gather" else _scattered(self)]

    def ipu_spread(self) -> vertices.SpreadWork:
        return vertices.spread_moved(self)


def _gathered(op: Gather) -> ir.Program:
    """A core takes 32 indices at a time, waits for each row, and makes pages of them."""
    table, y = op.operands[0], op.result
    parts = ceil_div(y.columns, _WIDEST)
    pages, size = ceil_div(y.columns, parts), ceil_div(pieces.row_bytes(y), parts)
    pipe, out = ring("rows", y.dtype, 2 * pages), ring("out", y.dtype, 2 * pages)
    indices = pieces.burst("indices", y.at(None), 1, 4 * PAGE)
    rows = pieces.burst("rows", table, min(y.shape[0], PAGE), size, awaited=1)
    band = pieces.threads(
        filled([pipe], pages, [indices, ir.Barrier(), rows, ir.Barrier()]),
        emptied([pipe], pages, filled([out], pages, [ir.Operate("tilize", pages, (), None)])),
        pieces.written(out, y, pages),
    )
    return pieces.dealt(op, y.bands * parts, [pipe, out], band)


def _scattered(op: Gather) -> ir.Program:
    """For each row, the pages that hold it are read, taken apart, changed and written back."""
    x, y = op.operands[0], op.result
    pages = min(y.columns, _WIDEST)
    count = y.shape[0] * ceil_div(y.columns, pages)
    cores = op.sequences if op.name == "update_cache" else ceil_div(count, PAGE)
    old, apart, changed, new = rings = [
        ring(name, y.dtype, pages) for name in ("old", "rows", "changed", "new")
    ]
    turn: Code = [ir.Configure(), ir.Operate("tilize", pages, (), None)]
    patch: Code = [pieces.burst("row", x, 1, pages * PAGE * pieces.element_bytes(x)), ir.Barrier()]
    row = pieces.threads(
        pieces.read(old, y, pages),
        [
            *emptied([old], pages, filled([apart], pages, turn)),
            *emptied([changed], pages, filled([new], pages, turn)),
        ],
        [*emptied([apart], pages, filled([changed], pages, patch)), *pieces.written(new, y, pages)],
    )
    code = pieces.looped(ceil_div(count, cores), row)
    code["reader"] = [
        pieces.burst("indices", y.at(None), 1, 4 * PAGE),
        ir.Barrier(),
        *code["reader"],
    ]
    return pieces.dealt(op, cores, rings, code)
