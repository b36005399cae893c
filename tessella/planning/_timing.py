"""Times a request by running its plans, and picks the fastest."""

import dataclasses
import functools

import numpy as np
from absl import logging

from tessella.kernels._request import Request
from tessella.planning._plan import Plan, candidates, check_fit, plan
from tessella.sim._engine import record_program, time_program
from tessella.sim._slices import Slice
from tessella.sim._state import Cause
from tessella.sim._workload import least_cycles


@dataclasses.dataclass(frozen=True, eq=False)
class Timing:
    strategy: str
    cycles: int
    peak_tile_bytes: int
    tile_cycles: dict[int, int]
    """When each working tile is done, counted from the start."""
    critical_path: dict[str, int]
    synchronises_chip: bool

    @property
    def bound(self) -> str:
        return max(self.critical_path, key=self.critical_path.__getitem__)


@functools.lru_cache(maxsize=4096)
def timing(request: Request) -> Timing:
    check_fit(request)
    plans = (plan(request, strategy) for strategy in candidates(request))
    first, *others = (each for each in plans if each.fits)
    best = _time(first)
    for each in others:
        if _least_cycles(each) < best.cycles:
            best = min(best, _time(each), key=lambda timed: timed.cycles)
    logging.debug("%s %s: %s, %d cycles", request.name, request.shape, best.strategy, best.cycles)
    return best


def _least_cycles(timed: Plan) -> int:
    """A bound that needs no simulation, and rules most plans out."""
    gap = timed.device._costs.launch_gap
    return sum(least_cycles(program, timed.device) + gap for program in timed.launches) - gap


def _time(timed: Plan) -> Timing:
    """Each launch of a plan waits for the whole of the one before."""
    gap = timed.device._costs.launch_gap
    path = np.zeros(len(Cause), np.int64)
    path[Cause.LAUNCH] = gap * (len(timed.launches) - 1)
    start = 0
    tile_cycles: dict[int, int] = {}
    for program in timed.launches:
        run = time_program(program, timed.device)
        tile_cycles |= {tile: start + finish for tile, finish in run.finish.items()}
        path += run.path
        start += run.cycles + gap
    return Timing(
        strategy=timed.strategy,
        cycles=start - gap,
        peak_tile_bytes=timed.peak_tile_bytes,
        tile_cycles=dict(sorted(tile_cycles.items())),
        critical_path={cause.name.lower(): int(path[cause]) for cause in Cause if path[cause]},
        synchronises_chip=any(program.synchronises_chip for program in timed.launches),
    )


@dataclasses.dataclass(frozen=True)
class Track:
    """What one thread does on each of some alike tiles, counted from the start."""

    tiles: tuple[int, ...]
    thread: str
    slices: list[Slice]


def tracks(request: Request) -> list[Track]:
    start, found = 0, []
    for program in plan(request, timing(request).strategy).launches:
        run, recorded = record_program(program, request.device)
        for thread, slices in recorded.items():
            moved = [Slice(each.label, start + each.start, start + each.end) for each in slices]
            found.append(Track(thread.tile.ids, thread.name, moved))
        start += run.cycles + request.device._costs.launch_gap
    return found
