"""Kernels that ttnn's own models launch, and that no plan does. They are only priced."""

import itertools

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._products import products
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.copy._op import Copy
from tessella.ops.copy._rows import relayout_program
from tessella.sim import _program as ir


class MinimalMatmul(StockOp, kw_only=True):
    """ttnn's `minimal_matmul`, of [M, K] by [K, N], on the whole grid.

    The first core of each line reads a block, and each core passes it on to the next. The last
    core therefore starts late by one block for every core before it, and all are priced as that.
    """

    block: tuple[int, int, int] = (8, 8, 8)
    """The pages of M, K and N."""
    subblock: tuple[int, int] = (2, 2)

    @property
    def extents(self) -> tuple[int, ...]:
        return *self.operands[0].shape, self.result.shape[-1]

    @property
    def published_kind(self) -> str:
        return "matmul"

    @property
    def published_options(self) -> tuple[str, ...]:
        return ("minimal",)

    def tensix(self) -> list[ir.Program]:
        (a, b), y, grid = self.operands, self.result, self.device.grid or (1, 1)
        across, down = grid[::-1] if y.bands > y.columns else grid
        own_m, own_n = ceil_div(y.bands, down), ceil_div(y.columns, across)
        counts = ceil_div(own_m, self.block[0]), ceil_div(own_n, self.block[2])
        m, n = ceil_div(own_m, counts[0]), ceil_div(own_n, counts[1])
        k = min(self.block[1], a.columns)
        steps = ceil_div(a.columns, k)
        rings = ring("a", a.dtype, 2 * m * k), ring("b", b.dtype, 2 * k * n)
        out = ring("out", y.dtype, 2 * m * n)

        def passed_on(array: Tensor, pages: int) -> Code:
            return [ir.Burst("block", 1, pages * array.page_bytes, "local"), ir.Barrier()]

        def feed(place: int, pages: int, line: int, reads: bool, then: Code) -> Code:
            array, name = self.operands[place], rings[place].name
            read: Code = [pieces.burst(name, array, pages), ir.Barrier()] if reads else []
            step = filled([rings[place]], pages, read) + passed_on(array, pages)
            block = [ir.Repeat("step", steps, step), *then]
            late = ir.Repeat("core", line - 1, passed_on(array, pages))
            return [late, ir.Repeat("block", counts[0] * counts[1], block)]

        product = products(self, (a.dtype, b.dtype), m, k, n, self.subblock)
        step = emptied(rings[:1], m * k, emptied(rings[1:], k * n, [ir.Configure(), product]))
        finish = filled([out], m * n, pieces.passes(self, [("copy", 1)], m * n))
        compute: Code = [
            ir.Repeat("block", counts[0] * counts[1], [ir.Repeat("step", steps, step), *finish])
        ]
        cohorts, cores = [], iter(range(across * down))
        for reads_a, reads_b in itertools.product((True, False), repeat=2):
            count = (1 if reads_a else across - 1) * (1 if reads_b else down - 1)
            threads = pieces.threads(
                feed(0, m * k, across, reads_a, []),
                compute,
                feed(1, k * n, down, reads_b, pieces.written(out, y, m * n)),
            )
            if own := list(itertools.islice(cores, count)):
                cohorts.append(pieces.cohort(self, own, [*rings, out], threads))
        return [pieces.program(self, cohorts)]


class TiledReshape(Copy):
    """ttnn's reshape of pages. A core puts each page together from the rows of faces."""

    def tensix(self) -> list[ir.Program]:
        (x,), y = self.operands, self.result
        pipe, faces = ring("pipe", x.dtype, 2), 2 * ceil_div(y.size, y.shape[-1] * y.bands)
        gather = ir.Burst("row", faces, x.page_bytes // (2 * PAGE), "local", awaited=1)
        write: Code = [
            gather,
            ir.Barrier(),
            pieces.burst("result", y, 1, writes=True),
            ir.Barrier(),
        ]
        page = pieces.threads(pieces.read(pipe, x, 1), [], emptied([pipe], 1, write))
        return [pieces.dealt(self, y.pages, [pipe], page)]


class WaitingTilize(Copy):
    """The kernel that tilized with padding in 2025. It waited for each row."""

    @property
    def published_options(self) -> tuple[str, ...]:
        return ("waits",)

    def tensix(self) -> list[ir.Program]:
        return [relayout_program(self, awaits_reads=True)]
