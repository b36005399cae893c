"""Kernels for row-major layout, in which each row is a transfer of its own."""

import dataclasses
import math

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir

_WIDEST = 64
"""In pages. A wider row goes in parts."""
_FILL_BYTES = 1024
"""What a RISC-V core stores in the time that it takes to fill a page from its first row."""
_ALIGNMENT = 16
"""In bytes. The NoC moves nothing to an address that is aligned otherwise than its source."""


def relayout_program(op: StockOp, *, awaits_reads: bool = False) -> ir.Program:
    """A core takes whole page rows. Pages are read one by one, and rows 32 at a time."""
    x, y = op.operands[0], op.result
    # One page row to be tilized is cut over the cores.
    team = min(y.columns, op.cores) if op.name == "tilize" and y.bands == 1 else 1
    parts = max(ceil_div(y.columns, _WIDEST), team)
    pages, size = ceil_div(y.columns, parts), ceil_div(pieces.row_bytes(y), parts)
    pipe, out = ring("in", x.dtype, 2 * pages), ring("out", y.dtype, 2 * pages)
    turn = ir.Operate("tilize", pages, (), None)
    if x.shard and x.home == y.home:
        code: Code = [
            ir.Configure(),
            ir.Operate("tilize", x.bytes_on_a_core // x.page_bytes, (), None),
        ]
        return pieces.program(
            op, [pieces.cohort(op, list(x.shards), [], pieces.threads([], code, []))]
        )
    own, fill = ceil_div(_rows_of(y), y.bands), Code()
    if op.name == "untilize":
        # The kernel that drops padding waits for each row.
        has_padding = _rows_of(y) < y.bands * PAGE or math.prod(y.shape[-1:]) % PAGE
        read, write = (
            pieces.burst("x", x, pages, awaited=1),
            pieces.burst("result", y, own, size, writes=True, awaited=int(bool(has_padding))),
        )
    else:
        read, write = (
            pieces.burst("x", x, own, size, awaited=int(awaits_reads)),
            pieces.burst("result", y, pages, writes=True, awaited=1),
        )
        padding = pages * PAGE * PAGE * pieces.element_bytes(x) - own * size
        fill += [ir.Stores("row", count)] if (count := round(padding / _FILL_BYTES)) else []
    band = pieces.threads(
        filled([pipe], pages, [read, *fill, ir.Barrier()]),
        emptied([pipe], pages, filled([out], pages, [ir.Configure(), turn])),
        emptied([out], pages, [write, ir.Barrier()]),
    )
    return pieces.dealt(op, y.bands * team, [pipe, out], pieces.looped(ceil_div(parts, team), band))


def row_copy_program(op: StockOp, *, awaits_rows: bool) -> ir.Program:
    """The cores share the result's rows, and take up to 32 between two barriers."""
    x, y = op.operands[0], op.result
    rows, parts = _rows_of(y), ceil_div(y.columns, _WIDEST)
    count = 1 if awaits_rows else min(ceil_div(rows, op.cores), PAGE)
    pages, size = ceil_div(y.columns, parts), ceil_div(pieces.row_bytes(y), parts)
    pipe = ring("pipe", y.dtype, 2 * pages)
    read, write = (
        pieces.burst("x", x, count, size),
        pieces.burst("result", y, count, size, writes=True),
    )
    batch = pieces.threads(
        filled([pipe], pages, [read, ir.Barrier()]),
        [],
        emptied([pipe], pages, [write, ir.Barrier()]),
    )
    return pieces.dealt(op, ceil_div(rows, count), [pipe], pieces.looped(parts, batch))


def reshape_program(op: StockOp) -> ir.Program:
    """One thread reads a row, waits for it, and then places each piece of it in turn.

    That is tt-metal's rm_reshape_interleaved.cpp. A piece that is not aligned is first copied to
    its place in a row in L1. A core takes rows that end where one of the result ends.
    """
    x, y = op.operands[0], op.result
    before, after = pieces.row_bytes(x), pieces.row_bytes(y)
    whole = math.lcm(before, after)
    reads, writes = whole // before, whole // after
    parts = reads + writes - 1

    def awaited(burst: ir.Burst) -> Code:
        return [ir.Repeat("row", burst.count, [dataclasses.replace(burst, count=1), ir.Barrier()])]

    code = awaited(pieces.burst("x", x, reads, before))
    if before % _ALIGNMENT or after % _ALIGNMENT:
        code += awaited(ir.Burst("piece", parts, ceil_div(whole, parts), "local"))
        code += awaited(pieces.burst("result", y, writes, after, writes=True))
    else:  # the next read hides the wait for the last piece of a row
        code += [pieces.burst("result", y, reads, ceil_div(whole, parts), writes=True)]
        code += awaited(pieces.burst("result", y, writes - 1, ceil_div(whole, parts), writes=True))
    runs = ceil_div(_rows_of(x), reads)
    return pieces.dealt(op, runs, [], pieces.threads([*code, ir.Barrier()], [], []))


def _rows_of(x: Tensor) -> int:
    return math.prod(x.shape[:-1])
