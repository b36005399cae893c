"""An op's tile programs, for each variant: whether they fit the chip, and which runs fastest."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np
from absl import logging

from tessella._frozen import Frozen
from tessella.errors import TileMemoryError, UnsupportedError
from tessella.sim._engine import record_program, time_program
from tessella.sim._program import Program
from tessella.sim._slices import Slice
from tessella.sim._state import Cause
from tessella.sim._workload import least_cycles

if TYPE_CHECKING:
    from tessella.core._op import Op


class VariantPrograms(Frozen):
    op: Op
    launches: tuple[Program, ...]

    @functools.cached_property
    def peak_tile_bytes(self) -> int:
        return max(p.tile_bytes(cohort) for p in self.launches for cohort in p.cohorts)

    @property
    def dram_bytes(self) -> int:
        return max(program.dram_bytes for program in self.launches)

    @property
    def fits(self) -> bool:
        return (
            self.peak_tile_bytes <= self.op.device._usable_memory
            and self.dram_bytes <= self.op.device._dram_bytes
        )


def programs_of(variant: Op) -> VariantPrograms:
    return (_large_programs if variant.has_large_programs else _programs)(variant)


def _build(variant: Op) -> VariantPrograms:
    return VariantPrograms(variant, tuple(variant.programs()))


_programs = functools.lru_cache(maxsize=256)(_build)
_large_programs = functools.lru_cache(maxsize=4)(_build)


@functools.lru_cache(maxsize=4096)
def check_fit(op: Op) -> None:
    """Raises unless one of the op's variants applies and fits. Nothing is simulated."""
    variants, device = op.variants(), op.device
    if op.is_empty or any(programs_of(each).fits for each in variants):
        return
    closest = min(
        map(programs_of, variants), key=lambda each: (each.dram_bytes, each.peak_tile_bytes)
    )
    if closest.dram_bytes > device._dram_bytes:
        need = f"{closest.dram_bytes:,} bytes of DRAM, and {device} has {device._dram_bytes:,}"
    else:
        need = (
            f"{closest.peak_tile_bytes:,} bytes on one tile, and {device} has "
            f"{device._usable_memory:,} free of {device.tile_memory:,}"
        )
    raise TileMemoryError(
        f"{op.name} of shape {op.shape} with strategy {closest.op.strategy!r} needs {need}; "
        f"{op.way_out()}"
    )


class Timing(Frozen, eq=False):
    op: Op
    """The fastest variant."""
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
def timing(op: Op) -> Timing:
    check_fit(op)
    fitting = [each for each in map(programs_of, op.variants()) if each.fits]
    first, *others = [each for each in fitting if not each.launches[0].is_only_priced] or fitting
    best = _time(first)
    for each in others:
        if _least_cycles(each) < best.cycles:
            best = min(best, _time(each), key=lambda timed: timed.cycles)
    logging.debug("%s %s: %s, %d cycles", op.name, op.shape, best.op.strategy, best.cycles)
    return best


def cycles_of(op: Op) -> float:
    """Returns the cycles of all that one call runs, or infinity if some of that cannot run."""
    try:
        return sum(timing(each).cycles for each in op.expanded())
    except (TileMemoryError, UnsupportedError):
        return math.inf


def _least_cycles(timed: VariantPrograms) -> int:
    """A bound that needs no simulation, and rules most variants out."""
    gap = timed.op.device._costs.launch_gap
    return sum(least_cycles(program, timed.op.device) + gap for program in timed.launches) - gap


def _time(timed: VariantPrograms) -> Timing:
    """Returns its timing. Each of its programs waits for the whole of the one before."""
    gap = timed.op.device._costs.launch_gap
    path = np.zeros(len(Cause), np.int64)
    path[Cause.LAUNCH] = gap * (len(timed.launches) - 1)
    start = 0
    tile_cycles: dict[int, int] = {}
    for program in timed.launches:
        run = time_program(program, timed.op.device)
        tile_cycles |= {tile: start + finish for tile, finish in run.finish.items()}
        path += run.path
        start += run.cycles + gap
    return Timing(
        op=timed.op,
        cycles=start - gap,
        peak_tile_bytes=timed.peak_tile_bytes,
        tile_cycles=dict(sorted(tile_cycles.items())),
        critical_path={cause.name.lower(): int(path[cause]) for cause in Cause if path[cause]},
        synchronises_chip=any(program.synchronises_chip for program in timed.launches),
    )


class Track(Frozen):
    """What one thread does on each of some alike tiles, counted from the start."""

    tiles: tuple[int, ...]
    thread: str
    slices: list[Slice]


def tracks(op: Op) -> list[Track]:
    start, found = 0, []
    for program in programs_of(timing(op).op).launches:
        run, recorded = record_program(program, op.device)
        for thread, slices in recorded.items():
            moved = [Slice(each.label, start + each.start, start + each.end) for each in slices]
            found.append(Track(thread.tile.ids, thread.name, moved))
        start += run.cycles + op.device._costs.launch_gap
    return found
