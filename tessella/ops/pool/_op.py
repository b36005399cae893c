"""A maximum or a sum over windows. A window's pixels are gathered, and reduced as rows."""

import math

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.conv._windows import Windowed
from tessella.sim import _program as ir


class Pool(Windowed):
    """A maximum's gradient finds each window's largest again, and is priced as that and a write."""

    kind, keeps_format = "pool", True

    @property
    def rounds(self) -> bool:
        return self.name != "max_pool"

    def kernel_program(self) -> ir.Program:
        pixels = min(self.share[0] * PAGE, math.prod(self.result.shape[:3]))
        pages = ceil_div(self.channels, PAGE) * ceil_div(math.prod(self.kernel), PAGE)
        windows = ring("windows", "bfloat16", 2 * min(pages, PAGE))
        # Two threads take turns, so one of them reads every second window.
        rows = ceil_div(self.kernel[0] * self.passes, 2)
        read = ir.Burst("window", rows, self.kernel[1] * self.pixel_bytes, "local")
        reduce = ir.Operate("pool", pages * self.passes, (), None)
        pixel = pieces.threads(
            filled([windows], 1, [read, ir.Barrier()]), emptied([windows], 1, [reduce]), []
        )
        cohort = pieces.cohort(
            self, self.home.cores, [windows, self.halo], pieces.looped(pixels, pixel)
        )
        return pieces.program(self, [cohort])

    def ipu_spread(self) -> vertices.SpreadWork:
        workers = vertices.spread_elements(self).workers
        own, terms = ceil_div(self.result.size, workers), math.prod(self.kernel)
        size = vertices.bytes_of(self.operands[0], own * min(terms, 2 * math.prod(self.stride)))
        code = vertices.exchange("windows", size) + vertices.sums(self.dtype, own, terms, False)
        return vertices.SpreadWork(workers, size, code * self.passes)
