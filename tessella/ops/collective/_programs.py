"""Collectives over a line or a ring of chips, joined by Ethernet or IPU-Link.

An array is cut into one piece for each chip. In each step a chip passes one piece on, so a link
carries chips - 1 of them in one direction, as the busiest link of a line does. Every chip does the
same at the same time, so one is simulated, and what it sends comes back to it.

On a ring, every other worker passes its columns the opposite way round.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from tessella._integers import ceil_div
from tessella.core._tensor import Home
from tessella.core.programs._building import Code, group_by_share, repeat
from tessella.core.programs._layout import SOURCE, TARGET, deal, l1_set_aside, matrix, tensor_bytes
from tessella.ops.collective._steps import IpuWorker, Piece, RingStep, TensixWorker
from tessella.sim import _program as ir
from tessella.sim._index import Index, Variable

if TYPE_CHECKING:
    from tessella.ops.collective._op import Collective

Kind = Literal["all_gather", "reduce_scatter", "all_reduce", "permute"]

_CHIP = Variable("chip")
_WORKERS_FOR_A_LINK = 8
"""Tensix cores, about as many as tt-metal's collectives use."""

_Steps = list[tuple[int, Callable[[Index], RingStep]]]
"""How often each kind of step is taken, and what the i-th one is."""


def result_shape(name: Kind, shape: Sequence[int], axis: int, chips: int) -> tuple[int, ...]:
    sizes = list(shape)
    if name == "all_gather":
        sizes[axis] *= chips
    if name == "reduce_scatter":
        sizes[axis] //= chips
    return tuple(sizes)


def collective_programs(op: Collective, simulated: int = 1) -> list[ir.Program]:
    """With `simulated` equal to the op's chips, they run the whole line, on real data.

    `SOURCE` and `TARGET` then have a band for each piece of each chip.
    """
    ways = [_Line(op, simulated, step) for step in ((1, -1) if op.is_ring else (1,))]
    launches = zip(*(way.launches() for way in ways), strict=True)
    return [_program(list(zip(ways, steps, strict=True))) for steps in launches]


def _program(ways: Sequence[tuple[_Line, _Steps]]) -> ir.Program:
    line = ways[0][0]
    op, page_shape, device = line.request, line.page_shape, line.request.device
    tiles, chips = device.num_tiles, range(line.simulated)
    outside = sum(tensor_bytes(t, page_shape) for t, home in line.arrays if not home)
    workers: Sequence[int] = range(tiles)
    held = [ir.Buffer("plain arrays", "uint8", ceil_div(outside, tiles))]
    if device.family == "tensix":
        links = device._links.count if device._links else 1
        workers = op.workers or workers[: _WORKERS_FOR_A_LINK * links]
        held = l1_set_aside((tensor, home) for tensor, home in line.arrays if home)
    dealt = list(deal(line.pages, workers).items())
    cohorts, teams = [], list[tuple[int, ...]]()
    for first, (way, steps) in enumerate(ways):
        blocks = {tile: (range(1), part) for tile, part in dealt[first :: len(ways)]}
        for share, alike in group_by_share(blocks, {}, line.pages, page_width=1).items():
            worker = (TensixWorker if device.family == "tensix" else IpuWorker)(
                op.dtype, share.columns, way.step
            )
            threads = {
                name: [each for count, step in steps for each in _repeated(count, step, code)]
                for name, code in worker.threads.items()
            }
            if op.has_barrier:
                threads["writer"][:0] = ir.Signal("ready", "next"), ir.Await("ready", 1, "barrier")
            arguments = {
                chip * tiles + tile: own | {_CHIP.name: chip}
                for chip in chips
                for tile, own in alike.items()
            }
            cohorts.append(ir.Cohort(arguments, [*held, *worker.buffers], threads))
        teams += [tuple(chip * tiles + tile for chip in chips[:: way.step]) for tile in blocks]
    return ir.Program(page_shape, cohorts, True, outside * (device.family == "tensix"), teams)


