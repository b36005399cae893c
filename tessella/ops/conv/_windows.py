"""What convolutions and pools share on Tensix: a sharded input, and the halo of its windows.

A pixel is a row of channels, and each core has a run of pixels. Before the kernel, the halo gives
it all that the windows of its results reach, padded and in row-major layout. An input that no
sharding can hold is taken in slices, each of which goes to L1 and back.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Home, Tensor, usual_shardings
from tessella.core._timing import programs_of, timing
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.ops.reshard._op import Reshard
from tessella.sim import _program as ir

Pair = tuple[int, int]
_ALIGNMENT = 8
"""A pixel's channels are padded to 16 bytes."""


class Windowed(StockOp, kw_only=True):
    """Its first operand and its result are [batch, height, width, channels]."""

    has_operand_shape = True
    kernel: Annotated[Pair, "kernel"]
    stride: Annotated[Pair, "stride"] = (1, 1)
    dilation: Annotated[Pair, "dilation"] = (1, 1)
    is_row_major: Annotated[bool, "is_row_major"] = False
    """Whether the input is. One of under 32 channels always is."""
    is_haloed: Annotated[bool, "is_haloed"] = False
    """Whether it is the kernel alone, after its halo."""

    @abc.abstractmethod
    def kernel_program(self) -> ir.Program: ...

    def tensix(self) -> list[ir.Program]:
        if self.is_haloed:
            return [self.kernel_program()]
        return [program for each in self.expanded() for program in each.programs()]

    def reads_rows(self, operand: int) -> bool:
        return operand == 0 and (self.is_row_major or self.operands[0].shape[-1] < PAGE)

    # One core's share, once the input is sharded

    @property
    def home(self) -> Home:
        return self.result.home or Home((0,))

    @property
    def share(self) -> Pair:
        """Of the result, in pages."""
        return self.home.shard or (self.result.bands, self.result.columns)

    @property
    def channels(self) -> int:
        """Of the input, padded."""
        whole = self.operands[0].shape[-1]
        unit = PAGE if whole >= PAGE else _ALIGNMENT
        return ceil_div(ceil_div(whole, self.home.across), unit) * unit

    @property
    def pixel_bytes(self) -> int:
        return self.channels * pieces.element_bytes(self.operands[0])

    @property
    def padded_width(self) -> int:
        reach = (self.kernel[1] - 1) * self.dilation[1] + 1
        return max((self.result.shape[2] - 1) * self.stride[1] + reach, self.operands[0].shape[2])

    @property
    def halo_pixels(self) -> int:
        results, width = (
            min(self.share[0] * PAGE, math.prod(self.result.shape[:3])),
            self.result.shape[2],
        )
        crossings = ceil_div(results, width) - (results % width == 0 or width % results == 0)
        skipped = self.stride[0] * self.padded_width - width * self.stride[1]
        down, across = ((k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True))
        return results * self.stride[1] + crossings * skipped + down * self.padded_width + across

    @property
    def halo(self) -> ir.Buffer:
        return ir.Buffer(
            "halo", "uint8", ceil_div(self.halo_pixels * self.pixel_bytes, PAGE * PAGE)
        )

    # The launches

    def result_home(self, home: Home) -> Home:
        """On the cores of an input there."""
        rows = len(home.cores) // home.across
        shard = ceil_div(self.result.bands, rows), ceil_div(self.result.columns, home.across)
        across, down = (
            ceil_div(self.result.columns, shard[1]),
            ceil_div(self.result.bands, shard[0]),
        )
        cores = (home.cores[i * home.across + j] for i in range(down) for j in range(across))
        return Home(tuple(cores), shard, across)

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        x, *others = self.operands
        for home in homes:
            given = x if x.shape[-1] < PAGE else x.at(home)
            yield self.relocated([given, *others], [self.result.at(self.result_home(home))])

    def expanded(self) -> Sequence[Op]:
        is_done = self.is_haloed or self.device.family == "ipu" or self.is_empty
        return [self] if is_done else _launches(self)

    @property
    def is_empty(self) -> bool:
        return not (self.result.size and self.operands[0].size)

    def through(self, home: Home) -> list[Op]:
        """The launches for an input that is there, or is brought there."""
        (x, *others), made = self.operands, self.result.at(self.result_home(home))
        kernel = dataclasses.replace(self, is_haloed=True).relocated([x.at(None), *others], [made])
        is_by_rows = self.reads_rows(0)
        steps = ["reshard", "halo"] if is_by_rows and x.home != home else ["halo"]
        fields = {"operands": (x,), "result": x.at(home), "of": kernel, "tiled": not is_by_rows}
        before: list[Op] = [self.launching(_Preparation, name=name, **fields) for name in steps]
        if not is_by_rows and x.home != home:
            before.insert(0, Reshard(x.home, home, self.device, x.dtype, shape=x.shape))
        after = Reshard(made.home, self.result.home, self.device, made.dtype, shape=made.shape)
        return [*before, kernel] if made.home == self.result.home else [*before, kernel, after]

    def sliced(self, count: int) -> Self:
        """One of so many slices: some images, or some rows of one."""

        def cut(tensor: Tensor) -> Tensor:
            batch, height, *rest = tensor.shape
            rows = ceil_div(height, ceil_div(count, batch))
            return Tensor((ceil_div(batch, count), rows, *rest), tensor.dtype, tensor.home)

        return self.relocated([cut(self.operands[0]), *self.operands[1:]], [cut(self.result)])


