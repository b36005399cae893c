"""The stock Tensix kernel through which pages stream, for elementwise ops and copies.

Like ttnn's, its reader and writer wait for each page before they start on the next.
"""

import dataclasses

from tessella._integers import ceil_div
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir


def elementwise_program(op: StockOp, block: int = 1, depth: int = 2) -> ir.Program:
    """`block` pages go between two barriers, and a buffer holds `depth` blocks."""
    result = op.result
    scalars = [each for each in op.operands if each.size == 1 < result.size]
    streamed = [each for each in op.operands if each not in scalars]
    spread = [a for a in streamed if a.shape[-1:] == (1,) != result.shape[-1:]]
    rows = [
        a for a in streamed if a.shape[-2:-1] == (1,) != result.shape[-2:-1] and a not in spread
    ]
    paged = [each for each in streamed if each not in spread]
    rings = [ring(f"in {i}", each.dtype, block * depth) for i, each in enumerate(paged)]
    out = ring("out", result.dtype, block * depth)
    # Each operand is unpacked once, and what follows works in the registers.
    dtypes = tuple(each.dtype for each in op.operands)

    def operate(pages: int) -> Code:
        return [
            ir.Operate(name, pages, () if i else dtypes, None if i else result.dtype, op.phases)
            for i, name in enumerate(_operations(op))
        ]

    def write_block(pages: int) -> Code:
        writes = [pieces.burst("result", each, pages, writes=True) for each in op.results]
        return emptied([out], pages, [*writes, ir.Barrier()])

    # A scalar core fills the page of an operand that is broadcast.
    start: Code = [ir.Stores("scalar")] * len(scalars)
    if shards := _even_shards(op, streamed):
        code = pieces.threads(
            start, [ir.Configure(), *operate(ceil_div(result.pages, len(shards)))], []
        )
        return pieces.program(op, [pieces.cohort(op, shards, [], code)])

    def read_block(pages: int) -> Code:
        reads = [pieces.burst(f"operand {i}", each, pages) for i, each in enumerate(paged)]
        return filled(rings, pages, [*reads, ir.Barrier(), *[ir.Stores("row", pages)] * len(rows)])

    def read_band(pages: int) -> Code:
        fills = [
            step
            for a in spread
            for step in (pieces.burst("column", a, 1), ir.Barrier(), ir.Stores("column"))
        ]
        return fills + pieces.blocks(pages, block, read_block)

    def compute_block(pages: int) -> Code:
        return emptied(rings, pages, filled([out], pages, operate(pages)))

    def cohort(pages: int, cores: list[int]) -> ir.Cohort:
        band = result.columns if spread else pages
        code = pieces.threads(
            start + pieces.blocks(pages, band, read_band),
            [ir.Configure(), *pieces.blocks(pages, block, compute_block)],
            pieces.blocks(pages, block, write_block),
        )
        return pieces.cohort(op, cores, [*rings, out], code)

    if not rings:  # only the reader's fills hold the others up
        return elementwise_program(
            dataclasses.replace(op, operands=(*op.operands, dataclasses.replace(result, home=None)))
        )
    shares = pieces.by_share(result.pages, range(op.cores))
    program = pieces.program(op, [cohort(*each) for each in shares.items()])
    return dataclasses.replace(program, launched=op.cores)


def _operations(op: StockOp) -> list[str]:
    if op.name == "cast":  # the packer converts between floats
        return ["copy" if "float" in op.result.dtype else "to_integer"]
    if op.name == "div" and op.operands[1].size == 1:  # by its reciprocal
        return ["mul"]
    return op.operations


def _even_shards(op: StockOp, streamed: list[Tensor]) -> list[int]:
    """The cores, if they can work in place. ttnn's binary kernel needs equal shards for that."""
    result, home = op.result, op.result.home
    if not home or any((each.home, each.pages) != (home, result.pages) for each in streamed):
        return []
    shards = home.shards(result.bands, result.columns)
    sizes = {len(bands) * len(columns) for bands, columns in shards.values()}
    return list(shards) if len(sizes) == 1 or len(streamed) == 1 else []