class _Line:
    def __init__(self, op: Collective, simulated: int, step: int) -> None:
        """`step` leads to the next chip."""
        self.request, self.simulated, self.chips, self.step = op, simulated, op.chips, step
        device, name = op.device, op.name
        self.page_shape = device._page_shape
        source = matrix(SOURCE, op.shape, op.dtype, op.source)
        shape = result_shape(name, op.shape, op.axis, op.chips)
        target = matrix(TARGET, shape, op.dtype, op.target)
        self.pages = min(math.prod(end.pages(self.page_shape)) for end in (source, target))
        if name == "all_reduce":
            self.pages = ceil_div(self.pages, self.chips)
        reduces = name in ("reduce_scatter", "all_reduce")
        gathers = name in ("all_gather", "all_reduce")
        self.source = self._pieces(source, self.chips if reduces else 1)
        self.target = self._pieces(target, self.chips if gathers else 1)
        scratch = matrix("partial sums", (1,), op.dtype)
        self.partial = self._pieces(scratch, self.chips - 1)
        self.sums = self._pieces(dataclasses.replace(scratch, name="sums"), 1)
        self.arrays: list[tuple[ir.PagedArray, Home | None]] = [
            (source, op.source),
            (target, op.target),
            *([(self.partial, None)] if reduces else []),
        ]

    def _pieces(self, tensor: ir.PagedArray, pieces: int) -> ir.PagedArray:
        height, width = self.page_shape
        groups = self.simulated * pieces
        return dataclasses.replace(tensor, groups=groups, rows=height, width=self.pages * width)

    def _own(self, tensor: ir.PagedArray, piece: Index = 0) -> Piece:
        return tensor, _CHIP * (tensor.groups // self.simulated) + piece

    def _next(self, tensor: ir.PagedArray, piece: Index = 0) -> Piece:
        chip = (_CHIP + self.step % self.simulated) % self.simulated
        return tensor, chip * (tensor.groups // self.simulated) + piece

    def _behind(self, places: Index) -> Index:
        return (_CHIP + places * (-self.step % self.chips)) % self.chips

    def launches(self) -> list[_Steps]:
        return {
            "all_gather": [self.all_gather(self.source)],
            "reduce_scatter": [self.reduce_scatter(self.target)],
            "all_reduce": [self.reduce_scatter(self.sums), self.all_gather(self.sums)],
            "permute": [self.permute()],
        }[self.request.name]

    def all_gather(self, source: ir.PagedArray) -> _Steps:
        def passed_on(i: Index) -> RingStep:
            piece = self._behind(i + 1)
            return RingStep([self._own(self.target, piece)], there=self._next(self.target, piece))

        ends = self._own(self.target, _CHIP), self._next(self.target, _CHIP)
        return [
            (1, lambda _: RingStep([self._own(source)], *ends, waits=False)),
            (self.chips - 2, passed_on),
            (1, lambda _: RingStep([])),
        ]

    def reduce_scatter(self, target: ir.PagedArray) -> _Steps:
        def terms(i: Index) -> list[Piece]:
            return [self._own(self.partial, i), self._own(self.source, self._behind(i + 2))]

        first = self._own(self.source, self._behind(1))
        return [
            (1, lambda _: RingStep([first], there=self._next(self.partial), waits=False)),
            (self.chips - 2, lambda i: RingStep(terms(i), there=self._next(self.partial, i + 1))),
            (1, lambda _: RingStep(terms(self.chips - 2), here=self._own(target))),
        ]

    def permute(self) -> _Steps:
        step = RingStep([self._own(self.source)], there=self._next(self.target), waits=False)
        return [(1, lambda _: step), (1, lambda _: RingStep([]))]


def _repeated(
    count: int, step: Callable[[Index], RingStep], code: Callable[[RingStep], Code]
) -> Code:
    return repeat("step", count, lambda i: code(step(i)))
