"""Stock IPU kernels: Poplibs' vertices, with the exchanges that plain arrays need around them."""

import collections
import math

from tessella._integers import ceil_div
from tessella.chips._formats import size_in_bytes
from tessella.kernels._building import Code, repeat
from tessella.kernels.stock._request import Array, StockRequest
from tessella.sim import _program as ir

_AMP = 16
"""The side of the block of weights that the matrix unit holds."""
_FEWEST_ELEMENTS = 48
"""For one tile. Fewer save little beside the cost of starting a vertex."""
_MOST_PANEL_BYTES = 64 * 1024


def ipu_program(request: StockRequest) -> ir.Program:
    return _on_tiles(request, request.tiles) if request.tiles else _spread(request)


def _bytes(array: Array, elements: int | None = None) -> int:
    return size_in_bytes(array.size if elements is None else elements, array.dtype)


def reduction(source: Array, axes: tuple[int, ...]) -> tuple[int, int, bool]:
    """The number of results, the terms of each, and whether those lie side by side."""
    terms = math.prod(source.shape[axis] for axis in axes)
    after = (
        size
        for axis, size in enumerate(source.shape)
        if axis > min(axes, default=0) and axis not in axes
    )
    return source.size // terms, terms, math.prod(after) == 1


def sums(dtype: str, results: int, terms: int, contiguous: bool) -> Code:
    if not contiguous or results >= 6:  # each worker makes results of its own
        return [ir.Operate("column_sum", results, (dtype,), dtype, depth=terms)]
    each: Code = [
        ir.Operate("row_sum", terms, (dtype,), None),
        ir.Operate("combine", min(terms, 6), (dtype,), dtype),
    ]
    return repeat("result", results, lambda _: each)


def _softmax(dtype: str, rows: int, width: int) -> Code:
    row: Code = [
        ir.Operate(name, 1 if name == "statistic" else width, (dtype,), dtype)
        for name in ("row_sum", "statistic", "scalar", "exp", "row_sum", "statistic", "scalar")
    ]
    return repeat("row", rows, lambda _: row)


def products(dtype: str, partials: str, batch: int, m: int, k: int, n: int) -> Code:
    """Float32 partial sums leave one of the two sets of units idle."""
    blocks = batch * ceil_div(k, _AMP) * ceil_div(n, _AMP)
    return [ir.Operate("matmul", m, (dtype,), partials, depth=blocks)]


def _products(request: StockRequest, *sizes: int) -> Code:
    dtype = request.operands[0].dtype
    return products(dtype, "float32" if request.fp32_accumulate else dtype, *sizes)


def _vertices(request: StockRequest, elements: int) -> Code:
    has_scalar = request.name in ("add", "sub", "mul") and any(
        a.size == 1 < request.result.size for a in request.operands
    )
    return [
        ir.Operate(
            "scalar" if has_scalar else request.name,
            elements,
            (request.dtype,),
            request.result.dtype,
        )
    ]


def _exchange(name: str, size: int, *, writes: bool = False) -> Code:
    return [ir.Sync(), ir.Burst(name, 1, size, "write" if writes else "read"), ir.Barrier()]


