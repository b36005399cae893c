"""Between a row for each token, with its heads side by side, and a matrix for each head."""

import dataclasses
import itertools
from typing import Annotated

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core._tensor import interleaved_l1
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._rings import ring
from tessella.sim import _program as ir

_FACE_WIDTH = PAGE // 2


class Heads(StockOp, kw_only=True):
    """Its name is `create_heads` or `concat_heads`. Its results are [heads, tokens, width].

    So are its operands, unless one has the heads of all its results side by side.
    """

    kind, keeps_format = "heads", True
    sequences: Annotated[int, "sequences"] = 1
    """Among which the heads are divided. Each core takes a page row of tokens from one."""

    @property
    def row_bytes(self) -> int:
        """The two page rows that ttnn's kernel for joining heads buffers."""
        y = self.result
        pages = 2 * y.shape[0] // self.sequences * y.columns if self.name == "concat_heads" else 0
        return pages * y.page_bytes

    def buffer_bytes(self) -> int:
        return max(super().buffer_bytes(), min(self.row_bytes, self.device._usable_memory // 2))

    def tensix(self) -> list[ir.Program]:
        return [_by_rows(self) if self.result.shape[1] == 1 else _by_pages(self)]

    def ipu_spread(self) -> vertices.SpreadWork:
        return vertices.spread_moved(self)


def _by_pages(op: Heads) -> ir.Program:
    """The reader and the writer wait for each page."""
    pipe, reader, writer = ring("pipe", op.dtype, 4), Code(), Code()
    for x, y in zip(itertools.cycle(op.operands), op.results):
        pages = ceil_div(y.shape[0], op.sequences) * y.columns
        reader += [ir.Repeat("page", pages, pieces.read(pipe, x, 1))]
        writer += [ir.Repeat("page", pages, pieces.written(pipe, y, 1))]
    bands = op.sequences * ceil_div(op.result.shape[1], PAGE)
    return pieces.dealt(op, bands, [pipe], pieces.threads(reader, [], writer))


def _by_rows(op: Heads) -> ir.Program:
    """For one token of each sequence. Two threads fetch a core's rows, each from one face."""
    x, heads = op.operands[0], sum(each.shape[0] for each in op.results)
    cores = min(op.sequences if op.name == "create_heads" else heads // op.sequences, op.cores)
    count = ceil_div(heads, cores) * op.result.columns
    read = pieces.burst("rows", x, count, _FACE_WIDTH * pieces.element_bytes(x))
    is_interleaved = x.home in (None, interleaved_l1(op.device))
    code: Code = [
        dataclasses.replace(read, kind="lookup") if is_interleaved else read,
        ir.Barrier(),
    ]
    pages = ceil_div(count, PAGE)
    stored = [] if op.result.home else [pieces.burst("result", op.result, pages, writes=True)]
    threads = pieces.threads(code, [], [*code, *stored, ir.Barrier()])
    return pieces.dealt(op, cores, [ir.Buffer("rows", x.dtype, pages)], threads)
