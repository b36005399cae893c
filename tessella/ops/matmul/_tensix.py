"""ttnn's matmuls.

In the multicast kernel the result is cut over a grid of cores. For each block of K, the first core
of a grid row reads A's pages and multicasts them along it, and the first of a column does so with
B's. A's reads and the result's writes each take the NoC that suits them less, which leaves the
better one to the weights.

With weights that are sharded in DRAM, the cores beside each bank do all the work, unless there
are many rows.
"""

import dataclasses
import functools
import itertools

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import BLOCK, emptied, filled, ring
from tessella.sim import _program as ir

# What ttnn chooses when it is given no program config (tt-metal's matmul_program_config.cpp).
_LINE_K_BLOCK, _GRID_K_BLOCK, _SHARDED_K_BLOCK = 2, 4, 8
_NARROW, _LARGEST_BLOCK = 8, 16


class _Split(Frozen):
    """`teams` grids of `rows` by `columns` cores, each of which takes some of the batch."""

    teams: int
    rows: int
    columns: int


def _sizes(op: StockOp) -> tuple[int, int, int, int]:
    """The batch, and M, K and N in pages. A batch that shares B is more rows."""
    (batch, m, k), (own_weights, _, n) = (each.shape for each in op.operands)
    batch, m = (batch, m) if own_weights > 1 else (1, batch * m)
    return batch, ceil_div(m, PAGE), ceil_div(k, PAGE), ceil_div(n, PAGE)


