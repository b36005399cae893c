"""Stock Tensix kernels through which pages stream: elementwise ops, copies and reductions.

Like ttnn's, their readers and writers wait for each page before they start on the next.
"""

import dataclasses
import math

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.kernels._building import Code, in_chunks, repeat
from tessella.kernels._tensix_rings import BLOCK, ring
from tessella.kernels.stock import _pieces as pieces
from tessella.kernels.stock._request import Array, StockRequest
from tessella.sim import _program as ir

_FACE_ROWS = 2 * PAGE
"""A page is four faces of 16 rows. Moving its rows apart takes a transfer for each."""


def elementwise_program(request: StockRequest, block: int = 1, depth: int = 2) -> ir.Program:
    """`block` pages go between two barriers, and a buffer holds `depth` blocks."""
    result = request.result
    scalars = [each for each in request.operands if each.size == 1 < result.size]
    streamed = [each for each in request.operands if each not in scalars]
    spread = [a for a in streamed if a.shape[-1:] == (1,) != result.shape[-1:]]
    rows = [
        a for a in streamed if a.shape[-2:-1] == (1,) != result.shape[-2:-1] and a not in spread
    ]
    paged = [each for each in streamed if each not in spread]
    rings = [ring(f"in {i}", each.dtype, block * depth) for i, each in enumerate(paged)]
    out = ring("out", result.dtype, block * depth)
    operation = _operation(request)

    def operate(pages: int) -> ir.Operate:
        dtypes = tuple(each.dtype for each in request.operands)
        return ir.Operate(operation, pages, dtypes, result.dtype, request.phases)

    # A scalar core fills the page of an operand that is broadcast.
    start: Code = [ir.Stores("scalar")] * len(scalars)
    if shards := _even_shards(request, streamed):
        code = pieces.threads(
            start, [ir.Configure(), operate(ceil_div(result.pages, len(shards)))], []
        )
        return pieces.program(request, [pieces.cohort(request, shards, [], code)])

    def read_block(pages: int) -> Code:
        reads = [pieces.burst(f"operand {i}", each, pages) for i, each in enumerate(paged)]
        return pieces.filled(
            rings, pages, [*reads, ir.Barrier(), *[ir.Stores("row", pages)] * len(rows)]
        )

    def read_band(pages: int) -> Code:
        fills = [
            step
            for a in spread
            for step in (pieces.burst("column", a, 1), ir.Barrier(), ir.Stores("column"))
        ]
        return fills + in_chunks("block", pages, block, lambda _, n: read_block(n))

    def compute_block(pages: int) -> Code:
        return pieces.emptied(rings, pages, pieces.filled([out], pages, [operate(pages)]))

    def cohort(pages: int, cores: list[int]) -> ir.Cohort:
        band = result.columns if spread else pages
        code = pieces.threads(
            start + in_chunks("band", pages, band, lambda _, n: read_band(n)),
            [ir.Configure(), *in_chunks("block", pages, block, lambda _, n: compute_block(n))],
            in_chunks("block", pages, block, lambda _, n: pieces.written(out, result, n)),
        )
        return pieces.cohort(request, cores, [*rings, out], code)

    if not rings:  # only the reader's fills hold the others up
        return elementwise_program(
            dataclasses.replace(
                request, operands=(*request.operands, dataclasses.replace(result, home=None))
            )
        )
    shares = pieces.by_share(result.pages, range(request.cores))
    return pieces.program(request, [cohort(*each) for each in shares.items()])


def _operation(request: StockRequest) -> str:
    if request.name == "cast":  # the packer converts between floats
        return "copy" if "float" in request.result.dtype else "to_integer"
    if request.name == "div" and request.operands[1].size == 1:  # by its reciprocal
        return "mul"
    return request.name


def _even_shards(request: StockRequest, streamed: list[Array]) -> list[int]:
    """The cores, if they can work in place. ttnn's binary kernel needs equal shards for that."""
    result, home = request.result, request.result.home
    if not home or any((each.home, each.shape) != (home, result.shape) for each in streamed):
        return []
    shards = home.shards(result.bands, result.columns)
    sizes = {len(bands) * len(columns) for bands, columns in shards.values()}
    return list(shards) if len(sizes) == 1 or len(streamed) == 1 else []


def transpose_program(request: StockRequest) -> ir.Program:
    """Whole pages move if the last two axes stay last. Otherwise each row of a face does."""
    (source,), rank = request.operands, len(request.axes)
    *leading, height, width = request.result.shape
    padded = (*leading, ceil_div(height, PAGE) * PAGE, width)
    result = dataclasses.replace(request.result, shape=padded)
    if set(request.axes[-2:]) == {rank - 2, rank - 1}:
        name = "copy" if request.axes[-1] == rank - 1 else "transpose"
        like = dataclasses.replace(source, shape=padded)
        return elementwise_program(
            dataclasses.replace(request, name=name, operands=(like,), result=result)
        )
    pipe, size = ring("pipe", source.dtype, 2), source.page_bytes // _FACE_ROWS
    read = pieces.filled([pipe], 1, [pieces.burst("x", source, 1), ir.Barrier()])
    scatter = pieces.burst("result", request.result, _FACE_ROWS, size, writes=True)
    write = pieces.emptied([pipe], 1, [scatter, ir.Barrier()])
    cohorts = [
        pieces.cohort(
            request,
            cores,
            [pipe],
            pieces.threads(
                repeat("page", n, lambda _: read), [], repeat("page", n, lambda _: write)
            ),
        )
        for n, cores in pieces.by_share(source.pages, range(request.cores)).items()
    ]
    return pieces.program(request, cohorts)


def reduction_programs(request: StockRequest) -> list[ir.Program]:
    """One core makes each page of the result. The last axis is reduced first, on its own."""
    (source,), last = request.operands, len(request.operands[0].shape) - 1
    if (
        last in request.axes
        and math.prod(source.shape[axis] for axis in request.axes) > source.shape[-1]
    ):
        rows = Array((*source.shape[:-1], 1), request.result.dtype)
        first = dataclasses.replace(request, result=rows, axes=(last,))
        second = dataclasses.replace(request, operands=(rows,), axes=request.axes[:-1])
        return [*reduction_programs(first), *reduction_programs(second)]
    kept = tuple(1 if axis in request.axes else size for axis, size in enumerate(source.shape))
    result = dataclasses.replace(request.result, shape=kept)
    terms = ceil_div(source.pages, result.pages)
    operation = "reduce" if {last, last - 1} & set(request.axes) else "add"
    rings = ring("in", source.dtype, 2 * BLOCK), ring("out", result.dtype, 2)

    def read(pages: int) -> Code:
        return pieces.filled(rings[:1], pages, [pieces.burst("x", source, pages), ir.Barrier()])

    def add(pages: int) -> Code:
        operate = ir.Operate(operation, pages, (source.dtype,), None, request.phases)
        return pieces.emptied(rings[:1], pages, [operate])

    page = pieces.threads(
        in_chunks("block", terms, BLOCK, lambda _, n: read(n)),
        pieces.filled(
            rings[1:], 1, [ir.Configure(), *in_chunks("block", terms, BLOCK, lambda _, n: add(n))]
        ),
        pieces.written(rings[1], result, 1),
    )
    cohorts = [
        pieces.cohort(
            request, cores, rings, {name: [ir.Loop("page", n, code)] for name, code in page.items()}
        )
        for n, cores in pieces.by_share(result.pages, range(request.cores)).items()
    ]
    return [pieces.program(request, cohorts)]
