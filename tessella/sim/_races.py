"""Finds two uses of a page, one of them a write, of which neither happens before the other.

A copy uses its pages from when it starts until it is awaited. The two ends of a circular buffer and
of a channel count as pages too, so two threads that share an end race. If a run has no race, then
every schedule pairs the same waits with the same releases, and so has none either.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from tessella.errors import RaceError, TileMemoryError
from tessella.sim import _program as ir
from tessella.sim._clocks import Clocks, Semaphore
from tessella.sim._places import Effect, Places, Region, Space
from tessella.sim._state import Thread, Tile

_COPIES = ir.Transfer | ir.Multicast | ir.Send | ir.Burst
_BACK, _FRONT = -1, -2
"""The numbers that a buffer's or a channel's ends have among its pages."""


@dataclasses.dataclass(slots=True, eq=False)
class _Use:
    thread: Thread
    line: str
    end: float
    """On its thread's own clock. It is infinite until a copy is awaited."""


@dataclasses.dataclass(slots=True)
class _Uses:
    """Of one space, by page. The reads are those since the write."""

    writes: dict[int, _Use] = dataclasses.field(default_factory=dict)
    reads: dict[int, list[_Use]] = dataclasses.field(default_factory=dict)


class RaceDetector:
    def __init__(
        self, tiles: Sequence[Tile], places: Places, distrusted: Collection[Semaphore]
    ) -> None:
        self.clocks, self._places = Clocks(tiles, distrusted), places
        self._names = {t.ids[0]: t.cohort.name or f"tile {t.ids[0]}" for t in tiles}
        self._buffers = {Space(b.name, t.ids[0]) for t in tiles for b in t.cohort.buffers}
        self._uses: dict[Space, _Uses] = collections.defaultdict(_Uses)
        self._copies: dict[Thread, dict[int, list[_Use]]] = collections.defaultdict(dict)

    def perform(self, thread: Thread, instruction: ir.Instruction, effect: Effect) -> None:
        self.clocks.acquire(thread, instruction)
        now = int(self.clocks.known[thread.number, thread.number])
        if isinstance(instruction, ir.Barrier):
            copies = self._copies[thread]
            for handle in [instruction.handle] if instruction.handle else list(copies):
                for each in copies.pop(handle, ()):
                    each.end = now
            return
        at_once = use = _Use(thread, thread.line, now)
        if isinstance(instruction, _COPIES) and effect.reads:
            use = _Use(thread, thread.line, math.inf)
            self._copies[thread].setdefault(getattr(instruction, "handle", 0), []).append(use)
        for region, moves in _ends(thread, instruction):
            self._note(at_once, region, writes=moves)
        for region in effect.reads:
            self._note(use, region, writes=False)
        for region in [] if _is_posted(instruction) else effect.writes:
            self._note(use, region, writes=True)
        self.clocks.release(thread, instruction)

    def finish(self) -> None:
        for copies in self._copies.values():
            for use, *_ in copies.values():
                raise TileMemoryError(f"{_named(use)} starts a copy that it never waits for")

    def _note(self, use: _Use, region: Region, *, writes: bool) -> None:
        space = region.space
        if space.tile is not None and not space.is_channel and space not in self._buffers:
            return  # it is in Dst
        uses, known = self._uses[space], self.clocks.known[use.thread.number]
        earlier: set[_Use] = {use}
        for page in region.pages:
            write, reads = uses.writes.get(page), uses.reads.get(page, ())
            for other in (write, *reads) if writes else (write,):
                if other and other not in earlier:
                    if other.end > known[other.thread.number]:
                        first = (other, other is write), (use, writes)
                        raise RaceError(self._described(space, page, *first))
                    earlier.add(other)
            if writes:
                uses.writes[page] = use
                uses.reads.pop(page, None)
            else:
                uses.reads.setdefault(page, []).append(use)

    def _described(self, space: Space, page: int, *uses: tuple[_Use, bool]) -> str:
        if space.tile is None:
            where = f"page {divmod(page, self._places.columns[space.name])} of {space.name}"
        else:
            part = {_BACK: "the sending end", _FRONT: "the receiving end"}.get(page, f"page {page}")
            where = f"{part} of {space.name} on {self._names[space.tile]}"
        verbs = ("reads", "writes") if page >= 0 else ("uses", "uses")
        (first, _), (second, _) = uses
        lines = [f"{_named(use)} {verbs[writes]} it" for use, writes in uses]
        if first.thread is second.thread:
            lines[0] += ", in a copy that has not been awaited"
        return "\n  ".join([f"race on {where}: nothing says which of these comes first", *lines])


def _named(use: _Use) -> str:
    return f"{use.line}: " * bool(use.line) + str(use.thread)


def _is_posted(instruction: ir.Instruction) -> bool:
    """Returns whether it sends a message that its receivers wait for by themselves."""
    target = instruction.target if isinstance(instruction, ir.Burst) else None
    return isinstance(target, ir.Channel) and not target.is_announced


def _ends(thread: Thread, instruction: ir.Instruction) -> Iterator[tuple[Region, bool]]:
    """Yields each end that it uses, and whether it moves that."""
    core = thread.tile.ids[0]
    match instruction:
        case ir.Reserve(buffer) | ir.Push(buffer):
            yield Region(Space(buffer.name, core), [_BACK]), isinstance(instruction, ir.Push)
        case ir.Wait(buffer) | ir.Pop(buffer):
            yield Region(Space(buffer.name, core), [_FRONT]), isinstance(instruction, ir.Pop)
        case ir.Receive(name) | ir.Expect(name):
            yield Region(Space(name, core, is_channel=True), [_FRONT]), True
        case ir.Await(name):
            yield Region(Space(f"semaphore {name}", core, is_channel=True), [_FRONT]), True
        case ir.Burst(target=ir.Channel(name, receivers)):
            for receiver in receivers.listed(thread.variables()):
                yield Region(Space(name, receiver, is_channel=True), [_BACK]), True
