"""The launches of one convolution or pool on Tensix, and what they take of L1.

The input goes to its shards, and stays there beside the halo and the result. One that is too large
for that is taken in slices. Each goes to L1 and back, and their results are joined in DRAM.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._tensor import Home, Tensor
from tessella.core._timing import cycles_of
from tessella.core._ttnn_text import shard_layout
from tessella.ops.conv._halo import Preparation
from tessella.ops.conv._shards import WIDTH, Cut, is_same_place
from tessella.ops.copy._op import Copy
from tessella.ops.reshard._op import Reshard

if TYPE_CHECKING:
    from tessella.ops.conv._windows import Windowed

_MOST_JOINED = 47
"""ttnn concatenates more arrays than this in groups."""


class Slice(NamedTuple):
    first: int
    """The input's pixel at which it starts."""
    op: Windowed


class Run(Frozen, eq=False, kw_only=True):
    kernel: Windowed
    """That of the largest slice, if there are several."""
    source: Home
    moves_input: bool
    slices: Sequence[Slice] = ()
    launches: Sequence[Op]
    temporaries: Sequence[int]
    buffer_bytes: int

    def fits_beside(self, op: Windowed) -> bool:
        return (
            _held_bytes(op) + sum(self.temporaries) + self.buffer_bytes <= op.device._usable_memory
        )

    @property
    def cycles(self) -> float:
        return sum(map(cycles_of, self.launches))


@functools.lru_cache(maxsize=1024)
def run_of(op: Windowed) -> Run:
    """Returns the fastest run that fits. If none does, the clock will say so."""
    x = op.operands[0]
    if x.home and x.shard and op.cut in (None, op.cut_at(x.home)):
        return _whole(op, op.cut_at(x.home), x.home)
    runs = [run_with(op, cut) for cut in ([op.cut] if op.cut else op.cuts())]
    fitting = [run for run in runs if run.fits_beside(op)]
    return min(fitting, key=lambda run: run.cycles) if len(fitting) > 1 else (fitting or runs)[0]