@functools.lru_cache(maxsize=1024)
def _launches(op: Windowed) -> Sequence[Op]:
    """The fastest sharding, with as few slices as fit."""
    x, ways = op.operands[0], list[list[Op]]()
    if x.home and x.shard:
        return op.through(x.home)
    rows = 1 if op.result.shard else math.prod(op.result.shape[:2])
    for count in (1 << power for power in range((rows - 1).bit_length() + 1)):
        part = op.sliced(count)
        homes = usual_shardings(part.operands[0], op.device, op.cores)
        homes = [home for home in homes if part.result_home(home) == op.result.home] or homes
        ways = [part.through(home) for home in homes]
        if fitting := [way for way in ways if all(programs_of(each).fits for each in way)]:
            batch = op.result.shape[0]
            slices = ceil_div(batch, part.result.shape[0]) * ceil_div(
                op.result.shape[1], part.result.shape[1]
            )
            return min(fitting, key=lambda way: sum(timing(each).cycles for each in way)) * slices
    return ways[0]  # the clock says that it does not fit


class _Preparation(StockOp, kw_only=True):
    """The halo, or the `reshard` that brings a row-major input to the cores. It is never stored."""

    has_operand_shape, only_moves = True, True
    of: Windowed
    tiled: bool

    @property
    def published_kind(self) -> str:
        return self.name

    def tensix(self) -> list[ir.Program]:
        (source,), held, op = self.operands, self.result, self.of
        own = min((held.shard or (held.bands, 0))[0] * PAGE, math.prod(held.shape[:3]))
        width, size = held.shape[2], op.pixel_bytes
        pages = ceil_div(own * size, PAGE * PAGE)
        buffers = [
            ir.Buffer(
                "x", "uint8", ceil_div(held.bytes_on_a_core, PAGE * PAGE) if self.tiled else pages
            )
        ]
        if self.name == "halo":
            threads, buffers = self._halo(own), [*buffers, op.halo]
        else:  # narrow pixels lie together, an image row at a time
            together = width if held.shape[-1] < PAGE else 1
            read = pieces.burst("x", source, ceil_div(own, together), together * size)
            threads = pieces.threads([read, ir.Barrier()], [], [])
        cohort = ir.Cohort({core: {} for core in held.shards}, buffers, threads)
        return [ir.Program((PAGE, PAGE), [cohort], synchronises_chip=True)]

    def _halo(self, own: int) -> dict[str, Code]:
        """Each run of pixels is a copy: within the core, or from a neighbour."""
        held, op = self.result, self.of
        width, everything = held.shape[2], math.prod(held.shape[:3])
        real = min(op.halo_pixels * width // op.padded_width, everything)

        def copies(pixels: int, kind: Literal["local", "neighbour"]) -> Code:
            runs = ceil_div(pixels, width)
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
