"""Pieces that the stock Tensix kernels are built from."""

import collections
from collections.abc import Mapping, Sequence

from tessella.chips._description import PAGE
from tessella.kernels._building import Code
from tessella.kernels._layout import deal
from tessella.kernels.stock._request import Array, StockRequest
from tessella.sim import _program as ir


def burst(name: str, array: Array, count: int, size: int = 0, *, writes: bool = False) -> ir.Burst:
    """`count` of the array's pages, or as many pieces of `size` bytes."""
    holders = array.home.holders(array.bands, array.columns) if array.home else 0
    return ir.Burst(name, count, size or array.page_bytes, "write" if writes else "read", holders)


def filled(rings: Sequence[ir.Buffer], pages: int, code: Code) -> Code:
    return [*(ir.Reserve(r, pages) for r in rings), *code, *(ir.Push(r, pages) for r in rings)]


def emptied(rings: Sequence[ir.Buffer], pages: int, code: Code) -> Code:
    return [*(ir.Wait(r, pages) for r in rings), *code, *(ir.Pop(r, pages) for r in rings)]


def written(ring: ir.Buffer, array: Array, pages: int) -> Code:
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
    request: StockRequest,
    cores: Sequence[int],
    buffers: Sequence[ir.Buffer],
    code: Mapping[str, Code],
) -> ir.Cohort:
    """With room for the request's arrays in L1."""
    held = [
        ir.Buffer(f"room for array {i}", a.dtype, a.home.pages_on_a_core(a.bands, a.columns))
        for i, a in enumerate((*request.operands, request.result))
        if a.home
    ]
    return ir.Cohort({core: {} for core in cores}, [*held, *buffers], code)


def program(
    request: StockRequest, cohorts: Sequence[ir.Cohort], teams: Sequence[tuple[int, ...]] = ()
) -> ir.Program:
    arrays = (*request.operands, request.result)
    dram_bytes = sum(each.pages * each.page_bytes for each in arrays if not each.home)
    return ir.Program((PAGE, PAGE), cohorts, True, dram_bytes, teams)


def free_bytes(request: StockRequest) -> int:
    empty = program(request, [])
    return request.device._usable_memory - empty.tile_bytes(cohort(request, [], [], {}))
