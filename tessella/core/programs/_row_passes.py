"""ttnn's interleaved norms and softmax: a core takes whole page rows, and makes passes over each.

Every pass packs its pages back to L1. If a row does not fit, the "large tensor" kernel reads it
again for each statistic, and gamma and beta again for each row, and squares in the vector unit.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import FIRST_BAND, Code, in_chunks, repeat
from tessella.core.programs._layout import deal
from tessella.core.programs._rings import BLOCK, emptied, filled, ring, whole
from tessella.sim import _program as ir
from tessella.sim._index import Index, Variable

_LARGE_TENSOR_PAGES = 56
"""A row that does not fit goes in parts of so many (`with_weights_max_size` in tt-metal's norm)."""
SQUARE = ("square", 2)


class Sweep(Frozen):
    """Passes along a row, then work on the one page of its statistic."""

    passes: Sequence[tuple[str, int]]
    """Each is an operation, and how many whole pages it unpacks. A statistic is only a column."""
    finish: Sequence[str] = ()
    again: Sequence[tuple[str, int]] = ()
    """What must be done first, if the row was not kept."""


class RowValues(Protocol):
    """The arithmetic of a kernel of one operand."""

    def of_block(self, first: Index, x: ir.Span | None, y: ir.Place | None) -> Code:
        """Takes a block's first page in the row, and its pages if the sweep reads or writes it."""

    def before_last_sweep(self) -> Code: ...


class RowBuffers(Frozen, kw_only=True):
    """A kernel's circular buffers, where ttnn's own are known."""

    keeps_rows: bool
    pages: int
    """The pages of a row that are held at once."""
    size: int
    """The bytes of them all."""


def filling(rings: Sequence[ir.Buffer], size: int) -> list[ir.Buffer]:
    """Returns the rings, after a buffer that stands for all others and brings them to that size."""
    rest = max(size - pieces.bytes_of(rings), 0)
    return [ir.Buffer("intermediates", "uint8", ceil_div(rest, PAGE * PAGE)), *rings]


def finished(op: StockOp, sweep: Sweep, pages: int = 1) -> Code:
    return pieces.passes(op, ((name, 1) for name in sweep.finish), pages)


def read_parameter(parameter: Tensor, pages: int, row_major: bool) -> ir.Burst:
    """In ttnn's tile layout a page is one row and 31 of padding."""
    return pieces.burst(
        "parameter", parameter, pages, size_in_bytes(PAGE, parameter.dtype) * row_major
    )


def paged(name: str, array: Tensor) -> ir.PagedArray:
    return ir.PagedArray(name, array.dtype, 1, array.bands * PAGE, array.columns * PAGE)


def rows_program(
    op: StockOp,
    sweeps: Sequence[Sweep],
    full: int = 1,
    row_major: bool = False,
    known: RowBuffers | None = None,
    values: RowValues | None = None,
) -> ir.Program:
    """The first `full` operands are added up, and the others are gamma and beta."""
    inputs, parameters = op.operands[:full], op.operands[full:]
    result, columns = op.result, op.result.columns
    block = BLOCK if op.fp32_accumulate else 2 * BLOCK

    def buffers(pages: int) -> list[ir.Buffer]:
        # ttnn leaves room for gamma and beta whether or not they are there.
        unused = size_in_bytes((2 - len(parameters)) * pages, "bfloat16")
        return [
            *(
                ring(f"in {i}", a.dtype, pages if full == 1 else 2 * block)
                for i, a in enumerate(inputs)
            ),
            *(ring(f"parameter {i}", a.dtype, pages) for i, a in enumerate(parameters)),
            *(ir.Buffer(f"row {i}", op.intermediate, pages) for i in range(1 + full)),
            ir.Buffer("unused", "uint8", unused),
            ring("out", result.dtype, 2 * block),
        ]

    def fits(pages: int) -> bool:
        return pieces.bytes_of(buffers(pages)) <= pieces.free_bytes(op)

    entire, chunk = max(columns, block), _LARGE_TENSOR_PAGES * block // (2 * BLOCK)
    keeps = known.keeps_rows if known else fits(entire)
    rings = buffers(known.pages if known else entire if keeps else chunk if fits(chunk) else block)
    in_rings, parameter_rings, out = rings[:full], rings[full : full + len(parameters)], rings[-1]
    if known:
        rings = filling([*in_rings, *parameter_rings, out], known.size)

    blocks = functools.partial(in_chunks, "block", columns, block)

    def window(name: str, band: Index, part: Index, pages: int) -> ir.Window:
        return ir.Window(paged(name, result), FIRST_BAND + band, part * block, 1, pages)

    def read_row(band: Index, part: Index, pages: int) -> Code:
        reads = [pieces.burst("addend" if i else "x", a, pages) for i, a in enumerate(inputs)]
        reads[0] = reads[0].between(window("x", band, part, pages), whole(in_rings[0], pages))
        return filled(in_rings, pages, [*reads, ir.Barrier()])

    def read_parameters(_: Index, pages: int) -> Code:
        reads = (read_parameter(each, pages, row_major) for each in parameters)
        return [
            step
            for r, read in zip(parameter_rings, reads, strict=True)
            for step in filled([r], pages, [read, ir.Barrier()])
        ]

    def passes(listed: Sequence[tuple[str, int]], pages: int) -> Code:
        if keeps:
            return [pieces.operation(op, *each, pages) for each in listed]
        listed = [("binary", 1) if each == SQUARE else each for each in listed]
        # The sum so far comes back from L1 for each block.
        reloaded = [("copy", 1)] if ("reduce", 1) in listed else []
        return pieces.passes(op, listed, pages) + pieces.passes(op, reloaded, 1)

    def sweep_code(index: int, sweep: Sweep, is_first_band: bool) -> Code:
        reads, is_last = index == 0 or not keeps, index == len(sweeps) - 1
        listed = [
            *[("add", 2)] * (full - 1) * reads,
            *(() if keeps else sweep.again),
            *sweep.passes,
        ]
        awaited = parameter_rings if is_last and (is_first_band or not keeps) else []

        def body(part: Index, pages: int) -> Code:
            code = passes(listed, pages)
            if values:
                x, y = whole(in_rings[0], pages), whole(out, pages)
                code += values.of_block(part * block, x if reads else None, y if is_last else None)
            code = emptied(in_rings if reads else [], pages, code)
            return emptied(awaited, pages, filled([out] * is_last, pages, code))

        setup: Code = values.before_last_sweep() if values and is_last else []
        setup += [ir.Configure()] * len(listed) * keeps
        return [*setup, *blocks(body), *finished(op, sweep)]

    first, later = (
        [step for each in enumerate(sweeps) for step in sweep_code(*each, is_first_band)]
        for is_first_band in (True, False)
    )

    def write(part: Index, pages: int) -> Code:
        burst = pieces.burst("result", result, pages, writes=True)
        burst = burst.between(whole(out, pages), window("result", Variable("band"), part, pages))
        return emptied([out], pages, [burst, ir.Barrier()])

    def read(band: Index) -> Code:
        row = blocks(functools.partial(read_row, band))
        if keeps:
            return row
        last = blocks(lambda *part: read_row(band, *part) + read_parameters(*part))
        return row * (len(sweeps) - 1) + last

    once, dealt = blocks(read_parameters) if keeps else [], deal(result.bands, range(op.cores))

    def cohort(bands: int, cores: list[int]) -> ir.Cohort:
        reader = [ir.Stores("row"), *read(0), *once]
        reader += repeat("band", bands - 1, lambda band: read(band + 1))
        compute = [*first, *repeat("band", bands - 1, lambda _: later)]
        code = pieces.threads(reader, compute, [ir.Repeat("band", bands, blocks(write))])
        starts = {core: {FIRST_BAND.name: dealt[core].start} for core in cores}
        return dataclasses.replace(pieces.cohort(op, cores, rings, code), arguments=starts)

    shares = pieces.by_share(result.bands, range(op.cores))
    return pieces.program(op, [cohort(*each) for each in shares.items()])
