"""Pieces that the stock Tensix kernels are built from."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs._building import Code, in_chunks
from tessella.core.programs._layout import deal
from tessella.core.programs._rings import emptied, filled
from tessella.sim import _program as ir


def burst(
    name: str, array: Tensor, count: int, size: int = 0, *, writes: bool = False, awaited: int = 0
) -> ir.Burst:
    """`count` of the array's pages, or as many pieces of `size` bytes."""
    holders = array.home.holders(array.bands, array.columns) if array.home else 0
    kind: Literal["read", "write"] = "write" if writes else "read"
    return ir.Burst(name, count, size or array.page_bytes, kind, holders, awaited=awaited)


def read(ring: ir.Buffer, array: Tensor, pages: int, name: str = "x", awaited: int = 0) -> Code:
    return filled([ring], pages, [burst(name, array, pages, awaited=awaited), ir.Barrier()])


def row_bytes(array: Tensor) -> int:
    """In row-major layout, which has no block floats."""
    return math.prod(array.shape[-1:]) * element_bytes(array)


def element_bytes(array: Tensor) -> int:
    return max(size_in_bytes(1, array.dtype), 2)


def written(ring: ir.Buffer, array: Tensor, pages: int) -> Code:
    return emptied([ring], pages, [burst("result", array, pages, writes=True), ir.Barrier()])


def threads(reader: Code, compute: Code, writer: Code) -> dict[str, Code]:
    return {"reader": reader, "compute thread": compute, "writer": writer}


def by_share(pieces: int, cores: Sequence[int]) -> dict[int, list[int]]:
    """The cores that get each number of pieces."""
    groups = collections.defaultdict(list)
    for core, share in deal(pieces, cores).items():
        groups[len(share)].append(core)
    return groups


def cohort(
    op: StockOp, cores: Sequence[int], buffers: Sequence[ir.Buffer], code: Mapping[str, Code]
) -> ir.Cohort:
    """With room for the op's arrays in L1."""
    held = [
        ir.Buffer(f"room for array {i}", a.dtype, a.home.pages_on_a_core(a.bands, a.columns))
        for i, a in enumerate((*op.operands, *op.results))
        if a.home
    ]
    return ir.Cohort({core: {} for core in cores}, [*held, *buffers], code)


def program(
    op: StockOp, cohorts: Sequence[ir.Cohort], teams: Sequence[tuple[int, ...]] = ()
) -> ir.Program:
    arrays = (*op.operands, *op.results)
    dram_bytes = sum(each.pages * each.page_bytes for each in arrays if not each.home)
    return ir.Program((PAGE, PAGE), cohorts, True, dram_bytes, teams)


def dealt(
    op: StockOp, count: int, buffers: Sequence[ir.Buffer], each: Mapping[str, Code]
) -> ir.Program:
    """The cores share `count` pieces of work, with the same threads for `each`."""
    shares = by_share(count, range(op.cores)).items()
    return program(op, [cohort(op, cores, buffers, looped(n, each)) for n, cores in shares])


def looped(count: int, each: Mapping[str, Code]) -> dict[str, Code]:
    return {name: [ir.Repeat("piece", count, code)] for name, code in each.items()}


def blocks(pages: int, size: int, body: Callable[[int], Code]) -> Code:
    """Calls `body` with each block's pages. The last may be short."""
    return in_chunks("block", pages, size, lambda _, count: body(count))


def passes(op: StockOp, listed: Iterable[tuple[str, int]], pages: int) -> Code:
    """Each is an operation, and how many pages it unpacks for one. Each is set up on its own."""
    return [s for each in listed for s in (ir.Configure(), operation(op, *each, pages))]


def operation(op: StockOp, name: str, operands: int, pages: int) -> ir.Operate:
    dtype, name = op.intermediate, "mul" if name == "square" else name
    return ir.Operate(
        name, pages, (dtype,) * operands, None if name == "reduce" else dtype, op.phases
    )


def bytes_of(buffers: Iterable[ir.Buffer]) -> int:
    return sum(size_in_bytes(each.pages * PAGE * PAGE, each.dtype) for each in buffers)


def free_bytes(op: StockOp) -> int:
    empty = program(op, [])
    return op.device._usable_memory - empty.tile_bytes(cohort(op, [], [], {}))
