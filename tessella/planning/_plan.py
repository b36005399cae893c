"""Plans: a request's launches under one strategy, and whether they fit the chip."""

import dataclasses
import functools
import math

from tessella.chips._description import Device
from tessella.errors import TileMemoryError, UnsupportedError
from tessella.kernels._collective import collective_programs
from tessella.kernels._ipu_norm import ipu_program
from tessella.kernels._job import fused_job
from tessella.kernels._map import MapRequest, map_program
from tessella.kernels._move import move_program
from tessella.kernels._request import (
    CollectiveRequest,
    MoveRequest,
    NormRequest,
    Request,
    ReshardRequest,
)
from tessella.kernels._reshard import reshard_program
from tessella.kernels._tensix_norm import tensix_program
from tessella.kernels._unfused import unfuse
from tessella.kernels.stock._programs import stock_programs
from tessella.kernels.stock._request import StockRequest
from tessella.kernels.stock._ttnn_norm import ttnn_programs
from tessella.sim._program import Program

STRATEGIES = ("rows", "stream", "split", "unfused")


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
    match request:
        case MoveRequest():
            return (request.pattern,)
        case ReshardRequest():
            return ("copy",)
        case CollectiveRequest():
            return ("line",)
        case StockRequest():
            return ("stock",)
        case MapRequest():
            return ("tile_map",)
    return _applicable(request) if request.strategy == "auto" else (request.strategy,)


def _applicable(request: NormRequest) -> tuple[str, ...]:
    return tuple(each for each in STRATEGIES if each != "split" or request.tiles is None)


def plan(request: Request, strategy: str) -> Plan:
    return (_move_plans if isinstance(request, MoveRequest) else _plans)(request, strategy)


def _build(request: Request, strategy: str) -> Plan:
    return Plan(strategy, tuple(_launches(request, strategy)), request.device)


_plans = functools.lru_cache(maxsize=256)(_build)
_move_plans = functools.lru_cache(maxsize=4)(_build)  # one from every tile to every tile is 50 MB


def _launches(request: Request, strategy: str) -> list[Program]:
    match request:
        case MoveRequest():
            return [move_program(request)]
        case ReshardRequest():
            return [reshard_program(request)]
        case CollectiveRequest():
            return collective_programs(request)
        case StockRequest():
            return stock_programs(request)
        case MapRequest():
            return [map_program(request)]
    if strategy == "ttnn":
        return ttnn_programs(request)
    job = fused_job(request)
    program = tensix_program if request.device.family == "tensix" else ipu_program
    return [program(each, strategy) for each in (unfuse(job) if strategy == "unfused" else [job])]


def why_not_linked(device: Device, chips: int) -> str | None:
    if device._links is None:
        return f"{device.name} has no links, so it cannot work with other chips; use a p150"
    if chips > device._links.most_chips:
        return (
            f"a collective spans {chips} chips, and at most {device._links.most_chips} of "
            f"{device.name} are joined; use a shorter mesh axis, or galaxy (32) or bow (64)"
        )
    return None


@functools.lru_cache(maxsize=4096)
def check_fit(request: Request) -> None:
    """Raises unless a plan that the request allows applies and fits. Nothing is simulated."""
    if (
        isinstance(request, NormRequest)
        and request.strategy == "split"
        and request.tiles is not None
    ):
        raise UnsupportedError(
            f"strategy {request.strategy!r} spreads a row over tiles, but a TileShardedArray keeps "
            "each row on its own tile; use strategy='auto', or pass x.array"
        )
    if isinstance(request, CollectiveRequest) and (
        reason := why_not_linked(request.device, request.chips)
    ):
        raise UnsupportedError(reason)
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
    if not isinstance(request, NormRequest):
        return "use more cores, or a smaller array"
    if fitting := next((each for each in _applicable(request) if plan(request, each).fits), None):
        return f"use strategy={fitting!r} or 'auto'"
    if request.tiles is not None:
        return "no strategy fits, so shard the array over more tiles, or pass it as a plain array"
    if request.homes:
        return "no strategy fits, so shard the arrays over more cores, or keep some in DRAM"
    return "no strategy fits, so split the rows over several calls"
