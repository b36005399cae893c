"""A matmul on an IPU: each tile makes a block of the result, from panels fetched in turn."""

from tessella._integers import ceil_div
from tessella.core._stock import StockOp
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._vertices import AMP, SpreadWork, bytes_of, exchange
from tessella.sim import _program as ir

_MOST_PANEL_BYTES = 64 * 1024
"""A tile is sent so much of the operands at a time. This is assumed: Poplibs' planner decides."""


def products(op: StockOp, *sizes: int) -> Code:
    dtype = op.operands[0].dtype
    return vertices.products(dtype, "float32" if op.fp32_accumulate else dtype, *sizes)


def epilogue(op: StockOp, elements: int) -> Code:
    names = [*["add"] * (len(op.operands) > 2), *filter(None, [op.activation])]
    return [ir.Operate(name, elements, (op.result.dtype,), op.result.dtype) for name in names]


def spread(op: StockOp, batch: int, m: int, k: int, n: int) -> SpreadWork:
    (a, b, *_), tiles = op.operands, op.cores
    teams = min(batch, tiles)

    def block(columns: int) -> tuple[int, int]:
        rows = min(m, tiles // teams // columns)
        return ceil_div(m, rows), ceil_div(ceil_div(n, AMP), columns) * AMP

    own_m, own_n = min(map(block, range(1, min(ceil_div(n, AMP), tiles // teams) + 1)), key=sum)
    column_bytes = bytes_of(a, own_m) + bytes_of(b, own_n)
    depth = min(k, max(_MOST_PANEL_BYTES // column_bytes // AMP, 1) * AMP)
    panel = exchange("panels", depth * column_bytes) + products(op, 1, own_m, depth, own_n)
    size = bytes_of(op.result, own_m * own_n)
    each = [ir.Repeat("panel", ceil_div(k, depth), panel), *epilogue(op, own_m * own_n)]
    each += exchange("result", size, writes=True)
    workers = teams * ceil_div(m, own_m) * ceil_div(n, own_n)
    code: Code = [ir.Repeat("matrix", ceil_div(batch, teams), each)]
    return SpreadWork(workers, depth * column_bytes + size, code)
