"""ttnn's matmuls.

In the multicast kernel the result is cut over a grid of cores. For each block of K, the first core
of a grid row reads A's pages and multicasts them along it, and the first of a column does so with
B's. A's reads and the result's writes each take the NoC that suits them less, which leaves the
better one to the weights. If A is sharded along K its holders take turns, and one stands for them.

With weights that are sharded in DRAM, the cores beside each bank do all the work.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

from tessella._integers import ceil_div
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code, in_chunks
from tessella.core.programs._products import epilogue, products, reloaded, shared, subblock
from tessella.core.programs._rings import BLOCK, emptied, filled, ring, whole
from tessella.ops.matmul._dataflow import Dataflow
from tessella.ops.matmul._shares import Shares
from tessella.ops.matmul._splits import Split, bank_readers, grid_of, k_block, splits
from tessella.sim import _program as ir
from tessella.sim._index import Index

if TYPE_CHECKING:
    from tessella.ops.matmul._op import Matmul


def _is_where_it_is_used(array: Tensor, bands: int, columns: int | None = None) -> bool:
    """Whether its shards are whole shares of so many pages."""
    shard = array.shard
    return bool(shard and not shard[0] % bands and columns in (None, min(shard[1], array.columns)))


def _holds_its_weights(op: Matmul, split: Split) -> bool:
    """Whether each core's shard of B is the columns that it alone multiplies by."""
    (batch, m, k, _), b, made = op.pages, op.operands[1], op.result.home
    is_beside_result = bool(b.home and made and b.home.cores == made.cores)
    return is_beside_result and batch == 1 and split.m >= m and b.shard == (k, split.n)


def _buffers(op: Matmul, split: Split, m: int, n: int) -> list[ir.Buffer]:
    """They are ttnn's. Of shards by height it makes a copy, unless all of K is one block."""
    (a, b, *bias), depth, (batch, _, k, width) = op.operands, k_block(op), op.pages
    copies = 2 if k > depth or batch > 1 or (m, n) != (split.m, split.n) else 1
    of_a = copies * m * depth
    if split.n >= width and _is_where_it_is_used(a, split.m, k):
        of_a = 0 if k == depth else max(split.m * k, of_a)
    stays = _is_where_it_is_used(op.result, split.m, split.n)
    adds_in_l1 = op.packer_l1_acc and k > depth * (1 if bias or op.adds_two_blocks else 2)
    partial = op.intermediate if adds_in_l1 or op.fp32_accumulate else op.result.dtype
    # The sums share the result's room, if they have its format and its shape.
    are_apart = partial != op.result.dtype or (stays and (m, n) != (split.m, split.n))
    return [
        ring("a", a.dtype, of_a),
        ring("b", b.dtype, 0 if _holds_its_weights(op, split) else copies * n * depth),
        ring("out", op.result.dtype, 0 if stays else m * n),
        ir.Buffer("partial sums", partial, m * n if are_apart else 0),
        *(ir.Buffer("bias", each.dtype, n) for each in bias),
    ]


def out_block(op: Matmul, split: Split) -> tuple[int, int]:
    """A share that is too large is made in blocks, each of which takes all of K.

    A block of a sharded result is as wide as the shard, or one page high. The batched kernel has
    no blocks.
    """
    m, n = split.out_block or (split.m, split.n)
    room, is_fixed = pieces.free_bytes(op), split.out_block or split.kernel == "batched"
    while not is_fixed and m * n > 1 and pieces.bytes_of(_buffers(op, split, m, n)) > room:
        m, n = (_part(m), n) if m >= n or (op.result.shard and m > 1) else (m, _part(n))
    return m, n


def subblock_of(op: Matmul, split: Split, block: tuple[int, int]) -> tuple[int, int]:
    """A subblock of a sharded result is as wide as the shard, or one page high."""
    height, width = split.subblock or subblock(op, *block)
    is_refused = op.result.shard and height > 1 and width != split.n and not split.subblock
    return subblock(op, 1, block[1]) if is_refused else (height, width)


