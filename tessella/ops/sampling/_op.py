"""ttnn's argmax and top-k over rows of logits. Each core takes some columns, and one merges."""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir


class Sampling(StockOp):
    """Its name is `argmax` or `top_k`."""

    kind = "sampling"

    def tensix(self) -> list[ir.Program]:
        return [_program(self)]


def _program(op: StockOp) -> ir.Program:
    """A RISC-V core scans for the argmax. Top-k sorts whole pages, and merges them in a tree."""
    (logits,), result = op.operands, op.result
    cores, rows = min(op.cores, logits.pages), logits.shape[0]
    pipe, out = ring("in", logits.dtype, 2), ring("out", result.dtype, 1)
    if op.name == "argmax":
        page, merge = (ir.Operate("scan", rows * n, (), None) for n in (PAGE, cores))
    else:
        page, merge = (ir.Operate("sort", n, (), None) for n in (1, (cores - 1).bit_length()))

    def each_page(code: Code) -> Code:
        return repeat("page", ceil_div(logits.pages, cores), lambda _: code)

    code = pieces.threads(
        each_page(pieces.read(pipe, logits, 1)),
        filled([out], 1, [*each_page(emptied([pipe], 1, [page])), merge]),
        pieces.written(out, result, 1),
    )
    return pieces.program(op, [pieces.cohort(op, range(cores), [pipe, out], code)])
