"""Stock IPU kernels: Poplibs' vertices, with the exchanges that plain arrays need around them."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING, NamedTuple

from tessella._integers import ceil_div
from tessella.chips._formats import size_in_bytes
from tessella.core._tensor import Tensor
from tessella.core.programs._building import Code, repeat
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.core._stock import StockOp

AMP = 16
"""The side of the block of weights that the matrix unit holds."""
_FEWEST_ELEMENTS = 48
"""For one tile. Fewer save little beside the cost of starting a vertex."""


class SpreadWork(NamedTuple):
    """How plain arrays are worked on."""

    workers: int
    working_bytes: int
    code: Code


def bytes_of(array: Tensor, elements: int | None = None) -> int:
    return size_in_bytes(array.size if elements is None else elements, array.dtype)


def reduction(source: Tensor, axes: tuple[int, ...]) -> tuple[int, int, bool]:
    """The number of results, the terms of each, and whether those lie side by side."""
    terms = math.prod(source.shape[axis] for axis in axes)
    after = (
        size
        for axis, size in enumerate(source.shape)
        if axis > min(axes, default=0) and axis not in axes
    )
    return source.size // terms, terms, math.prod(after) == 1


def sums(dtype: str, results: int, terms: int, contiguous: bool, workers: int = 6) -> Code:
    """With at least so many results, each of the `workers` makes results of its own."""
    if not contiguous or results >= workers:
        return [ir.Operate("column_sum", results, (dtype,), dtype, depth=terms)]
    each: Code = [
        ir.Operate("row_sum", terms, (dtype,), None),
        ir.Operate("combine", min(terms, 6), (dtype,), dtype),
    ]
    return repeat("result", results, lambda _: each)


def products(dtype: str, partials: str, batch: int, m: int, k: int, n: int) -> Code:
    """Float32 partial sums leave one of the two sets of units idle."""
    blocks = batch * ceil_div(k, AMP) * ceil_div(n, AMP)
    return [ir.Operate("matmul", m, (dtype,), partials, depth=blocks)]


def elementwise(op: StockOp, elements: int) -> Code:
    has_scalar = op.name in ("add", "sub", "mul") and any(
        a.size == 1 < op.result.size for a in op.operands
    )
    names = ["scalar"] if has_scalar else op.operations
    return [ir.Operate(name, elements, (op.dtype,), op.result.dtype) for name in names]


def exchange(name: str, size: int, *, writes: bool = False) -> Code:
    return [ir.Sync(), ir.Burst(name, 1, size, "write" if writes else "read"), ir.Barrier()]


def on_tiles(op: StockOp, tiles: tuple[int, ...]) -> ir.Program:
    shards = collections.Counter(tiles)
    code, tree = op.ipu_shard(), op.ipu_gathering(len(shards))
    size = sum(map(bytes_of, (*op.operands, *op.results)))
    cohorts = [
        ir.Cohort(
            {tile: {} for tile, own in shards.items() if own == count},
            [ir.Buffer("shards", "uint8", count * size)],
            {"supervisor": [ir.Repeat("shard", count, code), *tree]},
        )
        for count in sorted(set(shards.values()))
    ]
    return ir.Program((1, 1), cohorts, synchronises_chip=bool(tree))


def across_tiles(result: Tensor, tiles: int) -> Code:
    """Two levels of gathering and adding. Every tile is priced as one that gathers."""
    code: Code = []
    for count in (math.isqrt(tiles), ceil_div(tiles, math.isqrt(tiles))):
        if count > 1:
            code += exchange("partial sums", count * bytes_of(result))
            code += sums(result.dtype, result.size, count, contiguous=result.size == 1)
    return code


def spread_elements(op: StockOp) -> SpreadWork:
    """Arrays of one shape are spread alike, and need no exchange."""
    workers, own = _shares(op)
    fetched = (each for each in op.operands if each.shape != op.result.shape)
    working = sum(bytes_of(each, min(own, each.size)) for each in fetched)
    code = exchange("operands", working) if working else []
    return SpreadWork(workers, working, code + elementwise(op, own))


def spread_moved(op: StockOp) -> SpreadWork:
    """The exchange does all the work."""
    workers, own = _shares(op)
    working = sum(bytes_of(each, min(own, each.size)) for each in op.operands)
    return SpreadWork(workers, working, exchange("operands", working) if working else [])


def _shares(op: StockOp) -> tuple[int, int]:
    workers = min(op.cores, ceil_div(op.result.size, _FEWEST_ELEMENTS))
    return workers, ceil_div(op.result.size, workers)


def spread(op: StockOp) -> ir.Program:
    workers, working, code = op.ipu_spread()
    held = ceil_div(sum(map(bytes_of, (*op.operands, *op.results))), op.device.num_tiles)
    buffers = [ir.Buffer("plain arrays", "uint8", held), ir.Buffer("working", "uint8", working)]
    cohort = ir.Cohort({tile: {} for tile in range(workers)}, buffers, {"supervisor": code})
    return ir.Program((1, 1), [cohort], synchronises_chip=True)
