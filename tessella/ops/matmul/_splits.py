"""How a matmul's result is cut over the cores of a Tensix chip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._tensor import even_share
from tessella.core.programs import _pieces as pieces

if TYPE_CHECKING:
    from tessella.ops.matmul._op import Matmul

# What ttnn chooses when it is given no program config (tt-metal's matmul_program_config.cpp).
_LINE_K_BLOCK, _GRID_K_BLOCK, _SHARDED_K_BLOCK = 2, 4, 8
_NARROW, _LARGEST_BLOCK = 8, 16
_SMALL_K, _SMALL_N = 8, 4
"""In pages. Beyond both, ttnn's block depends on M and on the chip."""
_USUAL_K_BLOCKS = (4, 5, 6, 7, 3, 2, 11, 13, 17, 19, 23, 29, 31, 1)
"""Assumed: a port takes ttnn's block for a grid, or else the first of these that divides K."""

Kernel = Literal["multicast", "batched", "banks"]


class Split(Frozen):
    """Each core makes so many pages of the result."""

    m: Annotated[int, "m"]
    n: Annotated[int, "n"]
    kernel: Annotated[Kernel, "kernel"] = "multicast"
    """In `batched` each core reads its own operands. In `banks`, those beside DRAM do the work."""
    subblock: Annotated[tuple[int, int] | None, "subblock"] = None
    out_block: Annotated[tuple[int, int] | None, "out_block"] = None


def splits(op: Matmul) -> list[Split]:
    """The one that its config or its sharded arrays say, or else those that are worth timing."""
    (batch, m, _, n), (a, b, *_), (width, height) = op.pages, op.operands, op.device.grid or (1, 1)
    if op.split:
        return [op.split]
    if b.in_banks and m == 1:
        return [Split(1, n, "banks")]
    if b.in_banks:  # each column of cores reads banks of its own
        return [Split(ceil_div(m, height), ceil_div(n, min(width, op.device._dram_banks)))]
    if a.shard and a.shard[1] >= a.columns > 0 and len(a.shards) > 1:
        return [Split(min(a.shard[0], m), n, "batched" if batch > 1 else "multicast")]
    if (shard := op.result.shard) and batch == 1:
        return [Split(min(shard[0], m), min(shard[1], n))]
    if op.splits_as_ttnn:
        return [_ttnns(op)]
    lines = [_line(op, "tall"), _line(op, "wide")]
    whole = [Split(_rows_of_a_batch(op), n, "batched")] * (batch > 1)
    if whole and op.fp32_accumulate and op.pages[2] > k_block(op):  # the kernels' bits differ
        return whole
    return list(dict.fromkeys([min(_grids(op), key=lambda s: _load(op, s)), *lines, *whole]))


def k_block(op: Matmul) -> int:
    """It changes bits, so it depends on no layout, unless that is asked for or nothing else fits.

    Nor does it depend on M, so that a batch has the bits of its members.
    """
    (_, m, k, n), b = op.pages, op.operands[1]
    if op.in0_block_w:
        return min(op.in0_block_w, k)
    if op.splits_as_ttnn:
        depth = _SHARDED_K_BLOCK if b.in_banks and m == 1 else _ttnns_k_block(op)
    else:
        is_small = k <= _SMALL_K or n <= _SMALL_N
        depth = _dividing(k, _LINE_K_BLOCK) if is_small else _usual_k_block(k)
    depth = min(depth, k)
    if b.in_banks and splits(op)[0].kernel == "banks":
        row = 3 * ceil_div(n, bank_readers(op)) * b.page_bytes
        while depth > 1 and depth * row > pieces.free_bytes(op) // 2:
            depth //= 2
    return _dividing(k, depth)


def planned_k_blocks(op: Matmul) -> list[int]:
    """Returns the blocks that divide A's shards if K is cut over the grid's columns, best first."""
    k, (width, _) = op.pages[2], op.device.grid or (1, 1)
    shard = even_share(k, width)
    if shard > 1 and not k % shard:
        return [size for size in range(_SHARDED_K_BLOCK, 0, -1) if not shard % size]
    return [_usual_k_block(k)]


def _usual_k_block(k: int) -> int:
    """ttnn's blocks must divide K."""
    return next(size for size in _USUAL_K_BLOCKS if not k % size)


def bank_readers(op: Matmul) -> int:
    return min(op.device._dram_banks * op.dram_readers, op.device.num_tiles, op.pages[3])


def _dividing(pages: int, most: int) -> int:
    return next(size for size in range(most, 0, -1) if not pages % size)


def grid_of(op: Matmul, split: Split) -> tuple[int, int, int]:
    """Teams, of which each takes some of the batch, and the rows and columns of cores in each."""
    batch, m, _, n = op.pages
    rows, columns = ceil_div(m, split.m), ceil_div(n, split.n)
    cores = (len(op.operands[0].shards) or op.cores) if split.kernel == "batched" else 0
    return max(min(batch, cores // (rows * columns)), 1), rows, columns


def _line(op: Matmul, side: str) -> Split:
    _, m, _, n = op.pages
    return Split(ceil_div(m, op.cores), n) if side == "tall" else Split(m, ceil_div(n, op.cores))


def _rows_of_a_batch(op: Matmul) -> int:
    """A core's rows must divide those of a matrix."""
    batch, m, _, _ = op.pages
    least = ceil_div(m, max(op.cores // batch, 1))
    return next(rows for rows in range(least, m + 1) if not m % rows)


def _ttnns(op: Matmul) -> Split:
    if side := _ttnns_line(op):
        return _line(op, side)
    (_, m, _, n), (width, height) = op.pages, op.device.grid or (1, 1)
    whole = Split(ceil_div(m, height), ceil_div(n, width))
    if math.prod(grid_of(op, whole)[1:]) <= op.cores:
        return whole
    return min(_grids(op), key=lambda each: _load(op, each))


def _ttnns_k_block(op: Matmul) -> int:
    (a, b, *_), k, (width, _) = op.operands, op.pages[2], op.device.grid or (1, 1)
    if a.shard and a.shard[1] < a.columns:
        return min(a.shard[1], _SHARDED_K_BLOCK)
    if a.home or b.home or op.result.home or _ttnns_line(op) or op.pages[:2] == (1, 1):
        return 1 if k % _LINE_K_BLOCK else _LINE_K_BLOCK
    return 1 if k % width else k // width


def _ttnns_line(op: Matmul) -> str | None:
    """`tall` or `wide`, if ttnn cuts only that side of the result: it is narrow, or one block."""
    (_, m, _, n), (width, height) = op.pages, op.device.grid or (1, 1)
    page_bytes = op.result.page_bytes + size_in_bytes(PAGE * PAGE, op.intermediate)
    side = _LARGEST_BLOCK
    while side > 1 and side * side * page_bytes > pieces.free_bytes(op):
        side //= 2
    if n // m > _NARROW or m == 1 < n or m <= side < n <= side * width:
        return "wide"
    return "tall" if m // n > _NARROW or n == 1 < m or n <= side < m <= side * height else None


def _grids(op: Matmul) -> Iterator[Split]:
    (_, m, _, n), (width, height) = op.pages, op.device.grid or (1, 1)
    for down, across in ((height, width), (width, height)):
        for y, x in itertools.product(range(1, down + 1), range(1, across + 1)):
            if y * x <= op.cores:
                yield Split(ceil_div(m, y), ceil_div(n, x))


def _load(op: Matmul, split: Split) -> tuple[int, int, int]:
    """What each core makes of the result, and then what it must be sent."""
    return split.m * split.n, split.m + split.n, math.prod(grid_of(op, split))