def _on_tiles(request: StockRequest, tiles: tuple[int, ...]) -> ir.Program:
    source, result, shards = request.operands[0], request.result, collections.Counter(tiles)
    if request.name == "matmul":
        code = _products(request, *request.shape)
    elif request.name == "softmax":
        code = _softmax(source.dtype, source.size // source.shape[-1], source.shape[-1])
    elif request.name == "reduce":
        code = sums(source.dtype, *reduction(source, request.axes))
    else:
        code = _vertices(request, result.size)
    tree = _across_tiles(result, len(shards)) if request.across_tiles else []
    size = sum(map(_bytes, (*request.operands, result)))
    cohorts = [
        ir.Cohort(
            {tile: {} for tile, own in shards.items() if own == count},
            [ir.Buffer("shards", "uint8", count * size)],
            {"supervisor": [ir.Loop("shard", count, code), *tree]},
        )
        for count in sorted(set(shards.values()))
    ]
    return ir.Program((1, 1), cohorts, synchronises_chip=bool(tree))


def _across_tiles(result: Array, tiles: int) -> Code:
    """Two levels of gathering and adding. Every tile is priced as one that gathers."""
    code: Code = []
    for count in (math.isqrt(tiles), ceil_div(tiles, math.isqrt(tiles))):
        if count > 1:
            code += _exchange("partial sums", count * _bytes(result))
            code += sums(result.dtype, result.size, count, contiguous=result.size == 1)
    return code


def _spread(request: StockRequest) -> ir.Program:
    result, tiles = request.result, request.cores
    if request.name == "matmul":
        workers, working, code = _spread_matmul(request)
    elif request.name in ("softmax", "reduce"):
        workers, working, code = _spread_rows(request)
    else:
        workers = min(tiles, ceil_div(result.size, _FEWEST_ELEMENTS))
        own = ceil_div(result.size, workers)
        # Arrays of one shape are spread alike, and need no exchange.
        moves = request.name in ("copy", "transpose", "gather")
        fetched = (a for a in request.operands if moves or a.shape != result.shape)
        working = sum(_bytes(each, min(own, each.size)) for each in fetched)
        code = (_exchange("operands", working) if working else []) + (
            [] if moves else _vertices(request, own)
        )
    held = ceil_div(sum(map(_bytes, (*request.operands, result))), request.device.num_tiles)
    buffers = [ir.Buffer("plain arrays", "uint8", held), ir.Buffer("working", "uint8", working)]
    cohort = ir.Cohort({tile: {} for tile in range(workers)}, buffers, {"supervisor": code})
    return ir.Program((1, 1), [cohort], synchronises_chip=True)


def _spread_rows(request: StockRequest) -> tuple[int, int, Code]:
    """The tiles that work, their working bytes, and their code."""
    source, result = request.operands[0], request.result
    rows, terms, contiguous = reduction(source, request.axes)
    teams = min(rows, request.cores)
    members = 1 if request.name == "softmax" else max(min(request.cores // teams, terms // 1024), 1)
    own_rows, own_terms = ceil_div(rows, teams), ceil_div(terms, members)
    size = _bytes(source, own_rows * own_terms)
    if request.name == "softmax":
        code = _softmax(source.dtype, own_rows, terms) + _exchange("result", size, writes=True)
    else:
        own = Array((own_rows,), result.dtype)
        code = sums(source.dtype, own_rows, own_terms, contiguous) + _across_tiles(own, members)
        code += _exchange("result", _bytes(own), writes=True)
    return teams * members, size, _exchange("x", size) + code


def _spread_matmul(request: StockRequest) -> tuple[int, int, Code]:
    """Each tile makes a block of the result, from panels of A and B that it fetches in turn."""
    (a, b), (batch, m, k, n), tiles = request.operands, request.shape, request.cores
    batch, m = (batch, m) if b.shape[0] > 1 else (1, batch * m)
    teams = min(batch, tiles)

    def block(columns: int) -> tuple[int, int]:
        return ceil_div(m, min(m, tiles // teams // columns)), ceil_div(
            ceil_div(n, _AMP), columns
        ) * _AMP

    own_m, own_n = min(map(block, range(1, min(ceil_div(n, _AMP), tiles // teams) + 1)), key=sum)
    column_bytes = _bytes(a, own_m) + _bytes(b, own_n)
    depth = min(k, max(_MOST_PANEL_BYTES // column_bytes // _AMP, 1) * _AMP)
    panel = _exchange("panels", depth * column_bytes) + _products(request, 1, own_m, depth, own_n)
    size = _bytes(request.result, own_m * own_n)
    each: Code = [
        ir.Loop("panel", ceil_div(k, depth), panel),
        *_exchange("result", size, writes=True),
    ]
    workers = teams * ceil_div(m, own_m) * ceil_div(n, own_n)
    return workers, depth * column_bytes + size, [ir.Loop("matrix", ceil_div(batch, teams), each)]
