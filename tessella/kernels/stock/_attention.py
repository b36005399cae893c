"""ttnn's flash attention: keys pass a block of queries in chunks, and the softmax is kept running.

If there are more cores than blocks, as in decode, a team shares one block's keys. Each of its cores
is priced as the one that merges their results.
"""

from tessella._integers import ceil_div
from tessella.kernels._building import Code, in_chunks, repeat
from tessella.kernels._tensix_rings import ring
from tessella.kernels.stock import _pieces as pieces
from tessella.kernels.stock._request import Array, StockRequest
from tessella.kernels.stock._row_passes import operation
from tessella.sim import _program as ir

_QUERY_BANDS, _KEY_BANDS = 2, 4


def attention_program(request: StockRequest) -> ir.Program:
    """The operands are queries [heads, rows, size], and the keys they see [heads, keys, size]."""
    (q, keys), result = request.operands, request.result
    bands, key_bands = (Array(each.shape[1:], each.dtype).bands for each in (q, keys))
    m, size = min(bands, _QUERY_BANDS), q.columns
    blocks = q.shape[0] * ceil_div(bands, m)
    team = min(max(request.cores // blocks, 1), ceil_div(key_bands, _KEY_BANDS))
    queries, pairs, out = rings = [
        ring("q", q.dtype, 2 * m * size),
        ring("k and v", keys.dtype, 2 * _KEY_BANDS * size),
        ring("out", result.dtype, m * size),
    ]
    scratch = ir.Buffer("scores and sums", request.intermediate, m * (_KEY_BANDS + 2 * size + 4))

    def read(target: ir.Buffer, array: Array, pages: int) -> Code:
        return pieces.filled([target], pages, [pieces.burst("x", array, pages), ir.Barrier()])

    def multiply(n: int, depth: int) -> Code:
        work = ir.Operate(
            "matmul", m * n * size, (keys.dtype,), request.intermediate, request.phases, depth
        )
        return pieces.emptied([pairs], n * size, [ir.Configure(), work])

    def passes(*listed: tuple[str, int, int]) -> Code:
        return [step for each in listed for step in (ir.Configure(), operation(request, *each))]

    rescale = passes(("maximum", 2, m), ("rough_exp", 1, m), ("mul", 2, m * (size + 1)))
    rescale += passes(("add", 2, m * (size + 1)))

    def chunk(n: int) -> Code:
        softmax = passes(*((name, 1, m * n) for name in ("reduce", "add", "rough_exp", "reduce")))
        return [*multiply(n, size), *softmax, *multiply(n, n), *rescale]

    own = ceil_div(key_bands, team)
    compute = [
        *pieces.emptied(
            [queries], m * size, in_chunks("k", own, _KEY_BANDS, lambda _, n: chunk(n))
        ),
        *repeat("member", team - 1, lambda _: rescale),
        *pieces.filled([out], m * size, passes(("reciprocal", 1, m), ("mul", 2, m * size))),
    ]
    reader = read(queries, q, m * size)
    reader += in_chunks("k", own, _KEY_BANDS, lambda _, n: read(pairs, keys, n * size) * 2)
    block = pieces.threads(reader, compute, pieces.written(out, result, m * size))
    cohorts = [
        pieces.cohort(
            request,
            cores,
            [*rings, scratch],
            {name: [ir.Loop("block", count, code)] for name, code in block.items()},
        )
        for count, cores in pieces.by_share(blocks * team, range(request.cores)).items()
    ]
    return pieces.program(request, cohorts)
