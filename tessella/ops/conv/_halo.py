"""The kernels that come before a convolution's or a pool's own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.conv._windows import Windowed

_UNTILIZED_BANDS = 4
"""Each of the halo's two threads has room for two page rows."""
_RUN_BYTES, _SLACK = 16, 1024
"""At most so much describes one run of pixels, and so much is lost to headers and alignment."""
PADDING_BYTES = 96 * 2**10
"""ttnn's launches that pad narrow rows have smaller buffers than this."""


class Preparation(StockOp, kw_only=True):
    """The halo, or the `reshard` that brings a row-major input to the cores. It is never stored."""

    has_operand_shape, only_moves, keeps_format = True, True, True
    of: Windowed
    tiled: bool

    @property
    def published_kind(self) -> str:
        return self.name

    @property
    def shard_bytes(self) -> int:
        """What the sharded input takes of each core."""
        held = self.result
        rows = (held.shard or (held.bands, 0))[0] * PAGE
        return held.bytes_on_a_core if self.tiled else rows * self.of.pixel_bytes

    @property
    def table_bytes(self) -> int:
        """At most so much tells the halo which pixels to copy."""
        op, width = self.of, self.result.shape[2]
        runs = op.halo_pixels // max(min(width, PAGE), 1) + op.halo_pixels // PAGE
        runs = op.halo_pixels if op.input_dilation[1] > 1 else runs
        return runs * _RUN_BYTES + _SLACK

    def buffer_bytes(self) -> int:
        op, rows = self.of, _UNTILIZED_BANDS * PAGE * self.tiled + 2
        own = rows * op.pixel_bytes + self.table_bytes
        return own if self.tiled or op.has_padded_pixels else max(own, PADDING_BYTES)

    def tensix(self) -> list[ir.Program]:
        (source,), held, op = self.operands, self.result, self.of
        own = min((held.shard or (held.bands, 0))[0] * PAGE, math.prod(held.shape[:3]))
        buffers = [ir.Buffer("x", "uint8", ceil_div(self.shard_bytes, PAGE * PAGE))]
        if self.name == "halo":
            threads, buffers = self._halo(own), [*buffers, op.halo]
        else:
            count = op.pixels_in_a_row
            read = pieces.burst("x", source, ceil_div(own, count), count * op.pixel_bytes)
            threads = pieces.threads([read, ir.Barrier()], [], [])
        cohort = ir.Cohort({core: {} for core in held.shards}, buffers, threads)
        return [ir.Program((PAGE, PAGE), [cohort], synchronises_chip=True)]

    def _halo(self, own: int) -> dict[str, Code]:
        """Each run of pixels is a copy: within the core, or from a neighbour."""
        held, op = self.result, self.of
        width, everything = held.shape[2], math.prod(held.shape[:3])
        real = min(op.halo_pixels * width // (op.padded(1) * op.input_dilation[0]), everything)
        together = width if op.input_dilation[1] == 1 else 1
        # A shard that starts inside an image row has a part of one more.
        parts = 1 if own % together else 0

        def copies(pixels: int, kind: Literal["local", "neighbour"]) -> Code:
            runs = min(ceil_div(pixels, together) + parts, pixels)
            size = ceil_div(pixels * op.pixel_bytes, max(runs, 1))
            return [ir.Burst("pixels", runs, size, kind), ir.Barrier()] if pixels > 0 else []

        turn = ir.Operate("tilize", own // PAGE * ceil_div(op.channels, PAGE), (), None)
        start: Code = [ir.Configure(), turn] if self.tiled else []
        local = copies(min(own, real), "local")
        return pieces.threads(
            start + local + copies(real - own, "neighbour"),
            [],
            copies(op.halo_pixels - real, "local"),
        )
