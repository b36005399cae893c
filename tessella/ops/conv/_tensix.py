"""ttnn's convolution: a matmul whose rows the reader gathers from the halo, a kernel row at a time.

The first core of each column reads its weights and multicasts them. If the channels are cut over
cores, those of a grid row take turns to multicast the pages that they have made, and one stands for
them. Groups are priced as one dense convolution, to which ttnn expands their weights.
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
from tessella.ops.conv._shards import BLOCK, HEIGHT, WIDTH
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.conv._op import Conv


_INDEX_BYTES, _SLACK = 2, 512
"""The reader has an index for each result, and a few words that are padded apart."""
_INDICES_OF_A_ROW = 2


def rows_in_a_block(op: Conv) -> int:
    """Returns how many of the kernel's rows one block of K has."""
    return op.kernel[0] if op.own_cut.layout == WIDTH else 1


def depth_of(op: Conv) -> int:
    """Returns the pages of K in a block, which has one core's channels."""
    return ceil_div(rows_in_a_block(op) * op.kernel[1] * op.channels, PAGE)


def turns_of(op: Conv) -> int:
    """Returns over how many cores the input's channels are cut."""
    return ceil_div(op.operands[0].shape[-1], op.channels)


def adds_in_l1(op: Conv) -> bool:
    """Returns whether the packer adds up the blocks, which ttnn turns off if they are few.

    Without a bias, ttnn's kernel tilizes the last block while the packer still has the format of
    the sums. That ruins a result of another format, so it is turned off for that too. Only
    Blackhole's bfloat16 of float32 sums comes out right.
    """
    blocks, has_bias = op.kernel[0] // rows_in_a_block(op) * turns_of(op), len(op.operands) > 2
    tilizes_last = not has_bias and turns_of(op) == 1 and op.intermediate != op.result.dtype
    is_spared = op.device.architecture == "Blackhole" and op.result.dtype == "bfloat16"
    is_faulty = tilizes_last and not is_spared
    return op.packer_l1_acc and blocks > (1 if has_bias else 2) and not is_faulty


def block_heights(op: Conv) -> list[int]:
    """Returns the pages of results that a block may have, from the most down.

    They divide a core's share. With width shards ttnn counts that without its last, partial page,
    so those are taken whole or page by page.
    """
    bands = op.share[0]
    if op.own_cut.layout == WIDTH:
        return list(dict.fromkeys((bands, 1)))
    return [m for m in range(bands, 0, -1) if not bands % m]


def block_height(op: Conv) -> int:
    return next(m for m in block_heights(op) if m <= (op.act_block_h or m))


def _keeps_weights(op: Conv) -> bool:
    return op.own_cut.layout == HEIGHT and block_height(op) < op.share[0]


def _buffers(op: Conv) -> list[ir.Buffer]:
    """They are those of tt-metal's conv2d_op_program_factory_common.cpp."""
    (x, weights, *bias), layout, dtype = op.operands, op.own_cut.layout, op.result.dtype
    depth, (bands, n), copies = depth_of(op), op.share, 1 + op.act_double_buffer
    size, by_rows = block_height(op) * depth, "float32" if x.dtype == "float32" else "bfloat16"
    blocks = op.kernel[0] if _keeps_weights(op) else 1 + op.weights_double_buffer
    sums = op.intermediate if adds_in_l1(op) else dtype
    rows = {
        HEIGHT: copies * size,
        BLOCK: 0 if by_rows == dtype else copies * size,
        WIDTH: 2 * depth,
    }
    return [
        ring("weights", weights.dtype, blocks * depth * n),
        ring("pages", dtype, size if layout == HEIGHT else copies * size),
        ir.Buffer("rows", by_rows, rows[layout]),  # block shards can gather them among the pages
        ir.Buffer("made", dtype, 0 if layout == HEIGHT else size),
        ir.Buffer("partial sums", sums, 0 if sums == dtype else bands * n),
        ir.Buffer("bias", weights.dtype, n if bias else 0),
    ]


def buffer_bytes(op: Conv) -> int:
    return pieces.bytes_of(_buffers(op)) + op.share[0] * PAGE * _INDEX_BYTES + _SLACK


def overflows_indices(op: Conv) -> bool:
    """Returns whether the reader's indices may not fit the buffer that takes them from DRAM.

    ttnn 0.66.0 gives that one index for each result. But each row of an image takes two, and each
    block two more, which is too many for a page of rows that have one pixel or two.
    """
    batch, height, width, _ = op.result.shape
    return width <= _INDICES_OF_A_ROW and (batch * height + 1) * _INDICES_OF_A_ROW > PAGE


def most_index_bytes(op: Conv) -> int:
    """Returns the size of the reader's indices if each result is a row of its own."""
    return op.share[0] * (PAGE + 1) * _INDICES_OF_A_ROW * _INDEX_BYTES + _SLACK


def program(op: Conv) -> ir.Program:
    (_, weights, *bias), (bands, n), across = op.operands, op.share, op.home.across
    m, keeps, depth, turns = block_height(op), _keeps_weights(op), depth_of(op), turns_of(op)
    down, together = len(op.cores_at_work) // across, rows_in_a_block(op)
    size, weight_pages = m * depth, depth * n
    weight_ring, pages, *_ = buffers = _buffers(op)
    rows = ring(
        "rows gathered", "uint8", 1 + (op.act_double_buffer and op.own_cut.layout == HEIGHT)
    )
    # Two threads share the reads. A kernel row's pixels lie together, unless it is dilated.
    taps = op.kernel[1] if op.dilation[1] > 1 else 1
    reads = m * PAGE * together * taps // 2
    gather = ir.Burst("windows", reads, op.kernel[1] * op.pixel_bytes // taps, "local")
    turn: Code = [ir.Configure(), ir.Operate("tilize", size, (), None)]
    work: Code = [ir.Configure(), products(op, (pages.dtype, weights.dtype), m, depth, n)]
    work += reloaded(op, m * n) if op.kernel[0] // together * turns > 1 else []
    is_shared = max(turns, across) > 1
    made, arrived = ring("pages made", "uint8", 1), ring("bias arrived", "uint8", 1)

    def each_block(code: Code, count: int = bands // m) -> Code:
        return repeat("block", count, lambda _: code)

    def each_row(code: Code) -> Code:
        return repeat("kernel row", op.kernel[0] // together, lambda _: code)

    def each_turn(code: Code) -> Code:
        return repeat("turn", turns, lambda _: code)

    def block(is_first: bool) -> Code:
        multiply = emptied([weight_ring] * (is_first or not keeps), weight_pages, work)
        if not is_shared:
            row = emptied([rows], 1, turn) + multiply
        else:
            row = emptied([rows], 1, filled([made], 1, turn)) + each_turn(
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
        reader = filled([rows], 1, [gather, ir.Barrier()])
        if is_shared:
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
        return pieces.cohort(op, cores, [*buffers, op.halo, rows, made, arrived], code)

    roles: dict[tuple[bool, bool], list[int]] = {}
    for core, (row, column) in zip(
        op.cores_at_work, itertools.product(range(down), range(across)), strict=True
    ):
        roles.setdefault((column == 0, row == 0), []).append(core)
    return pieces.program(op, [cohort(*role, cores) for role, cores in roles.items()])
