"""ttnn's convolution: a matmul whose rows the reader gathers from the halo, a kernel row at a time.

The first core of each column reads its weights and multicasts them. If the channels are cut over
cores, those of a grid row take turns to multicast the pages that they have made, and one stands for
them. Groups are priced as one dense convolution, to which ttnn expands their weights; only a
depthwise one of a single row has a kernel of its own.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._products import epilogue, products, reloaded, shared
from tessella.core.programs._rings import emptied, filled, ring
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.conv._op import Conv


def _depth(op: Conv) -> int:
    """The pages of K in one kernel row of one core's channels."""
    return ceil_div(op.kernel[1] * op.channels, PAGE)


def _buffers(op: Conv, m: int, keeps_weights: bool) -> list[ir.Buffer]:
    depth, n, dtype = _depth(op), op.share[1], op.result.dtype
    rows = "float32" if op.operands[0].dtype == "float32" else "bfloat16"
    blocks = op.kernel[0] if keeps_weights else 1 + op.weights_double_buffer
    return [
        ring("rows", rows, (1 + op.act_double_buffer * (op.home.across == 1)) * m * depth),
        ring("weights", op.operands[1].dtype, blocks * depth * (1 if op.is_elementwise else n)),
        ring("pages", dtype, (1 + op.act_double_buffer * (op.home.across > 1)) * m * depth),
        ir.Buffer("made", dtype, m * depth * (op.home.across > 1)),
        ir.Buffer("partial sums", op.intermediate, m * n * (op.intermediate != dtype)),
        op.halo,
    ]


def blocking(op: Conv) -> tuple[int, bool]:
    """The tallest block of results that fits, and whether the weights are kept for the next."""
    bands, room = op.share[0], pieces.free_bytes(op)
    heights = [m for m in range(bands, 0, -1) if not bands % m]
    if op.act_block_h:
        heights = [next(m for m in heights if m <= op.act_block_h)]
    ways = [
        (m, keeps)
        for m in heights
        for keeps in ((True, False) if m < bands and op.home.across == 1 else (False,))
    ]
    # Reading the weights again costs more than a short block.
    ways.sort(key=lambda way: way[0] < bands and not way[1])
    return next((way for way in ways if pieces.bytes_of(_buffers(op, *way)) <= room), ways[-1])


def program(op: Conv) -> ir.Program:
    (_, weights, *bias), (bands, n), across = op.operands, op.share, op.home.across
    (m, keeps), depth, down = blocking(op), _depth(op), len(op.home.cores) // across
    rows, weight_ring, pages, *_ = buffers = _buffers(op, m, keeps)
    size, turns = m * depth, 1 if op.is_elementwise else across
    weight_pages = depth * (1 if op.is_elementwise else n)
    # Two threads share the reads. A kernel row's pixels lie together, unless it is dilated.
    taps = op.kernel[1] if op.dilation[1] > 1 else 1
    gather = ir.Burst(
        "windows", m * PAGE * taps // 2, op.kernel[1] * op.pixel_bytes // taps, "local"
    )
    turn: Code = [ir.Configure(), ir.Operate("tilize", size, (), None)]
    work: Code = [ir.Configure(), products(op, (pages.dtype, weights.dtype), m, depth, n)]
    work += reloaded(op, m * n) if op.kernel[0] * turns > 1 else []
    if op.is_elementwise:
        work = pieces.passes(op, [("mul", 2), ("add", 2)], size)
    made, arrived = ring("pages made", "uint8", 1), ring("bias arrived", "uint8", 1)

    def each_block(code: Code, count: int = bands // m) -> Code:
        return repeat("block", count, lambda _: code)

    def each_row(code: Code) -> Code:
        return repeat("kernel row", op.kernel[0], lambda _: code)

    def each_turn(code: Code) -> Code:
        return repeat("turn", turns, lambda _: code)

    def block(is_first: bool) -> Code:
        multiply = emptied([weight_ring] * (is_first or not keeps), weight_pages, work)
        if turns == 1:
            row = emptied([rows], size, turn) + multiply
        else:
            row = emptied([rows], size, filled([made], 1, turn)) + each_turn(
                emptied([pages], size, multiply)
            )
        awaited = emptied([arrived], 1, []) if bias and is_first else []
        return [*each_row(row), *awaited, ir.Configure(), *epilogue(op, m * n, bool(bias))]

    def fetch(name: str, count: int, sends: bool) -> Code:
        array = bias[0] if name == "bias" else weights
        code: Code = [pieces.burst(name, array, count), ir.Barrier()] if sends else []
        return code + (
            shared(name, count, array.page_bytes, sends=sends, senders=across, receivers=down)
            if down > 1
            else []
        )

    def cohort(sends_pages: bool, sends_weights: bool, cores: list[int]) -> ir.Cohort:
        reader = filled([rows], size, [gather, ir.Barrier()])
        if turns > 1:
            passed = shared(
                "pages",
                size,
                op.result.page_bytes,
                sends=sends_pages,
                senders=down,
                receivers=across,
            )
            reader += emptied([made], 1, []) + each_turn(filled([pages], size, passed))
        fetched = each_row(
            each_turn(
                filled([weight_ring], weight_pages, fetch("weights", weight_pages, sends_weights))
            )
        )
        writer = fetched + (filled([arrived], 1, fetch("bias", n, sends_weights)) if bias else [])
        writer += each_block(fetched, 0 if keeps else bands // m - 1)
        compute = block(True) + each_block(block(False), bands // m - 1)
        code = pieces.threads(each_block(each_row(reader)), compute, writer)
        return pieces.cohort(op, cores, [*buffers, made, arrived], code)

    roles: dict[tuple[bool, bool], list[int]] = {}
    for core, (row, column) in zip(
        op.home.cores, itertools.product(range(down), range(across)), strict=True
    ):
        roles.setdefault((column == 0, row == 0), []).append(core)
    return pieces.program(op, [cohort(*role, cores) for role, cores in roles.items()])
