"""ttnn's flash attention: keys pass a block of queries in chunks, and the softmax is kept running.

If there are more cores than blocks, as in decode, a team shares one block's keys. Each of its cores
is priced as the one that merges their results.
"""

import functools

from tessella._integers import ceil_div
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir

_QUERY_BANDS, _KEY_BANDS = 2, 4


class Attention(StockOp):
    """The operands are queries [heads, rows, size], and the keys they see [heads, keys, size]."""

    kind = "attention"

    def tensix(self) -> list[ir.Program]:
        return [_program(self)]


def _program(op: StockOp) -> ir.Program:
    (q, keys), result = op.operands, op.result
    bands, key_bands = (Tensor(each.shape[1:], each.dtype).bands for each in (q, keys))
    m, size = min(bands, _QUERY_BANDS), q.columns
    blocks = q.shape[0] * ceil_div(bands, m)
    team = min(max(op.cores // blocks, 1), ceil_div(key_bands, _KEY_BANDS))
    queries, pairs, out = rings = [
        ring("q", q.dtype, 2 * m * size),
        ring("k and v", keys.dtype, 2 * _KEY_BANDS * size),
        ring("out", result.dtype, m * size),
    ]
    scratch = ir.Buffer("scores and sums", op.intermediate, m * (_KEY_BANDS + 2 * size + 4))

    def multiply(n: int, depth: int) -> Code:
        work = ir.Operate("matmul", m * n * size, (keys.dtype,), op.intermediate, op.phases, depth)
        return emptied([pairs], n * size, [ir.Configure(), work])

    passes = functools.partial(pieces.passes, op)
    rescale = passes([("maximum", 2), ("rough_exp", 1)], m)
    rescale += passes([("mul", 2), ("add", 2)], m * (size + 1))

    def chunk(n: int) -> Code:
        softmax = passes([("reduce", 1), ("add", 1), ("rough_exp", 1), ("reduce", 1)], m * n)
        return [*multiply(n, size), *softmax, *multiply(n, n), *rescale]

    own = ceil_div(key_bands, team)
    divide = passes([("reciprocal", 1)], m) + passes([("mul", 2)], m * size)
    compute = [
        *emptied([queries], m * size, pieces.blocks(own, _KEY_BANDS, chunk)),
        *repeat("member", team - 1, lambda _: rescale),
        *filled([out], m * size, divide),
    ]
    reader = pieces.read(queries, q, m * size)
    reader += pieces.blocks(own, _KEY_BANDS, lambda n: pieces.read(pairs, keys, n * size) * 2)
    block = pieces.threads(reader, compute, pieces.written(out, result, m * size))
    return pieces.dealt(op, blocks * team, [*rings, scratch], block)
