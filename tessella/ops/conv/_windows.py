"""What convolutions and pools share on Tensix: a sharded input, and the halo of its windows.

Before the kernel, the halo gives each core all that the windows of its results reach, padded and in
row-major layout. `_runs.py` says which launches one call takes.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Home, Tensor, interleaved_l1
from tessella.core._ttnn_text import is_by_column
from tessella.core.programs import _pieces as pieces
from tessella.ops.conv import _shards
from tessella.ops.conv._runs import run_of
from tessella.ops.conv._shards import Cut
from tessella.sim import _program as ir

Pair = tuple[int, int]


class Windowed(StockOp, kw_only=True):
    """Its first operand and its result are [batch, height, width, channels]."""

    has_operand_shape = True
    kernel: Annotated[Pair, "kernel"]
    stride: Annotated[Pair, "stride"] = (1, 1)
    dilation: Annotated[Pair, "dilation"] = (1, 1)
    padding: Annotated[tuple[Pair, Pair] | None, "padding"] = None
    """Above and below, and left and right. None is the least that gives the result's shape."""
    input_dilation: Annotated[Pair, "input_dilation"] = (1, 1)
    """A transposed convolution's halo puts its pixels so far apart."""
    is_row_major: Annotated[bool, "is_row_major"] = False
    is_uploaded: bool = False
    """Whether the host uploads its input. If that is row-major, the host pads its pixels."""
    cut: Annotated[Cut | None, "cut"] = None
    """How its input's channels are cut. With None, in the fastest way."""
    is_haloed: Annotated[bool, "is_haloed"] = False
    """Whether it is the kernel alone, after its halo."""

    @abc.abstractmethod
    def kernel_program(self) -> ir.Program: ...

    @abc.abstractmethod
    def kernel_buffer_bytes(self) -> int:
        """Returns the size of the kernel's circular buffers, in the version that needs most."""

    @abc.abstractmethod
    def cuts(self) -> Sequence[Cut]:
        """Returns the cuts that are worth timing, of which the first is by height."""

    @abc.abstractmethod
    def result_columns(self, cut: Cut, across: int) -> int:
        """Returns the width of the result's shards, if the grid has room for so many across."""

    def takes_cut(self, cut: Cut, home: Home) -> bool:
        """Returns whether a plan may give the kernel an input that is sharded there."""
        return self.cut in (None, cut)

    def fitted(self, room: int) -> Self:
        """Returns the kernel with buffers of at most so many bytes, if it can choose them."""
        return self

    def tensix(self) -> list[ir.Program]:
        if self.is_haloed:
            return [self.kernel_program()]
        return [program for each in self.expanded() for program in each.programs()]

    def reads_rows(self, operand: int) -> bool:
        return operand == 0 and self.is_row_major

    @property
    def is_empty(self) -> bool:
        return not (self.result.size and self.operands[0].size)

    @property
    def has_padded_pixels(self) -> bool:
        """Whether the host has padded each pixel of a row-major input."""
        return self.is_uploaded and self.reads_rows(0) and self.own_cut.layout == _shards.HEIGHT

    @property
    def pixels_in_a_row(self) -> int:
        """Of a row-major input in DRAM. Each row is a transfer, so the host makes them long."""
        return math.gcd(PAGE, self.operands[0].shape[2]) if self.has_padded_pixels else 1

    # The windows

    @property
    def reach(self) -> Pair:
        """How far a window's last pixel is from its first, down and across."""
        down, across = ((k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True))
        return down, across

    def spread(self, axis: int) -> int:
        """Returns the input's height or width, with the zeros between its pixels."""
        return (self.operands[0].shape[1 + axis] - 1) * self.input_dilation[axis] + 1

    def sides(self, axis: int) -> Pair:
        """Returns the padding before and after the input's height or width."""
        if self.padding:
            return self.padding[axis]
        needed = (self.result.shape[1 + axis] - 1) * self.stride[axis] + self.reach[axis] + 1
        both = max(needed - self.spread(axis), 0)
        return both // 2, both - both // 2

    def padded(self, axis: int) -> int:
        return self.spread(axis) + sum(self.sides(axis))

    # One core's share, once the input is sharded

    @property
    def home(self) -> Home:
        return self.result.home or Home((0,))

    @property
    def share(self) -> Pair:
        """Of the result, in pages."""
        return self.home.shard or (self.result.bands, self.result.columns)

    @property
    def cores_at_work(self) -> list[int]:
        return list(self.result.shards) or [0]

    @property
    def own_cut(self) -> Cut:
        """Its cut, once that has been chosen."""
        return self.cut or self.cuts()[0]

    @property
    def channels(self) -> int:
        """Of the input, padded."""
        return self.own_cut.channels

    @property
    def pixel_bytes(self) -> int:
        return self.channels * pieces.element_bytes(self.operands[0])

    @functools.cached_property
    def halo_pixels(self) -> int:
        """The longest run of the padded images that one core's windows span."""
        (_, height, width, _), own = self.result.shape, self.share[0] * PAGE
        results, line = math.prod(self.result.shape[:3]), self.padded(1)

        def corner(result: int) -> int:
            image, (row, column) = (
                result // (height * width),
                divmod(result % (height * width), width),
            )
            return (image * self.padded(0) + row * self.stride[0]) * line + column * self.stride[1]

        starts = range(0, results, own)
        longest = max(corner(min(first + own, results) - 1) - corner(first) for first in starts)
        return longest + self.reach[0] * line + self.reach[1] + 1

    @property
    def halo_bytes(self) -> int:
        return self.halo_pixels * self.pixel_bytes

    @property
    def halo(self) -> ir.Buffer:
        return ir.Buffer("halo", "uint8", ceil_div(self.halo_bytes, PAGE * PAGE))

    # Where its arrays lie

    def cut_at(self, home: Home) -> Cut:
        return _shards.cut_at(home, self.operands[0], is_row_major=self.reads_rows(0))

    def _rows_of_cores(self, cut: Cut) -> list[int]:
        """Returns as many as the result fills, as ttnn takes, and the most that share it evenly.

        Even shares can suit the layers that follow, also after a stride.
        """
        bands, (rows, _) = self.result.bands, _shards.grid_for(cut.layout, self.device, self.cores)
        even = [down for down in range(rows, rows * 3 // 4 - 1, -1) if down and not bands % down]
        return list(dict.fromkeys([_shards.filled(bands, rows), *even[:2]]))

    def source_home(self, cut: Cut, down: int | None = None) -> Home:
        """Returns the input's home on so many rows of cores, or else where ttnn would put it."""
        x, down = self.operands[0], down or self._rows_of_cores(cut)[0]
        shard = ceil_div(x.bands, down), cut.pages
        return _shards.home_for(cut.layout, down, shard, x.columns, self.device)

    def result_home(self, home: Home, cut: Cut) -> Home:
        """Returns where ttnn leaves the result: on the input's rows of cores, idle or not."""
        down, y = len(home.cores) // home.across, self.result
        rows, across = _shards.grid_for(cut.layout, self.device, self.device.num_tiles)
        is_turned = (
            cut.layout == _shards.BLOCK and home.across > 1 and is_by_column(home, self.device)
        )
        shard = ceil_div(y.bands, down), self.result_columns(cut, rows if is_turned else across)
        if cut.layout == _shards.HEIGHT:
            return Home(home.cores, shard)
        made = _shards.home_for(cut.layout, down, shard, y.columns, self.device)
        return _shards.turned(made, self.device) if is_turned else made

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        """The result stays in shards only if it fills them, as other kernels need."""
        x, *others = self.operands
        cuts = [self.cut] if self.cut else self.cuts()
        own = [self.source_home(cut, down) for cut in cuts for down in self._rows_of_cores(cut)]
        for home in own if self.reads_rows(0) else dict.fromkeys((*homes, *own)):
            cut = self.cut_at(home)
            if not self.takes_cut(cut, home) or is_by_column(home, self.device):
                continue
            if not self.reads_rows(0) and len(x.at(home).shards) < len(home.cores):
                continue  # ttnn 0.66.0 moves no shards to cores of which some stay idle
            made = self.result.at(there := self.result_home(home, cut))
            given = [x if self.reads_rows(0) else x.at(home), *others]
            if not self.reads_rows(0):
                yield self.relocated(given, [self.result.at(interleaved_l1(self.device))])
            is_filled = len(made.shards) == len(there.cores)
            if is_filled and _shards.is_same_place(there, made.home, cut.layout):
                yield self.relocated(given, [made])

    # The launches

    @property
    def has_halo(self) -> bool:
        """Whether a call is a halo and a kernel, with the reshards around them."""
        return not (self.is_haloed or self.device.family == "ipu" or self.is_empty)

    def expanded(self) -> Sequence[Op]:
        return run_of(self).launches if self.has_halo else [self]

    def temporaries(self) -> Sequence[int]:
        return run_of(self).temporaries if self.has_halo else super().temporaries()

    def buffer_bytes(self) -> int:
        return run_of(self).buffer_bytes if self.has_halo else super().buffer_bytes()

    def part(self, images: int, axis: int, lines: int, made_lines: int, sides: Pair) -> Self:
        """Returns the op for some images, or for some rows or columns of one, in DRAM."""

        def cut(whole: Tensor, length: int) -> Tensor:
            shape = [images, *whole.shape[1:]]
            shape[1 + axis] = length
            return dataclasses.replace(whole, shape=tuple(shape), home=None)

        x, *others = self.operands
        op = self.relocated([cut(x, lines), *others], [cut(self.result, made_lines)])
        padding = (self.sides(0), sides) if axis else (sides, self.sides(1))
        return dataclasses.replace(op, padding=padding)
