"""The state of a running program: its tiles, their circular buffers and their threads."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable, Sequence

from tessella.sim._program import Cohort, Instruction, Repeat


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

    def __str__(self) -> str:
        others = len(self.tile.ids) - 1
        alike = f" (or of one of {others} like it)" if others else ""
        return f"the {self.name} of tile {self.tile.ids[0]}{alike}"

    def spend(self, cycles: int, cause: Cause) -> None:
        self.time += cycles
        self.path[cause] += cycles

    def expect_copy(self, done: int, cause: Cause) -> None:
        if done > self.copies_done:
            self.copies_done, self.copies_cause = done, cause
