"""Plans: a request's launches under one strategy, and whether they fit the chip."""

import dataclasses
import functools
import math

from tessella.chips._description import Device
from tessella.errors import TileMemoryError
from tessella.kernels._ipu_norm import ipu_program
from tessella.kernels._job import fused_job
from tessella.kernels._move import move_program
from tessella.kernels._request import MoveRequest, Request
from tessella.kernels._tensix_norm import tensix_program
from tessella.kernels._unfused import unfuse
from tessella.sim._program import Program

STRATEGIES = ("rows", "stream", "unfused")


@dataclasses.dataclass(frozen=True)
class Plan:
    strategy: str
    launches: tuple[Program, ...]
    device: Device

    @functools.cached_property
    def peak_tile_bytes(self) -> int:
        return max(p.tile_bytes(cohort) for p in self.launches for cohort in p.cohorts)

    @property
    def dram_bytes(self) -> int:
        return max(program.dram_bytes for program in self.launches)

    @property
    def fits(self) -> bool:
        return (
            self.peak_tile_bytes <= self.device._usable_memory
            and self.dram_bytes <= self.device._dram_bytes
        )


def is_empty(request: Request) -> bool:
    """An empty array takes no launch."""
    return math.prod(request.shape) == 0


def candidates(request: Request) -> tuple[str, ...]:
    if isinstance(request, MoveRequest):
        return (request.pattern,)
    return STRATEGIES if request.strategy == "auto" else (request.strategy,)


@functools.lru_cache(maxsize=256)
def plan(request: Request, strategy: str) -> Plan:
    if isinstance(request, MoveRequest):
        return Plan(strategy, (move_program(request),), request.device)
    job = fused_job(request)
    jobs = unfuse(job) if strategy == "unfused" else [job]
    if request.device.family == "tensix":
        launches = [tensix_program(each, keep_rows=strategy == "rows") for each in jobs]
    else:
        launches = [ipu_program(each, keep_rows=strategy != "stream") for each in jobs]
    return Plan(strategy, tuple(launches), request.device)


@functools.lru_cache(maxsize=4096)
def check_fit(request: Request) -> None:
    """Raises unless a plan that the request allows fits. Nothing is simulated."""
    if is_empty(request) or any(plan(request, each).fits for each in candidates(request)):
        return
    device = request.device
    plans = (plan(request, strategy) for strategy in candidates(request))
    closest = min(plans, key=lambda each: (each.dram_bytes, each.peak_tile_bytes))
    if closest.dram_bytes > device._dram_bytes:
        need = f"{closest.dram_bytes:,} bytes of DRAM, and {device} has {device._dram_bytes:,}"
    else:
        need = (
            f"{closest.peak_tile_bytes:,} bytes on one tile, and {device} has "
            f"{device._usable_memory:,} free of {device.tile_memory:,}"
        )
    raise TileMemoryError(
        f"{request.name} of shape {request.shape} with strategy {closest.strategy!r} needs {need}; "
        f"{_way_out(request)}"
    )


def _way_out(request: Request) -> str:
    if isinstance(request, MoveRequest):
        return "move smaller shards, or fewer to each tile"
    if fitting := next((each for each in STRATEGIES if plan(request, each).fits), None):
        return f"use strategy={fitting!r} or 'auto'"
    if request.tiles is not None:
        return "no strategy fits, so shard the array over more tiles, or pass it as a plain array"
    return "no strategy fits, so split the rows over several calls"
