"""The engine's exact shortcuts: one tile stands for those alike, and a steady state is skipped."""

import collections
from collections.abc import Hashable, Sequence

from tessella._frozen import Frozen
from tessella.sim._program import Program
from tessella.sim._state import Thread, Tile
from tessella.sim.machines._machine import Machine


def alike_tiles(program: Program) -> list[list[tuple[int, ...]]]:
    """Each cohort's tiles, grouped by what their teams are made of."""
    if not program.teams:
        return [[tuple(cohort.arguments)] for cohort in program.cohorts]
    cohort_of = {tile: i for i, cohort in enumerate(program.cohorts) for tile in cohort.arguments}
    kinds: dict[tuple[int, ...], int] = {}
    kind_of: dict[int, int] = {}
    for team in program.teams:
        kind = kinds.setdefault(tuple(cohort_of[tile] for tile in team), len(kinds))
        kind_of |= dict.fromkeys(team, kind)
    groups = []
    for cohort in program.cohorts:
        by_kind = collections.defaultdict(list)
        for tile in cohort.arguments:
            by_kind[kind_of.get(tile)].append(tile)
        groups.append([tuple(tiles) for tiles in by_kind.values()])
    return groups


def join_teams(program: Program, tiles: Sequence[Tile]) -> None:
    standing_for = {each: tile for tile in tiles for each in tile.ids}
    for team in program.teams:
        if not standing_for[team[0]].team:
            members = [standing_for[each] for each in team]
            for member in members:
                member.team = members


_FEWEST_WORTH_SKIPPING = 4


class _Snapshot(Frozen):
    time: int
    counters: list[int]
    paths: list[list[int]]


class SteadyState:
    """Timing depends on loop counters only through when a loop ends.

    So if the chip's state comes back with nothing changed but some counters, it comes back at
    that period until one of those loops is nearly over. The skip is exact.
    """

    def __init__(self, tiles: Sequence[Tile], machine: Machine) -> None:
        self._tiles, self._machine = tiles, machine
        self._threads = [thread for tile in tiles for thread in tile.threads]
        self._seen: dict[Hashable, _Snapshot] = {}

    def skip(self, current: Thread) -> int:
        """Call as `current` starts another iteration. Returns by how much time has moved on."""
        innermost = current.frames[-1]
        if innermost.loop.count - innermost.counter < _FEWEST_WORTH_SKIPPING:
            return 0
        now, depth = current.time, len(current.frames)
        running = [thread for thread in self._threads if not thread.finished]
        frames = [frame for thread in running for frame in thread.frames[:depth]]
        key = self._state(current, depth)
        earlier = self._seen.get(key)
        paths = [list(thread.path) for thread in running]
        self._seen[key] = _Snapshot(now, [frame.counter for frame in frames], paths)
        if earlier is None:
            return 0

        strides = [f.counter - before for f, before in zip(frames, earlier.counters, strict=True)]
        periods = min(
            (frame.loop.count - 1 - frame.counter) // stride
            for frame, stride in zip(frames, strides, strict=True)
            if stride
        )
        cycles = periods * (now - earlier.time)
        for frame, stride in zip(frames, strides, strict=True):
            frame.counter += periods * stride
        for thread, before in zip(running, earlier.paths, strict=True):
            thread.path = [n + periods * (n - b) for n, b in zip(thread.path, before, strict=True)]
            thread.time += cycles
            thread.inbound_free += cycles
            thread.outbound_free += cycles
            thread.copies_done += cycles
        self._machine.skip(cycles)
        return cycles

    def _state(self, current: Thread, depth: int) -> Hashable:
        """Outer loops must be the same entry as before; inner ones must be at the same count."""
        now = current.time
        threads = tuple(
            (
                thread.position,
                None if thread.blocked or thread.finished else thread.time - now,
                max(thread.inbound_free - now, 0),
                max(thread.outbound_free - now, 0),
                max(thread.copies_done - now, 0),
                *(frame.entry for frame in thread.frames[:depth]),
                *(frame.counter for frame in thread.frames[depth:]),
            )
            for thread in self._threads
        )
        rings = tuple((r.filled, r.reserved) for tile in self._tiles for r in tile.rings.values())
        semaphores = tuple(tuple(tile.semaphores.items()) for tile in self._tiles)
        return current.number, threads, rings, semaphores, self._machine.state(now)
