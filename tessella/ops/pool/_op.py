"""A maximum or a sum over windows. A window's pixels are gathered, and reduced as rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._scope import Settings
from tessella.core._tensor import Home
from tessella.core._ttnn_text import dtype_text, is_by_column
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.conv._shards import BLOCK, HEIGHT, WIDTH, Cut, grid_for
from tessella.ops.conv._windows import Windowed
from tessella.sim import _program as ir

_MOST_PAGES = 8
"""So many pages of channels are reduced at a time."""
_CONSTANT_PAGES = 3
"""They hold the scale, and what the windows are cleared with."""
_INDEX_BYTES, _SLACK = 6, 512
"""The reader has at most so much for each result, and a few words that are padded apart."""


class Pool(Windowed):
    """A maximum's gradient finds each window's largest again, and is priced as that and a write."""

    kind, keeps_format = "pool", True

    @property
    def rounds(self) -> bool:
        return self.name != "max_pool" or self.result.dtype in BLOCK_FLOATS

    @property
    def is_like_ttsims(self) -> bool:
        formats = {self.operands[0].dtype, self.result.dtype}
        return self.device.family == "tensix" and formats <= {"bfloat16", "bfloat8_b"}

    def within(self, settings: Settings) -> Self:
        """On Tensix it keeps ttnn's arithmetic, since a lower fidelity would save no time."""
        op = super().within(settings)
        if self.device.family == "ipu":
            return op
        is_long = self.name == "avg_pool" and math.prod(self.kernel) > PAGE
        fidelity = "HiFi3" if is_long and self.device.architecture == "Wormhole" else "HiFi4"
        return dataclasses.replace(op, math_fidelity=fidelity, fp32_accumulate=is_long)

    def cuts(self) -> Sequence[Cut]:
        """ttnn's pools take only equal parts of the channels."""
        x, cuts = self.operands[0], [Cut(HEIGHT, self.operands[0].columns * PAGE)]
        rows = grid_for(BLOCK, self.device, self.cores)[0]
        for layout in () if x.shape[-1] % PAGE else (BLOCK, WIDTH):
            most = grid_for(layout, self.device, self.cores)[1]
            across = max(n for n in range(1, most + 1) if not x.columns % n)
            if across > 1 and (
                self.result.bands > 1 if layout == BLOCK else self.result.bands < rows
            ):
                cuts.append(Cut(layout, x.shape[-1] // across))
        return cuts

    def takes_cut(self, cut: Cut, home: Home) -> bool:
        channels = self.operands[0].shape[-1]
        if home.across == 1:
            return cut.pages == self.operands[0].columns
        return cut.channels * home.across == channels and not is_by_column(home, self.device)

    def result_columns(self, cut: Cut, across: int) -> int:
        return cut.pages

    def kernel_buffer_bytes(self) -> int:
        """Two threads each have room for two windows. A page row of results waits to be tilized."""
        pages, pixels = self.own_cut.pages, math.prod(self.kernel)
        rows = pixels if pixels <= PAGE // 2 else PAGE
        windows = 4 * ceil_div(min(pages, _MOST_PAGES) * rows, PAGE)
        held = ir.Buffer("all", "bfloat16", windows + pages + _CONSTANT_PAGES)
        return pieces.bytes_of([held]) + self.share[0] * PAGE * _INDEX_BYTES + _SLACK

    def config(self) -> dict[str, str]:
        if self.device.family == "ipu":
            return super().config()
        options = {
            "dtype": dtype_text(self.result.dtype),
            "output_layout": "ttnn.TILE_LAYOUT",
            "reallocate_halo_output": "False",
            "config_tensor_in_dram": "True",
        }
        return super().config() | options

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
            self, self.cores_at_work, [windows, self.halo], pieces.looped(pixels, pixel)
        )
        return pieces.program(self, [cohort])

    def ipu_spread(self) -> vertices.SpreadWork:
        workers = vertices.spread_elements(self).workers
        own, terms = ceil_div(self.result.size, workers), math.prod(self.kernel)
        size = vertices.bytes_of(self.operands[0], own * min(terms, 2 * math.prod(self.stride)))
        code = vertices.exchange("windows", size) + vertices.sums(self.dtype, own, terms, False)
        return vertices.SpreadWork(workers, size, code * self.passes)
