"""Vector clocks: what each thread knows to have happened, whatever the schedule.

A thread learns only from what it waits for. Pages of a circular buffer, the messages of a channel
and a sync pair their waits with one release each, in every schedule. A semaphore may have several
senders, and its signals pair up with its waits only if no later signal could have overtaken one
that a wait has taken. Otherwise it is *ambiguous*, and orders nothing.
"""

import collections
from collections.abc import Collection, Sequence

import numpy as np

from tessella.sim import _program as ir
from tessella.sim._state import Thread, Tile, reached

Semaphore = tuple[int, str]
"""A tile, and the semaphore's name there."""
Clock = np.ndarray


class _Releases:
    """The clocks that came with a count, such as that of the pages which have been pushed."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[int, Clock]] = collections.deque()
        self._count = self.passed = 0

    def add(self, count: int, clock: Clock) -> None:
        self._queue.append((self._count, clock))
        self._count += count

    def acquire(self, count: int, clock: Clock) -> None:
        """Teaches the clock all that came before the next `count` that have not been passed."""
        while len(self._queue) > 1 and self._queue[1][0] <= self.passed:
            self._queue.popleft()
        for start, released in self._queue:
            if start >= self.passed + count:
                break
            np.maximum(clock, released, out=clock)


class Clocks:
    def __init__(self, tiles: Sequence[Tile], distrusted: Collection[Semaphore]) -> None:
        self._tiles, self._distrusted = tiles, distrusted
        threads = sum(len(tile.threads) for tile in tiles)
        self.known = np.eye(threads, dtype=np.int32)
        """Row i has, for each thread, how many of its releases thread i comes after."""
        self.ambiguous: set[Semaphore] = set()
        self._releases: dict[tuple[str, int, str], _Releases] = collections.defaultdict(_Releases)
        self._signals: dict[Semaphore, collections.deque[tuple[int, Clock]]]
        self._signals = collections.defaultdict(collections.deque)
        self._taken: dict[Semaphore, Clock] = {}
        """The last signal of each thread that a wait has taken."""
        for tile in tiles:
            for name, ring in tile.rings.items():
                self._releases["room", tile.ids[0], name].add(ring.capacity, 0 * self.known[0])

    def acquire(self, thread: Thread, instruction: ir.Instruction) -> None:
        core, clock = thread.tile.ids[0], self.known[thread.number]
        match instruction:
            case ir.Wait(buffer, pages):
                self._releases["pages", core, buffer.name].acquire(pages, clock)
            case ir.Reserve(buffer, pages):
                self._releases["room", core, buffer.name].acquire(pages, clock)
            case ir.Receive(name, is_announced=False):
                messages = self._releases["messages", core, name]
                messages.acquire(1, clock)
                messages.passed += 1
            case ir.Await(name, count):
                self._take((core, name), count, clock)

    def release(self, thread: Thread, instruction: ir.Instruction) -> None:
        core = thread.tile.ids[0]
        match instruction:
            case ir.Push(buffer, pages):
                self._releases["pages", core, buffer.name].add(pages, self._stamp(thread))
                self._releases["room", core, buffer.name].passed += pages
            case ir.Pop(buffer, pages):
                self._releases["room", core, buffer.name].add(pages, self._stamp(thread))
                self._releases["pages", core, buffer.name].passed += pages
            case ir.Burst(target=ir.Channel(name, receivers, is_announced=False)):
                stamp = self._stamp(thread)
                for receiver in receivers.listed(thread.variables()):
                    self._releases["messages", receiver, name].add(1, stamp)
            case ir.Signal(name):
                signal = thread.number, self._stamp(thread)
                for tile in reached(instruction, thread.tile, self._tiles)[0]:
                    self._signals[tile.ids[0], name].append(signal)
                    self._check_order((tile.ids[0], name), signal[1])

    def synchronise(self) -> None:
        self.known[:] = self.known.max(0)
        self.known += np.eye(len(self.known), dtype=np.int32)

    def _stamp(self, thread: Thread) -> Clock:
        stamp: Clock = self.known[thread.number].copy()
        self.known[thread.number, thread.number] += 1
        return stamp

    def _take(self, semaphore: Semaphore, count: int, clock: Clock) -> None:
        signals, taken = self._signals[semaphore], self._taken.setdefault(semaphore, 0 * clock)
        for sender, stamp in (signals.popleft() for _ in range(count)):
            taken[sender] = stamp[sender]
            if semaphore not in self._distrusted:
                np.maximum(clock, stamp, out=clock)
        for _, stamp in signals:
            self._check_order(semaphore, stamp)

    def _check_order(self, semaphore: Semaphore, later: Clock) -> None:
        if semaphore in self._taken and (later < self._taken[semaphore]).any():
            self.ambiguous.add(semaphore)
