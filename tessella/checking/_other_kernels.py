"""Kernels that ttnn's own models launch, and that no plan does. They are only priced."""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, ring
from tessella.ops.copy._op import Copy
from tessella.ops.copy._rows import relayout_program
from tessella.sim import _program as ir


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