@functools.lru_cache(maxsize=1024)
def run_with(op: Windowed, cut: Cut) -> Run:
    """Returns the run for that cut, in as few slices as fit."""
    homes = [op.source_home(cut)]
    if (made := op.result.home) and made.shard:  # the input goes to the result's rows of cores
        homes.insert(0, op.source_home(cut, len(made.cores) // made.across))
        homes = (
            homes if is_same_place(op.result_home(homes[0], cut), made, cut.layout) else homes[1:]
        )
    whole = _whole(op, cut, homes[0])
    if whole.fits_beside(op) or op.result.shard or op.operands[0].shard:
        return whole
    # Slices share their shards, and width shards must be as high as their array.
    slicings = (each for each in _slicings(op) if cut.layout != WIDTH or _are_alike(each))
    runs = (_sliced(op, cut, slices) for slices in slicings)
    return next((run for run in runs if run.fits_beside(op)), whole)


def _held_bytes(op: Windowed) -> int:
    return sum(x.bytes_on_a_core for x in (*op.operands, op.result))


def _whole(op: Windowed, cut: Cut, home: Home, like: Windowed | None = None) -> Run:
    """`like` is the kernel whose blocks it takes, if it does not choose its own."""
    (x, *others), y, is_tiled = op.operands, op.result, not op.reads_rows(0)
    there = op.result_home(home, cut)
    made = y.at(there)
    kernel = dataclasses.replace(like or op, is_haloed=True, cut=cut, padding=op.padding)
    kernel = kernel.relocated([x.at(None), *others], [made])

    def preparation(name: str, kernel: Windowed) -> Preparation:
        arrays = {"operands": (x,), "result": x.at(home)}
        return op.launching(Preparation, name=name, of=kernel, tiled=is_tiled, **arrays)

    moves_input = x.home != home or shard_layout(home) != cut.layout
    moves_result = not is_same_place(there, y.home, cut.layout)
    temporaries = [kernel.halo_bytes]
    if moves_input:
        temporaries.insert(0, preparation("reshard", kernel).shard_bytes)
    if moves_result:
        temporaries.append(made.bytes_on_a_core)
    kernel = kernel.fitted(op.device._usable_memory - _held_bytes(op) - sum(temporaries))

    launches: list[Op] = [halo := preparation("halo", kernel), kernel]
    if moves_input:
        by_pages = Reshard(x.home, home, op.device, x.dtype, shape=x.shape)
        launches.insert(0, by_pages if is_tiled else preparation("reshard", kernel))
    if moves_result:
        launches.append(Reshard(there, y.home, op.device, y.dtype, shape=y.shape))
    return Run(
        kernel=kernel,
        source=home,
        moves_input=moves_input,
        launches=launches,
        temporaries=temporaries,
        buffer_bytes=max(halo.buffer_bytes(), kernel.kernel_buffer_bytes()),
    )


def _slicings(op: Windowed) -> Iterator[list[Slice]]:
    """Yields ever smaller slices: of whole images, and then of the rows of each.

    An image of one row, as a sound is, is cut into columns, unless the host has joined its pixels.
    """
    (batch, height, width, _), made = op.operands[0].shape, op.result.shape
    # Slices that are whole pages need no untilizing.
    step = PAGE // math.gcd(PAGE, height * width, made[1] * made[2])
    images = functools.cache(lambda count: op.part(count, 0, height, made[1], op.sides(0)))
    sizes = (ceil_div(batch, count) for count in _counts(batch))
    for size in dict.fromkeys(n // step * step or n for n in sizes):
        yield [
            Slice(
                first * height * width,
                images(min(size, batch - first)),
            )
            for first in range(0, batch, size)
        ]
    axis = int(height == made[1] == 1 and not op.has_padded_pixels)
    most = max(op.reach[axis], op.sides(axis)[0])  # a transposed convolution takes no more padding
    lines = made[1 + axis]
    for size in dict.fromkeys(ceil_div(lines, count) for count in _counts(lines)):
        firsts = range(0, lines, size)
        parts = [_lines(op, axis, first, min(first + size, lines)) for first in firsts]
        if all(part.shape[1 + axis] > 0 and part.sides(axis)[0] <= most for _, part in parts):
            starts = range(0, batch * height * width, height * width)
            yield [Slice(start + first, part) for start in starts for first, part in parts]


def _are_alike(slices: list[Slice]) -> bool:
    return len({(each.op.operands[0].bands, each.op.result.bands) for each in slices}) == 1


def _counts(most: int) -> list[int]:
    """Returns 2, 3, 4, 6, 8 and so on, up to the most."""
    counts = (n << power for power in range(most.bit_length()) for n in (2, 3))
    return [*(count for count in counts if count < most), *([most] if most > 1 else [])]


def _lines(op: Windowed, axis: int, first: int, end: int) -> Slice:
    """Returns the slice of the first image that gives those rows, or columns, of the result."""
    shape, gap = op.operands[0].shape, op.input_dilation[axis]
    low = first * op.stride[axis] - op.sides(axis)[0]
    high = (end - 1) * op.stride[axis] - op.sides(axis)[0] + op.reach[axis]
    start, last = max(ceil_div(low, gap), 0), min(high // gap, shape[1 + axis] - 1)
    part = op.part(1, axis, last + 1 - start, end - first, (start * gap - low, high - last * gap))
    return Slice(start * math.prod(shape[2 + axis : 3]), part)


def _sliced(op: Windowed, cut: Cut, slices: list[Slice]) -> Run:
    """All slices have the shards and the blocks of the largest."""
    parts = list(dict.fromkeys(each.op for each in slices))
    largest = max(parts, key=lambda part: (part.result.size, part.operands[0].size))
    home = largest.source_home(cut)
    down, bands = len(home.cores) // home.across, max(part.operands[0].bands for part in parts)
    home = dataclasses.replace(home, shard=(ceil_div(bands, down), cut.pages))
    kernel = _whole(largest, cut, home).kernel
    runs = {part: _whole(part, cut, home, kernel) for part in parts}
    launches = [
        launch for each in slices for launch in (*_taken(op, each), *runs[each.op].launches)
    ]
    temporaries = list(map(max, zip(*(run.temporaries for run in runs.values()), strict=True)))
    x = largest.operands[0]
    if x.dtype in BLOCK_FLOATS and any(each.first % PAGE for each in slices):
        # Such a slice has been untilized, and stays bfloat16.
        temporaries[0] = dataclasses.replace(x, dtype="bfloat16").at(home).bytes_on_a_core
    return Run(
        kernel=kernel,
        source=home,
        moves_input=True,
        slices=slices,
        launches=[*launches, *_joined(op, slices)],
        temporaries=temporaries,
        buffer_bytes=max(run.buffer_bytes for run in runs.values()),
    )


def _copy(op: Windowed, name: str, x: Tensor, y: Tensor) -> Op:
    return op.launching(Copy, name=name, operands=(x,), result=y)


def _taken(op: Windowed, piece: Slice) -> list[Op]:
    """ttnn untilizes all of an array to take a slice that starts inside a page."""
    whole, part = op.operands[0], piece.op.operands[0]
    if op.reads_rows(0):
        count = op.pixels_in_a_row
        part = Tensor((math.prod(part.shape[:3]) // count, count * op.channels), part.dtype)
    copy = _copy(op, "copy", part.at(whole.home), part)
    if op.reads_rows(0) or not piece.first % PAGE:
        return [copy]
    return [_copy(op, "untilize", whole, whole.at(None)), copy, _copy(op, "tilize", part, part)]


def _joined(op: Windowed, slices: list[Slice]) -> list[Op]:
    y, parts = op.result, [each.op.result for each in slices]
    is_by_rows = any(math.prod(part.shape[:3]) % PAGE for part in parts)
    joins = [_copy(op, "concat", y.at(None), y.at(None) if is_by_rows else y)]
    if len(parts) > _MOST_JOINED:  # each element is then copied twice
        count = ceil_div(len(parts), _MOST_JOINED)
        some = Tensor((ceil_div(y.bands, count) * PAGE, y.shape[-1]), y.dtype)
        joins = [_copy(op, "concat", some, some)] * (2 * count)
    if not is_by_rows:
        return joins
    rows = [_copy(op, "untilize", part, part) for part in parts]
    return [*rows, *joins, _copy(op, "tilize", y.at(None), y)]
