"""Follows each page's value through a run, without computing it.

A program has no control flow that depends on data. So if it has no race, each page that it writes
is the same function of its inputs in every schedule. Values are numbered: first the inputs' pages,
and then those of each evaluation.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tessella.errors import TileMemoryError
from tessella.sim import _program as ir
from tessella.sim._index import resolve
from tessella.sim._places import Effect, Region, Space
from tessella.sim._state import Thread


class Evaluation(NamedTuple):
    function: Callable[..., Any]
    number: int
    sources: Sequence[Sequence[int]]
    made: range


class Provenance:
    def __init__(self, inputs: Sequence[ir.PagedArray], page_shape: tuple[int, int]) -> None:
        self._values: dict[Space, dict[int, int]] = collections.defaultdict(dict)
        self._page_shape, self.count = page_shape, 0
        for tensor in inputs:
            pages = self._new(math.prod(tensor.pages(page_shape)))
            self._values[Space(tensor.name)] = dict(enumerate(pages))
        self.given = self.count
        self.evaluations: list[Evaluation] = []
        self.last_writes: dict[str, str] = {}
        """The line of one write to each tensor."""
        self.fault = ""
        """The first read of unwritten memory. It may turn out to be half of a race."""

    def perform(self, thread: Thread, instruction: ir.Instruction, effect: Effect) -> None:
        if isinstance(instruction, ir.Pop):
            ring = thread.tile.rings[instruction.buffer.name]
            held = self._values[Space(instruction.buffer.name, thread.tile.ids[0])]
            for page in range(ring.front, ring.front + instruction.pages):
                held.pop(page % ring.capacity, None)
        if not effect.writes:
            return
        sources = [self._read(thread, region) for region in effect.reads]
        values: Sequence[int]
        if isinstance(instruction, ir.Evaluate) and instruction.function:
            number = int(resolve(instruction.number, thread.variables()))
            values = self._new(len(effect.writes[0].pages))
            self.evaluations.append(Evaluation(instruction.function, number, sources, values))
        else:
            (values,) = sources
        for space, pages in effect.writes:
            self._values[space].update(zip(pages, values, strict=True))
            if space.tile is None:
                self.last_writes[space.name] = thread.line

    def written(self, tensor: ir.PagedArray) -> Mapping[int, int]:
        """Returns the value of each of its pages that has one."""
        return self._values[Space(tensor.name)]

    def result(self, tensor: ir.PagedArray) -> list[int]:
        (bands, columns), values = tensor.pages(self._page_shape), self.written(tensor)
        if missing := [page for page in range(bands * columns) if page not in values]:
            line = self.last_writes.get(tensor.name)
            raise TileMemoryError(
                f"{len(missing):,} of the {bands * columns:,} pages of the result {tensor.name} "
                f"are left unwritten, such as page {divmod(missing[0], columns)}"
                + (f"; others are written at {line}" if line else "")
            )
        return [values[page] for page in range(bands * columns)]

    def _new(self, pages: int) -> range:
        self.count += pages
        return range(self.count - pages, self.count)

    def _read(self, thread: Thread, region: Region) -> list[int]:
        held = self._values[region.space]
        values = [held.get(page, -1) for page in region.pages]
        if -1 in values and not self.fault:
            who = f"{thread.line}: " * bool(thread.line) + str(thread)
            self.fault = f"{who} reads a page of {region.space.name} that is unwritten"
        return values
