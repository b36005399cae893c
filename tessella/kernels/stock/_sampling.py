"""ttnn's argmax and top-k over rows of logits. Each core takes some columns, and one merges."""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.kernels._building import Code, repeat
from tessella.kernels._tensix_rings import ring
from tessella.kernels.stock import _pieces as pieces
from tessella.kernels.stock._request import StockRequest
from tessella.sim import _program as ir


def sampling_program(request: StockRequest) -> ir.Program:
    """A RISC-V core scans for the argmax. Top-k sorts whole pages, and merges them in a tree."""
    (logits,), result = request.operands, request.result
    cores, rows = min(request.cores, logits.pages), logits.shape[0]
    pipe, out = ring("in", logits.dtype, 2), ring("out", result.dtype, 1)
    if request.name == "argmax":
        page, merge = (ir.Operate("scan", rows * n, (), None) for n in (PAGE, cores))
    else:
        page, merge = (ir.Operate("sort", n, (), None) for n in (1, (cores - 1).bit_length()))

    def each_page(code: Code) -> Code:
        return repeat("page", ceil_div(logits.pages, cores), lambda _: code)

    code = pieces.threads(
        each_page(pieces.filled([pipe], 1, [pieces.burst("x", logits, 1), ir.Barrier()])),
        pieces.filled([out], 1, [*each_page(pieces.emptied([pipe], 1, [page])), merge]),
        pieces.written(out, result, 1),
    )
    return pieces.program(request, [pieces.cohort(request, range(cores), [pipe, out], code)])
