"""ttnn's argmax, top-k and sort, along rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir

_LARGEST_SHARED_K, _FEWEST_PAGES_EACH = 2 * PAGE, 4
"""For a larger k, or fewer pages, `ttnn.topk` gives a whole row of pages to one core."""
_WIDEST_PAGED_ROW = 2**16 - 1
"""Its indices have 16 bits. A wider row takes `topk_large_indices`."""
_IPU_STEPS = 8
"""Assumed, for each step of putting an element in its place."""


class Ranking(StockOp, kw_only=True):
    """Its name is `argmax`, `argmin`, `top_k` or `sort`. Its arrays are [rows, width]."""

    kind, has_operand_shape = "sampling", True
    is_of_pages: bool = False
    """Whether a search converts its arrays. ttnn's reads rows, and writes rows of uint32."""

    def expanded(self) -> Sequence[Op]:
        """ttnn has no argmin, so that first turns the order of the values round."""
        if not self.is_of_pages or self.device.family != "tensix" or self.is_empty:
            return [self]
        (x,), y = self.operands, self.result
        name = "bfloat16" if x.dtype in BLOCK_FLOATS else x.dtype
        rows, places = Tensor(x.shape, name), Tensor(y.shape, "uint32")
        turning = []
        if self.name == "argmin":
            turning = [self.launching(Elementwise, name="negate", operands=(x,), result=x.at(None))]
            x = x.at(None)
        return [
            *turning,
            self.launching(Copy, name="untilize", operands=(x,), result=rows),
            self.launching(Ranking, name="argmax", operands=(rows,), result=places),
            self.launching(Copy, name="tilize", operands=(places,), result=places),
            self.launching(Elementwise, name="cast", operands=(places,), result=y),
        ]

    @property
    def rounds(self) -> bool:
        return False

    @property
    def published_kind(self) -> str:
        return "topk" if super().published_kind and self.name == "top_k" else ""

    def tensix(self) -> list[ir.Program]:
        x, k = self.operands[0], self.result.shape[-1]
        if self.name == "argmax":
            return [_argmax(self)]
        if self.name == "top_k" and (x.shape[0] < PAGE or x.shape[1] > _WIDEST_PAGED_ROW):
            # Each row is taken alone, as whole pages.
            alone = dataclasses.replace(
                self, result=Tensor((1, ceil_div(k, PAGE)), self.result.dtype)
            )
            each = _streamed(
                alone, ceil_div(x.shape[1], PAGE * PAGE), [ir.Operate("sort", 1, (), None)], []
            )
            return [pieces.dealt(self, x.shape[0], *each)]
        if self.name == "sort":
            stages = (x.columns - 1).bit_length()
            team = max(min(self.cores // x.bands, x.columns // 2), 1)  # each merges pairs of pages
            merges = stages * (stages + 1) // 2
            return [_sorted(self, x.bands * team, ceil_div(x.columns, team), merges)]
        helpers = min((self.cores - 1) // x.bands * x.bands, x.columns // _FEWEST_PAGES_EACH)
        if helpers > 1 and x.bands < _FEWEST_PAGES_EACH and k <= _LARGEST_SHARED_K:
            return _in_two_stages(self, 1 << helpers.bit_length() - 1)
        return [_sorted(self, x.bands, x.columns, ceil_div(k, PAGE) - 1)]

    def ipu_spread(self) -> vertices.SpreadWork:
        """Tiles share a row if there are few, and one of them goes through what the others kept."""
        (rows, width), k = self.shape, self.result.shape[-1]
        teams = min(rows, self.cores)
        members = max(min(self.cores // teams, math.isqrt(width // k)), 1)
        code: Code = []
        for terms in (ceil_div(width, members), members * k) if members > 1 else (width,):
            count = ceil_div(rows, teams) * terms
            steps = _IPU_STEPS * count * max(k - 1, 1).bit_length()
            code += vertices.exchange("x", vertices.bytes_of(self.operands[0], count))
            work = (("compare", count), ("sequential", steps))
            code += [ir.Operate(*each, (self.dtype,), self.dtype) for each in work]
        size = vertices.bytes_of(self.operands[0], ceil_div(rows * width, teams * members))
        return vertices.SpreadWork(teams * members, size, code)


def _streamed(op: StockOp, pages: int, each: Code, last: Code) -> tuple[list[ir.Buffer], Any]:
    x, made = op.operands[0], min(op.result.columns, pages)
    pipe, out = ring("in", x.dtype, 2), ring("out", op.result.dtype, made)
    writes = [pieces.burst("result", each, made, writes=True) for each in op.results]
    return [pipe, out], pieces.threads(
        repeat("page", pages, lambda _: pieces.read(pipe, x, 1)),
        filled([out], made, [*repeat("page", pages, lambda _: emptied([pipe], 1, each)), *last]),
        emptied([out], made, [*writes, ir.Barrier()]),
    )


def _argmax(op: StockOp) -> ir.Program:
    """RISC-V cores scan the pages, and one merges what those of a page row found."""
    x = op.operands[0]
    rows, team = min(x.shape[0], PAGE), max(min(op.cores // x.bands, x.columns), 1)
    page, merge = (ir.Operate("scan", rows * n, (), None) for n in (PAGE, team))
    return pieces.dealt(
        op, x.bands * team, *_streamed(op, ceil_div(x.columns, team), [page], [merge])
    )


def _sorted(op: StockOp, rows: int, pages: int, merges: int) -> ir.Program:
    """A core takes whole rows of pages. Each page is sorted into those kept, and merged further."""
    each: Code = [ir.Operate("sort", 1, (), None), ir.Operate("merge", merges, (), None)]
    return pieces.dealt(op, rows, *_streamed(op, pages, each, [ir.Operate("sort", 1, (), None)]))


def _in_two_stages(op: Ranking, helpers: int) -> list[ir.Program]:
    """Each helper sorts some columns, and one more core merges the largest of each."""
    x, kept = op.operands[0], op.result.columns
    merges: Code = [ir.Operate("merge", helpers * kept * (kept + 1) // 2, (), None)]
    final = dataclasses.replace(op, max_cores=x.bands)
    return [
        _sorted(op, x.bands * helpers, ceil_div(x.columns, helpers), 1),
        pieces.dealt(final, x.bands, *_streamed(op, 1, [], merges)),
    ]
