"""ttnn's `minimal_matmul`, which is for products that are too large for L1.

The result is cut over the grid, and each core makes its share in small blocks. The first core of a
line reads an operand's block, and each core passes it on to the next. The packer adds up all blocks
of K. A core goes through K backwards for every other block of N, so the cut affects the bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.core._tensor import Tensor
from tessella.core._ttnn_text import call
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._products import epilogue, products, subblock
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.matmul._splits import k_block
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.matmul._op import Matmul

DEFAULT_BLOCK = 8
"""The pages of M, of K and of N in a block, if ttnn is given no config."""


class Minimal(Frozen):
    """How the kernel cuts its result. The block of K is the op's."""

    across: Annotated[int, "across"]
    """The cores that share N."""
    m: Annotated[int, "m"]
    n: Annotated[int, "n"]
    subblock: Annotated[tuple[int, int] | None, "subblock"] = None


def cuts(op: Matmul) -> Iterator[tuple[int, Minimal]]:
    """Yields the blocks of K and the cuts that are worth timing.

    ttnn turns the grid if M is larger than N, which a `vmap` can bring about. The shorter side can
    share N either way, so the bits stay.
    """
    (_, _, k, n), across = op.pages, min(op.device.grid or (1, 1))
    share = ceil_div(n, across)
    width = ceil_div(share, ceil_div(share, DEFAULT_BLOCK))
    for depth in (DEFAULT_BLOCK, DEFAULT_BLOCK // 2):
        if not k % depth:
            yield depth, Minimal(across, DEFAULT_BLOCK, width)


def cores_across(op: Matmul) -> int:
    """Returns the cores that share N, if the kernel has the whole grid."""
    return (op.device.grid or (1, 1))[_is_turned(op)]


def _is_turned(op: Matmul) -> bool:
    _, m, _, n = op.pages
    return m > n


def _cores_down(op: Matmul) -> int:
    return (op.device.grid or (1, 1))[not _is_turned(op)]


def backward_pages(op: Matmul, cut: Minimal) -> tuple[int, ...]:
    """Returns the result's columns of pages that take the blocks of K from last to first."""
    n = op.pages[3]
    return tuple(page for page in range(n) if page % ceil_div(n, cut.across) // cut.n % 2)


def _subblock(op: Matmul, cut: Minimal) -> tuple[int, int]:
    return cut.subblock or subblock(op, cut.m, cut.n)


def described(op: Matmul, cut: Minimal) -> str:
    """Returns the config that asks ttnn for this cut."""
    grid = (cut.across, _cores_down(op))[:: -1 if _is_turned(op) else 1]
    height, width = _subblock(op, cut)
    fields = {"M_block_size": cut.m, "K_block_size": k_block(op), "N_block_size": cut.n}
    sides = {"subblock_h": height, "subblock_w": width}
    cores = {"compute_with_storage_grid_size": f"ttnn.CoreCoord{grid}"}
    return call("MinimalMatmulConfig", {**fields, **sides, **cores})


def minimal_program(op: Matmul, cut: Minimal) -> ir.Program:
    """The last core of a line starts a block late for each before it. All are priced as that."""
    (a, b, *bias), y, (_, rows, inner, columns) = op.operands, op.result, op.pages
    across, down, k = cut.across, _cores_down(op), k_block(op)
    own_m, own_n, steps = ceil_div(rows, down), ceil_div(columns, across), ceil_div(inner, k)
    counts = ceil_div(own_m, cut.m), ceil_div(own_n, cut.n)
    m, n, blocks = ceil_div(own_m, counts[0]), ceil_div(own_n, counts[1]), counts[0] * counts[1]
    rings = ring("a", a.dtype, 2 * m * k), ring("b", b.dtype, 2 * k * n)
    out = ring("out", y.dtype, 2 * m * n)
    buffers = [
        *rings,
        out,
        ir.Buffer("partial sums", op.intermediate, cut.m * cut.n),
        *(ir.Buffer("bias", each.dtype, cut.n) for each in bias),
        ir.Buffer("rest of a's blocks", a.dtype, 2 * k * (cut.m - m)),
        ir.Buffer("rest of b's blocks", b.dtype, 2 * k * (cut.n - n)),
        ir.Buffer("rest of the result's blocks", y.dtype, 2 * (cut.m * cut.n - m * n)),
    ]

    def passed_on(array: Tensor, pages: int) -> Code:
        return [ir.Burst("block", 1, pages * array.page_bytes, "local"), ir.Barrier()]

    def feed(place: int, pages: int, line: int, reads: bool, then: Code) -> Code:
        array, name = op.operands[place], rings[place].name
        read: Code = [pieces.burst(name, array, pages), ir.Barrier()] if reads else []
        step = filled([rings[place]], pages, read) + passed_on(array, pages)
        late = ir.Repeat("core", line - 1, passed_on(array, pages))
        return [late, ir.Repeat("block", blocks, [ir.Repeat("step", steps, step), *then])]

    product = products(op, (a.dtype, b.dtype), m, k, n, _subblock(op, cut))
    step = emptied(rings[:1], m * k, emptied(rings[1:], k * n, [ir.Configure(), product]))
    reload = [ir.Configure()] if bias else pieces.passes(op, [("copy", 1)], m * n)
    finish = filled([out], m * n, [*reload, *epilogue(op, m * n, bool(bias))])
    compute: Code = [ir.Repeat("block", blocks, [ir.Repeat("step", steps, step), *finish])]
    read_bias: Code = [pieces.burst("bias", bias[0], n), ir.Barrier()] if bias else []
    cohorts, cores = [], iter(range(across * down))
    for reads_a, reads_b in itertools.product((True, False), repeat=2):
        count = (1 if reads_a else across - 1) * (1 if reads_b else down - 1)
        threads = pieces.threads(
            feed(0, m * k, across, reads_a, read_bias),
            compute,
            feed(1, k * n, down, reads_b, pieces.written(out, y, m * n)),
        )
        if own := list(itertools.islice(cores, count)):
            cohorts.append(pieces.cohort(op, own, [x for x in buffers if x.pages], threads))
    return pieces.program(op, cohorts)