def _part(pages: int) -> int:
    """ttnn's blocks divide a core's share."""
    return next(size for size in range(pages // 2, 0, -1) if not pages % size)


def shares_of(op: Matmul) -> Shares:
    split, (batch, m, _, n) = splits(op)[0], op.pages
    if split.kernel == "banks":
        own = ceil_div(n, cores := bank_readers(op))
        return Shares(batch, (1, 1, cores), (m, own), (1, own), (1, 1), a_is_in_place=False)
    grid = _, rows, columns = grid_of(op, split)
    sharing = (1, 1) if split.kernel == "batched" else (columns, rows)
    in_place = _is_where_it_is_used(op.operands[0], split.m)
    return Shares(batch, grid, (split.m, split.n), out_block(op, split), sharing, in_place)


def multicast_program(op: Matmul, split: Split) -> ir.Program:
    (a, b, *bias), result, k, shares = op.operands, op.result, op.pages[2], shares_of(op)
    (teams, rows, columns), (m, n), depth = shares.grid, shares.block, k_block(op)
    rounds, sharing = math.prod(shares.counts), shares.sharing
    buffers = _buffers(op, split, m, n)
    a_ring, b_ring, out = buffers[:3]  # an array that is used in place has an empty one

    flow = Dataflow(op, shares)

    def feed(name: str, array: Tensor, source: ir.Window, buffer: ir.Buffer, sends: bool) -> Code:
        pages, receivers = source.pages, sharing[name != "a"]
        own = ir.Span(buffer, 0, pages, is_at_back=True)
        code: Code = []
        if sends and name == "a" and shares.a_is_in_place:
            code = [ir.Evaluate(None, (source,), own)]
        elif sends:
            read = pieces.burst(name, array, pages).between(source, own)
            read = dataclasses.replace(read, kind="bank") if array.in_banks else read
            code = [dataclasses.replace(read, crossed=name == "a"), ir.Barrier()]
        if receivers > 1:
            counts = {"senders": teams * rows * columns // receivers, "receivers": receivers}
            ends = own, shares.receivers(name)
            code += shared(name, pages, array.page_bytes, sends=sends, ends=ends, **counts)
        return code

    def used(*rings: ir.Buffer) -> list[ir.Buffer]:
        return [each for each in rings if each.pages]

    def multiply(block: Index, pages: int) -> Code:
        windows = flow.window("a", block * depth, pages), flow.window("b", block * depth, pages)
        left, right = (
            whole(buffer, window.pages) if buffer.pages else window
            for buffer, window in zip((a_ring, b_ring), windows, strict=True)
        )
        work = _multiplied(op, m, pages, n, subblock_of(op, split, (m, n)))
        work.append(flow.multiply(left, right, block))
        return emptied(used(a_ring), m * pages, emptied(used(b_ring), n * pages, work))

    def write(part: Index, pages: int) -> Code:
        burst = pieces.burst("result", result, pages, writes=True)
        burst = burst.between(whole(out, pages), flow.in_result(part * step, pages))
        return emptied([out], pages, [dataclasses.replace(burst, crossed=True), ir.Barrier()])

    def finish(part: Index, pages: int) -> Code:
        target = whole(out, pages) if out.pages else flow.in_result(part * step, pages)
        code = [*epilogue(op, pages, bool(bias)), flow.pack(part * step, target)]
        return filled(used(out), pages, code)

    arrived = ring("bias arrived", "uint8", 1)
    each_block = functools.partial(in_chunks, "block", k, depth)
    step = 2 * BLOCK if out.pages else m * n
    compute = [ir.Configure(), flow.start(), *each_block(multiply)]
    if bias:
        compute += emptied([arrived], 1, [ir.Configure(), flow.finish(whole(buffers[-1], n))])
    else:
        compute.append(flow.finish())
    compute += in_chunks("block", m * n, step, finish)
    writes = in_chunks("block", m * n, step, write) if out.pages else []

    def cohort(sends_a: bool, sends_b: bool, cores: list[int]) -> ir.Cohort:
        def read_a(block: Index, pages: int) -> Code:
            source = flow.window("a", block * depth, pages)
            return filled([a_ring], m * pages, feed("a", a, source, a_ring, sends_a))

        def read_b(block: Index, pages: int) -> Code:
            source = flow.window("b", block * depth, pages)
            return filled([b_ring], n * pages, feed("b", b, source, b_ring, sends_b))

        weights = each_block(read_b) if b_ring.pages else []
        if bias:
            read = feed("bias", bias[0], flow.window("bias"), buffers[-1], sends_b)
            weights += filled([arrived], 1, read)
        code = pieces.threads(each_block(read_a) if a_ring.pages else [], compute, weights + writes)
        held = [*used(*buffers), arrived]
        return pieces.cohort(op, cores, held, pieces.looped(rounds, code))

    roles: dict[tuple[bool, bool], list[int]] = {}
    for core in range(teams * rows * columns):
        roles.setdefault((shares.sends("a", core), shares.sends("b", core)), []).append(core)
    return pieces.program(op, [cohort(*role, cores) for role, cores in roles.items()])


def _multiplied(op: Matmul, m: int, k: int, n: int, sub: tuple[int, int] | None = None) -> Code:
    a, b, *_ = op.operands
    before = reloaded(op, m * n) if k < op.pages[2] else []
    return [*before, products(op, (a.dtype, b.dtype), m, k, n, sub)]


def dram_sharded_program(op: Matmul) -> ir.Program:
    (a, b, *bias), result, k, shares = op.operands, op.result, op.pages[2], shares_of(op)
    cores, own_n, depth = shares.grid[2], shares.block[1], k_block(op)
    rings = [
        ring("a", a.dtype, 2 * depth),
        ring("b", b.dtype, 3 * depth * own_n),
        ring("out", result.dtype, own_n),
    ]

    flow, each_block = Dataflow(op, shares), functools.partial(in_chunks, "block", k, depth)

    def multiply(block: Index, pages: int) -> Code:
        work = _multiplied(op, 1, pages, own_n)
        work.append(flow.multiply(whole(rings[0], pages), whole(rings[1], pages * own_n), block))
        return emptied(rings[:1], pages, emptied(rings[1:2], pages * own_n, work))

    def read_a(block: Index, pages: int) -> Code:
        ends = flow.window("a", block * depth, pages), whole(rings[0], pages)
        return filled(rings[:1], pages, [pieces.burst("a", a, pages).between(*ends), ir.Barrier()])

    def read_weights(block: Index, pages: int) -> Code:
        read = ir.Burst("b", 1, pages * own_n * b.page_bytes, "bank", readers=op.dram_readers)
        read = read.between(flow.window("b", block * depth, pages), whole(rings[1], pages * own_n))
        return filled(rings[1:2], pages * own_n, [read, ir.Barrier()])

    out = whole(rings[2], own_n)
    work = [ir.Configure(), flow.start(), *each_block(multiply), *epilogue(op, own_n, bool(bias))]
    work += [flow.finish(*(flow.window("bias") for _ in bias)), flow.pack(0, out)]
    write = pieces.burst("result", result, own_n, writes=True).between(
        out, flow.in_result(0, own_n)
    )
    band = pieces.threads(
        each_block(read_a),
        filled(rings[2:], own_n, work),
        each_block(read_weights) + emptied(rings[2:], own_n, [write, ir.Barrier()]),
    )
    code = pieces.looped(math.prod(shares.counts), band)
    return pieces.program(op, [pieces.cohort(op, range(cores), rings, code)])
