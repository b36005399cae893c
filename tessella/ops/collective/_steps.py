"""What one tile does in a step of a collective, on its own columns of each piece."""

import functools
import operator
from collections.abc import Sequence

from tessella._frozen import Frozen
from tessella.core.programs._building import FIRST_COLUMN, Code, in_chunks
from tessella.core.programs._rings import BLOCK, emptied, fetch, filled, ring, whole
from tessella.numerics._expression import Extent, operand
from tessella.sim import _program as ir
from tessella.sim._index import Index

_ARRIVED = {1: "piece arrived", -1: "piece came back"}
"""The semaphore of each side."""

Piece = tuple[ir.PagedArray, Index]
"""A band of a tensor."""


class RingStep(Frozen):
    """Adds up what it reads, and writes the sum here, on another chip, or both."""

    reads: Sequence[Piece]
    here: Piece | None = None
    there: Piece | None = None
    waits: Sequence[int] = ()
    """The sides whose pieces it needs."""
    side: int = 1
    """Whether it sends in the worker's own direction, or with -1 in the other."""
    hops: int = 1
    """The links that its piece crosses. This chip's link forwards as many of other chips'."""


def _window(piece: Piece, first: Index, pages: int) -> ir.Window:
    return ir.Window(*piece, FIRST_COLUMN + first, 1, pages)


def _arrival(step: RingStep) -> Code:
    """The two sides' pieces travel at the same time, so only the first pays the latency."""
    return [ir.Await(_ARRIVED[side], 1, "link" if side == 1 else "self") for side in step.waits]


def _departure(step: RingStep) -> Code:
    signal = ir.Signal(_ARRIVED[step.side], "next" if step.side == 1 else "previous")
    return [signal] if step.there else []


def _writes(step: RingStep, source: ir.Span, first: Index, way: int) -> Code:
    ends = [(step.here, 0), *[(step.there, way * step.side)] * step.hops]
    return [ir.Transfer(source, _window(p, first, source.pages), link) for p, link in ends if p]


def _addition(terms: Sequence[ir.Span], total: ir.Span) -> ir.Compute:
    values = [operand(span.buffer.name, Extent.FULL, span.buffer.dtype) for span in terms]
    added = functools.reduce(operator.add, values)
    return ir.Compute(
        tuple(zip(values, terms, strict=True)), ((added, total),), columns=total.pages
    )


class TensixWorker:
    def __init__(self, dtype: str, pages: int, way: int, sides: int) -> None:
        self.pages, self.way = pages, way
        names = ("copy", "ours", *("theirs", "other side's")[:sides], "sum")
        self.buffers = [ring(name, dtype, 2 * BLOCK) for name in names]
        self.copy, *self.terms, self.total = self.buffers
        self.threads = {"reader": self._read, "compute thread": self._add, "writer": self._write}

    def _read(self, step: RingStep) -> Code:
        rings = self.terms[: len(step.reads)] if len(step.reads) > 1 else [self.copy]

        def read_block(block: Index, pages: int) -> Code:
            windows = (_window(piece, block * BLOCK, pages) for piece in step.reads)
            return fetch(list(zip(windows, rings, strict=True)))

        pages = self.pages if step.reads else 0
        return _arrival(step) + in_chunks("block", pages, BLOCK, read_block)

    def _add(self, step: RingStep) -> Code:
        terms = self.terms[: len(step.reads)]

        def add_block(block: Index, pages: int) -> Code:
            add = _addition([whole(each, pages) for each in terms], whole(self.total, pages))
            return emptied(terms, pages, filled([self.total], pages, [add]))

        if len(step.reads) < 2:
            return []
        return [ir.Configure(), *in_chunks("block", self.pages, BLOCK, add_block)]

    def _write(self, step: RingStep) -> Code:
        source = self.total if len(step.reads) > 1 else self.copy

        def write_block(block: Index, pages: int) -> Code:
            writes = _writes(step, whole(source, pages), block * BLOCK, self.way)
            return emptied([source], pages, [*writes, ir.Barrier()])

        pages = self.pages if step.reads else 0
        return in_chunks("block", pages, BLOCK, write_block) + _departure(step)


class IpuWorker:
    def __init__(self, dtype: str, pages: int, way: int, sides: int) -> None:
        self.way = way
        names = ("ours", *("theirs", "other side's")[:sides])
        self.buffers = [ir.Buffer(name, dtype, pages) for name in names]
        self.spans = [ir.Span(buffer, 0, pages) for buffer in self.buffers]
        self.threads = {"supervisor": self._superstep}

    def _superstep(self, step: RingStep) -> Code:
        if not step.reads:
            return _arrival(step) + _departure(step)
        reads = zip(step.reads, self.spans, strict=False)
        return [
            *_arrival(step),
            ir.Sync(),
            *(ir.Transfer(_window(piece, 0, span.pages), span) for piece, span in reads),
            ir.Barrier(),
            *(
                [_addition(self.spans[: len(step.reads)], self.spans[0])]
                if len(step.reads) > 1
                else []
            ),
            ir.Sync(),
            *_writes(step, self.spans[0], 0, self.way),
            ir.Barrier(),
            *_departure(step),
        ]
