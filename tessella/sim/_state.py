"""The state of a running program: its tiles, their circular buffers and their threads."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tessella.sim._program import CORE, Cohort, Instruction, Repeat, Signal


class Cause(enum.IntEnum):
    """What a cycle was spent on."""

    COMPUTE = 0
    BROADCAST = 1
    DRAM = 2
    NOC = 3
    EXCHANGE = 4
    SYNC = 5
    LAUNCH = 6
    LINK = 7


@dataclasses.dataclass(slots=True)
class Ring:
    """A circular buffer's pointers, in pages."""

    capacity: int
    front: int = 0
    filled: int = 0
    reserved: int = 0


class Message(NamedTuple):
    arrival: int
    """If its receiver had room in time."""
    duration: int
    """From when the receiver has room, if that is later."""


def _queues() -> dict[str, collections.deque[Any]]:
    return collections.defaultdict(collections.deque)


@dataclasses.dataclass(slots=True, eq=False)
class Tile:
    """One tile, which may stand for others that do the same at the same time."""

    ids: tuple[int, ...]
    cohort: Cohort
    rings: dict[str, Ring]
    threads: list[Thread] = dataclasses.field(default_factory=list)
    semaphores: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    team: Sequence[Tile] = ()
    """What stands for each member of its team."""
    expected: dict[str, collections.deque[int]] = dataclasses.field(default_factory=_queues)
    """For each channel, when the tile had room for each message that it has yet to take."""
    inbox: dict[str, collections.deque[Message]] = dataclasses.field(default_factory=_queues)


@dataclasses.dataclass(slots=True)
class Frame:
    """One entry into a loop."""

    loop: Repeat
    entry: int
    counter: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class JumpBack:
    """The end of a loop's body, in flat code."""

    start: int


@dataclasses.dataclass(frozen=True, slots=True)
class ThreadStep:
    instruction: Instruction | JumpBack
    cycles: int = 0
    """For how long it occupies its thread, waiting aside."""
    cause: Cause = Cause.COMPUTE


@dataclasses.dataclass(slots=True, eq=False)
class Thread:
    number: int
    name: str
    tile: Tile
    code: Sequence[ThreadStep]
    position: int = 0
    frames: list[Frame] = dataclasses.field(default_factory=list)
    time: int = 0
    blocked: bool = False
    finished: bool = False
    path: list[int] = dataclasses.field(default_factory=lambda: [0] * len(Cause))
    """The chain of work that led to `time`, as cycles by cause."""

    inbound_free: int = 0
    outbound_free: int = 0
    copies_done: int = 0
    copies_cause: Cause = Cause.NOC
    deliveries: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    @property
    def line(self) -> str:
        """Where its user wrote its present instruction, if anyone did."""
        lines = self.tile.cohort.lines
        return lines[self.name][self.position] if lines else ""

    def variables(self) -> dict[str, int]:
        """Returns those of its first tile."""
        core, counters = self.tile.ids[0], {f.loop.variable: f.counter for f in self.frames}
        return {CORE.name: core, **self.tile.cohort.arguments[core], **counters}

    def __str__(self) -> str:
        if self.tile.cohort.name:
            return f"{self.name}() on {self.tile.cohort.name}"
        others = len(self.tile.ids) - 1
        alike = f" (or of one of {others} like it)" if others else ""
        return f"the {self.name} of tile {self.tile.ids[0]}{alike}"

    def spend(self, cycles: int, cause: Cause) -> None:
        self.time += cycles
        self.path[cause] += cycles

    def expect_copy(self, done: int, cause: Cause) -> None:
        if done > self.copies_done:
            self.copies_done, self.copies_cause = done, cause


def reached(signal: Signal, sender: Tile, tiles: Sequence[Tile]) -> tuple[Sequence[Tile], int]:
    """Returns the tiles that get a signal, and how many each gets from all that the sender is."""
    team = sender.team
    if signal.to == "chip":
        return tiles, len(sender.ids)
    if signal.to in ("next", "previous"):
        step = 1 if signal.to == "next" else -1
        return [team[(team.index(sender) + step) % len(team)]], 1
    return [team[0]] if signal.to == "leader" else list(dict.fromkeys(team)), team.count(sender)