def _split(op: StockOp) -> _Split:
    batch, m, _, n = _sizes(op)
    a, cores = op.operands[0], op.cores
    if _is_local(a):
        return _Split(1, len(a.home.shards(a.bands, a.columns)) if a.home else 1, 1)
    if op.operands[1].in_banks:  # each column of cores reads banks of its own
        width, height = op.device.grid or (1, 1)
        return _Split(1, min(m, height), min(n, width, op.device._dram_banks))
    if not (line := _line(op)):
        return _least_loaded(op)
    length = m if line == "tall" else n
    used = ceil_div(length, ceil_div(length, cores))
    return _Split(min(batch, cores // used), *((used, 1) if line == "tall" else (1, used)))


def _line(op: StockOp) -> str | None:
    """`tall` or `wide`, if ttnn cuts only that side of the result: it is narrow, or one block."""
    (_, m, _, n), (width, height) = _sizes(op), op.device.grid or (1, 1)
    if op.operands[1].in_banks:
        return None
    page_bytes = op.result.page_bytes + size_in_bytes(PAGE * PAGE, op.intermediate)
    side = _LARGEST_BLOCK
    while side > 1 and side * side * page_bytes > pieces.free_bytes(op):
        side //= 2
    if n // m > _NARROW or m <= side < n <= side * width:
        return "wide"
    return "tall" if m // n > _NARROW or n <= side < m <= side * height else None


def _least_loaded(op: StockOp) -> _Split:
    """The one that leaves each core the least of the result, and then the least to be sent."""
    batch, m, _, n = _sizes(op)
    cores, (width, height) = op.cores, op.device.grid or (1, 1)
    grids = [
        *itertools.product(range(1, height + 1), range(1, width + 1)),
        *itertools.product(range(1, width + 1), range(1, height + 1)),
        *(line for size in range(1, cores + 1) for line in ((1, size), (size, 1))),
    ]

    def load(split: _Split) -> tuple[int, int, int]:
        own_m, own_n = ceil_div(m, split.rows), ceil_div(n, split.columns)
        rounds = ceil_div(batch, split.teams)
        return (
            rounds * own_m * own_n,
            rounds * (own_m + own_n),
            split.teams * split.rows * split.columns,
        )

    fitting = ((y, x) for y, x in grids if y * x <= cores and y <= m and x <= n)
    return min((_Split(min(batch, cores // (y * x)), y, x) for y, x in fitting), key=load)


def _is_local(a: Tensor) -> bool:
    """Height-sharded, so that each core has its own rows."""
    return bool(a.home and a.home.shard and a.home.shard[1] >= a.columns)


def _products(op: StockOp, m: int, k: int, n: int) -> Code:
    """One operand's page is kept while the other's pass. Packing partial sums overlaps that."""
    passing = min(op.operands, key=lambda each: each.page_bytes).dtype
    return [ir.Operate("matmul", m * k * n, (passing,), op.intermediate, op.phases, k)]


def multicast_program(op: StockOp) -> ir.Program:
    (a, b), result, split = op.operands, op.result, _split(op)
    batch, m, k, n = _sizes(op)
    own_m, own_n = ceil_div(m, split.rows), ceil_div(n, split.columns)
    depth = _SHARDED_K_BLOCK if _is_local(a) else _LINE_K_BLOCK if _line(op) else _GRID_K_BLOCK
    depth = min(k, depth)

    def buffers(m: int, n: int) -> list[ir.Buffer]:
        return [
            ring("a", a.dtype, 2 * m * depth),
            ring("b", b.dtype, 2 * n * depth),
            ring("out", result.dtype, m * n),
            ir.Buffer("partial sums", op.intermediate, m * n),
        ]

    # A share that is too large is made in blocks, each of which takes all of K.
    block_m, block_n = own_m, own_n
    while max(block_m, block_n) > 1 and pieces.free_bytes(op) < sum(
        size_in_bytes(each.pages * PAGE * PAGE, each.dtype) for each in buffers(block_m, block_n)
    ):
        block_m, block_n = (
            (ceil_div(block_m, 2), block_n)
            if block_m >= block_n
            else (block_m, ceil_div(block_n, 2))
        )
    rounds = ceil_div(batch, split.teams) * ceil_div(own_m, block_m) * ceil_div(own_n, block_n)
    rings = buffers(block_m, block_n)
    a_ring, b_ring, out = rings[:3]

    def feed(
        name: str, array: Tensor, target: ir.Buffer, pages: int, sends: bool, receivers: int
    ) -> Code:
        senders = split.teams * split.rows * split.columns // receivers

        def block(k_pages: int) -> Code:
            code: Code = [ir.Await(name, senders, "team")] if receivers > 1 else []
            if sends and receivers > 1:
                multicast = ir.Burst(name, pages * k_pages, array.page_bytes, "multicast")
                code = [multicast, ir.Barrier(), ir.Signal(name), *code]
            if sends and not (name == "a" and _is_local(a)):
                read = pieces.burst(name, array, pages * k_pages)
                read = dataclasses.replace(read, kind="bank") if array.in_banks else read
                code = [dataclasses.replace(read, crossed=name == "a"), ir.Barrier(), *code]
            return filled([target], pages * k_pages, code)

        return pieces.blocks(k, depth, block)

    def multiply(k_pages: int) -> Code:
        code = emptied([b_ring], block_n * k_pages, _products(op, block_m, k_pages, block_n))
        return emptied([a_ring], block_m * k_pages, code)

    def packed(pages: int) -> Code:
        return filled([out], pages, [ir.Operate("copy", pages, (op.intermediate,), result.dtype)])

    def write(pages: int) -> Code:
        stays = _is_local(a) and _is_local(result)
        burst = dataclasses.replace(
            pieces.burst("result", result, pages, writes=True), crossed=True
        )
        return emptied([out], pages, [] if stays else [burst, ir.Barrier()])

    pages = block_m * block_n
    compute = [
        ir.Configure(),
        *pieces.blocks(k, depth, multiply),
        *pieces.blocks(pages, BLOCK, packed),
    ]
    writes = pieces.blocks(pages, BLOCK, write)
    roles: dict[tuple[bool, bool], list[int]] = {}
    places = itertools.product(range(split.teams), range(split.rows), range(split.columns))
    for core, (_, row, column) in enumerate(places):
        roles.setdefault((column == 0, row == 0), []).append(core)
    cohorts = []
    for (sends_a, sends_b), cores in roles.items():
        reader = feed("a", a, a_ring, block_m, sends_a, split.columns)
        writer = feed("b", b, b_ring, block_n, sends_b, split.rows) + writes
        code = pieces.looped(rounds, pieces.threads(reader, compute, writer))
        cohorts.append(pieces.cohort(op, cores, rings, code))
    return pieces.program(op, cohorts)


def dram_sharded_program(op: StockOp, readers: int) -> ir.Program:
    (a, b), result = op.operands, op.result
    batch, m, k, n = _sizes(op)
    cores = min(op.device._dram_banks * readers, op.device.num_tiles, n)
    own_n, depth = ceil_div(n, cores), min(k, _SHARDED_K_BLOCK)
    while depth > 1 and 3 * depth * own_n * b.page_bytes > pieces.free_bytes(op) // 2:
        depth //= 2
    rings = [
        ring("a", a.dtype, 2 * depth),
        ring("b", b.dtype, 3 * depth * own_n),
        ring("out", result.dtype, own_n),
    ]

    each_block = functools.partial(pieces.blocks, k, depth)

    def multiply(pages: int) -> Code:
        code = emptied(rings[1:2], pages * own_n, _products(op, 1, pages, own_n))
        return emptied(rings[:1], pages, code)

    def read_weights(pages: int) -> Code:
        read = ir.Burst("b", 1, pages * own_n * b.page_bytes, "bank", readers=readers)
        return filled(rings[1:2], pages * own_n, [read, ir.Barrier()])

    band = pieces.threads(
        each_block(lambda pages: pieces.read(rings[0], a, pages, "a")),
        filled(rings[2:], own_n, [ir.Configure(), *each_block(multiply)]),
        each_block(read_weights) + pieces.written(rings[2], result, own_n),
    )
    code = pieces.looped(batch * m, band)
    return pieces.program(op, [pieces.cohort(op, range(cores), rings, code)])
