"""Collectives over a line or a ring of chips, joined by Ethernet or IPU-Link.

An array is cut into one piece for each chip. In each step a chip passes one piece on, so a link
carries chips - 1 of them in one direction, as the busiest link of a line does. Every chip does the
same at the same time, so one is simulated, and what it sends comes back to it.

On a ring, pieces travel both ways and so only half way round, as in ttnn's ring kernels. If the
chips are even in number, one way is a hop longer, and every other worker takes the opposite one.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from tessella._integers import ceil_div
from tessella.chips._description import Device
from tessella.core._tensor import Home
from tessella.core.programs._building import Code, group_by_share, repeat
from tessella.core.programs._layout import SOURCE, TARGET, deal, l1_set_aside, matrix, tensor_bytes
from tessella.ops.collective._steps import IpuWorker, Piece, RingStep, TensixWorker
from tessella.sim import _program as ir
from tessella.sim._index import Index, Variable

if TYPE_CHECKING:
    from tessella.ops.collective._op import Collective

Kind = Literal["all_gather", "reduce_scatter", "all_reduce", "permute", "all_to_all"]

_CHIP = Variable("chip")
_WORKERS_FOR_A_LINK = 4
"""tt_transformers asks for two Tensix cores in each direction, as `num_workers_per_link`."""

_Steps = list[tuple[int, Callable[[Index], list[RingStep]]]]
"""How often each kind of round is taken, and the steps of the i-th one."""


def result_shape(name: Kind, shape: Sequence[int], axis: int, chips: int) -> tuple[int, ...]:
    sizes = list(shape)
    if name == "all_gather":
        sizes[axis] *= chips
    if name == "reduce_scatter":
        sizes[axis] //= chips
    return tuple(sizes)


def workers_from(first: int, device: Device) -> tuple[int, ...]:
    """Returns the Tensix cores that a collective takes, if that is the first one that is free."""
    links = device._links.count if device._links else 1
    return tuple(range(first, device.num_tiles)[: _WORKERS_FOR_A_LINK * links])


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
        workers = op.workers or workers_from(0, device)
        held = l1_set_aside((tensor, home) for tensor, home in line.arrays if home)
    dealt = list(deal(line.pages, workers).items())
    cohorts, teams = [], list[tuple[int, ...]]()
    for first, (way, steps) in enumerate(ways):
        blocks = {tile: (range(1), part) for tile, part in dealt[first :: len(ways)]}
        for share, alike in group_by_share(blocks, {}, line.pages, page_width=1).items():
            worker = (TensixWorker if device.family == "tensix" else IpuWorker)(
                op.dtype, share.columns, way.step, len(way.hops)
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
        self.hops = {1: op.chips // 2, -1: (op.chips - 1) // 2} if op.is_ring else {1: op.chips - 1}
        """How far pieces travel on each side."""
        target = matrix(TARGET, op.results[0].shape, op.dtype, op.target)
        self.pages = min(math.prod(end.pages(self.page_shape)) for end in (source, target))
        if name == "all_reduce":
            self.pages = ceil_div(self.pages, self.chips)
        if name == "all_to_all":
            sizes = result_shape("reduce_scatter", op.shape, op.axis, op.chips)
            # An untiled call adds an axis of one, whose padding would not be sent.
            piece = tuple(size for size in sizes if size != 1) or (1,)
            self.pages = math.prod(matrix(SOURCE, piece, op.dtype).pages(self.page_shape))
        reduces = name in ("reduce_scatter", "all_reduce")
        gathers = name in ("all_gather", "all_reduce", "all_to_all")
        self.source = self._pieces(source, self.chips if reduces or name == "all_to_all" else 1)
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

    def _ahead(self, tensor: ir.PagedArray, piece: Index = 0, places: int = 1) -> Piece:
        """Returns that piece on the chip so many places on."""
        chip = (_CHIP + places * self.step % self.simulated) % self.simulated
        return tensor, chip * (tensor.groups // self.simulated) + piece

    def _chip_at(self, places: Index, side: int = 1) -> Index:
        return (_CHIP + places * (side * self.step % self.chips)) % self.chips

    def launches(self) -> list[_Steps]:
        match self.request.name:
            case "all_gather":
                return [self.all_gather(self.source)]
            case "reduce_scatter":
                return [self.reduce_scatter(self.target)]
            case "all_reduce":
                return [self.reduce_scatter(self.sums), self.all_gather(self.sums)]
            case "permute":
                return [self.permute()]
            case "all_to_all":
                return [self.all_to_all()]

    def _rounds(
        self,
        first: Callable[[int], RingStep],
        passed_on: Callable[[Index, int], RingStep],
        last: RingStep,
    ) -> _Steps:
        """Each side sends its first piece, and passes on all that arrive but the last."""
        both, most = min(self.hops.values()) - 1, self.hops[1] - 1
        return [
            (1, lambda _: [first(side) for side in self.hops]),
            (both, lambda i: [passed_on(i, side) for side in self.hops]),
            (most - both, lambda i: [passed_on(i + both, 1)]),
            (1, lambda _: [last]),
        ]

    def all_gather(self, source: ir.PagedArray) -> _Steps:
        def first(side: int) -> RingStep:
            here = self._own(self.target, _CHIP) if side == 1 else None
            there = self._ahead(self.target, _CHIP, side)
            return RingStep([self._own(source)], here, there, side=side)

        def passed_on(i: Index, side: int) -> RingStep:
            piece = self._chip_at(i + 1, -side)
            there = self._ahead(self.target, piece, side)
            return RingStep([self._own(self.target, piece)], there=there, waits=[side], side=side)

        return self._rounds(first, passed_on, RingStep([], waits=list(self.hops)))

    def reduce_scatter(self, target: ir.PagedArray) -> _Steps:
        slots = {1: 0, -1: self.hops[1]}  # where each side's partial sums start

        def term(sent: Index, side: int) -> Piece:
            """Returns this chip's part of the sum that is sent after so many others."""
            places = sent * (self.chips - 1) + self.hops[side]  # one fewer each time
            return self._own(self.source, self._chip_at(places, side))

        def first(side: int) -> RingStep:
            there = self._ahead(self.partial, slots[side], side)
            return RingStep([term(0, side)], there=there, side=side)

        def passed_on(i: Index, side: int) -> RingStep:
            terms = [term(i + 1, side), self._own(self.partial, i + slots[side])]
            there = self._ahead(self.partial, i + slots[side] + 1, side)
            return RingStep(terms, there=there, waits=[side], side=side)

        sums = (self._own(self.partial, slots[side] + n - 1) for side, n in self.hops.items())
        terms = [self._own(self.source, _CHIP), *sums]
        last = RingStep(terms, here=self._own(target), waits=list(self.hops))
        return self._rounds(first, passed_on, last)

    def permute(self) -> _Steps:
        """Each further link of the longest route is a signal, with its latency."""
        op, there = self.request, self._ahead(self.target)
        sent = RingStep([self._own(self.source)], there=there, hops=op.load)
        return [
            (1, lambda _: [sent]),
            (op.hops - 1, lambda _: [RingStep([], there=there)]),
            (op.hops, lambda _: [RingStep([], waits=[1])]),
        ]

    def all_to_all(self) -> _Steps:
        """Each piece goes straight to its chip, and the links on its way forward it.

        The hops add up to what the middle link of a line carries in one direction, and to what a
        link of a ring carries in both.
        """
        kept = RingStep([self._own(self.source, _CHIP)], here=self._own(self.target, _CHIP))
        sent = [
            RingStep(
                [self._own(self.source, self._chip_at(places))],
                there=self._ahead(self.target, _CHIP, places),
                hops=min(places, self.chips - places),
            )
            for places in range(1, self.chips)
        ]
        farthest = RingStep([], waits=[1])
        return [(1, lambda _: [*sent, kept]), (self.hops[1], lambda _: [farthest])]


def _repeated(
    count: int, steps: Callable[[Index], list[RingStep]], code: Callable[[RingStep], Code]
) -> Code:
    return repeat("step", count, lambda i: [each for step in steps(i) for each in code(step)])
