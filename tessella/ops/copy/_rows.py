"""Between pages and row-major layout, in which each row is a transfer of its own."""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir

_WIDEST = 64
"""In pages. A wider row goes in parts."""


def relayout_program(op: StockOp) -> ir.Program:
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
    if op.name == "untilize":
        read, write = (
            pieces.burst("x", x, pages, awaited=1),
            pieces.burst("result", y, PAGE, size, writes=True),
        )
    else:
        read, write = (
            pieces.burst("x", x, PAGE, size),
            pieces.burst("result", y, pages, writes=True, awaited=1),
        )
    band = pieces.threads(
        filled([pipe], pages, [read, ir.Barrier()]),
        emptied([pipe], pages, filled([out], pages, [ir.Configure(), turn])),
        emptied([out], pages, [write, ir.Barrier()]),
    )
    return pieces.dealt(op, y.bands * team, [pipe, out], pieces.looped(ceil_div(parts, team), band))
