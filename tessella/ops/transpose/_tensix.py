"""The Tensix programs of a transpose."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.core.programs._streams import elementwise_program
from tessella.ops.copy._rows import row_copy_program
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.transpose._op import Transpose

_FACE_ROWS = 2 * PAGE
"""A page is four faces of 16 rows. Moving its rows apart takes a transfer for each."""


def transpose_program(op: Transpose) -> ir.Program:
    if not op.by_rows:
        return _of_pages(op)
    keeps_rows = op.permutation[-1] == len(op.permutation) - 1
    return row_copy_program(op, awaits_rows=True) if keeps_rows else _in_blocks(op)


def _of_pages(op: Transpose) -> ir.Program:
    """Whole pages move if the last two axes stay last. Otherwise each row of a face does."""
    (source,), rank = op.operands, len(op.permutation)
    *leading, height, width = op.result.shape
    padded = (*leading, ceil_div(height, PAGE) * PAGE, width)
    result = dataclasses.replace(op.result, shape=padded)
    if op.keeps_pages:
        name = "copy" if op.permutation[-1] == rank - 1 else "transpose"
        like = dataclasses.replace(source, shape=padded)
        by_pages = dataclasses.replace(op, name=name, operands=(like,), result=result)
        return elementwise_program(by_pages)
    # Only the real rows move. Afterwards the writer fills the result's padding in the same way.
    pipe, size = ring("pipe", source.dtype, 2), source.page_bytes // _FACE_ROWS

    def scattered(rows: int) -> ir.Burst:
        return pieces.burst("result", op.result, 2 * rows, size, writes=True)

    write = emptied(
        [pipe], 1, [scattered(ceil_div(math.prod(source.shape[:-1]), source.bands)), ir.Barrier()]
    )
    page = pieces.threads(pieces.read(pipe, source, 1), [], write)
    last_pages = math.prod(leading) * result.columns if height % PAGE else 0

    def cohort(count: int, cores: list[int]) -> ir.Cohort:
        code = pieces.looped(count, page)
        if own := ceil_div(last_pages * count, source.pages):
            code["writer"] += [scattered(own * (-height % PAGE)), ir.Barrier()]
        return pieces.cohort(op, cores, [pipe], code)

    shares = pieces.by_share(source.pages, range(op.cores))
    return pieces.program(op, [cohort(*each) for each in shares.items()])


def _in_blocks(op: Transpose) -> ir.Program:
    """Of row-major arrays whose last axis changes, blocks of 32 by 32 elements pass through Dst."""
    (x,), y = op.operands, op.result
    before, after = x.shape[-1], y.shape[-1]
    across, down = ceil_div(before, PAGE), ceil_div(after, PAGE)
    width, height = ceil_div(before, across), ceil_div(after, down)
    pipe, out, element = ring("in", x.dtype, 2), ring("out", y.dtype, 2), pieces.element_bytes(x)
    read = pieces.burst("x", x, height, width * element)
    write = pieces.burst("result", y, width, height * element, writes=True)
    turns: Code = [
        ir.Operate("tilize", 1, (), None),
        ir.Configure(),
        pieces.operation(op, "transpose", 1, 1),
    ]
    block = pieces.threads(
        filled([pipe], 1, [read, ir.Barrier()]),
        emptied([pipe], 1, filled([out], 1, [ir.Configure(), *turns])),
        emptied([out], 1, [write, ir.Barrier()]),
    )
    return pieces.dealt(op, x.size // (before * after) * across * down, [pipe, out], block)
