"""What a report says about one kernel call."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

from tessella.chips._calibration import cycles_range, known_error, range_names
from tessella.chips._formats import block_of, element_of
from tessella.core._op import Op
from tessella.core._timing import programs_of, timing
from tessella.profiling._sites import CallSite
from tessella.sim._workload import workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpReport:
    """One kernel call. Two are equal if the kernels are, wherever they were called from."""

    name: str
    strategy: str
    shape: tuple[int, ...]
    """On one chip, after vmap. For a move, the shape of one shard."""
    dtype: str
    num_tiles: int
    cycles: int
    """From the kernel's start to its last tile's end."""
    cycles_range: tuple[int, int] | None = None
    """Where four in five measurements on a card fall. None if it was stored without that."""
    peak_tile_bytes: int
    bound: str
    """The largest part of `critical_path`."""
    basis: str
    """`calibrated` if a timing has its options and is near its shape, else `extrapolated`."""
    error: float | None
    """If calibrated, the kind's median relative error on rows whose source was held out."""
    bits: str = ""
    """How its values are known: `matches ttsim`, `modelled` or `XLA's`. Empty in a report that was
    stored without it."""
    emulated: tuple[str, ...]
    """The formats that it uses and the chip lacks. They are priced by their size."""
    critical_path: dict[str, int] = dataclasses.field(hash=False)
    """The chain of work that `cycles` is made of: compute, broadcast, dram, noc, exchange, sync,
    launch and link."""
    operations: int
    """Arithmetic on one element each, padding included."""
    bytes_moved: int
    """To and from DRAM on Tensix, and to and from plain arrays on an IPU."""
    tile_cycles: dict[int, int] = dataclasses.field(hash=False, repr=False)
    """When each working tile is done."""
    tile_busy_cycles: dict[int, int] = dataclasses.field(hash=False, repr=False)
    """For how long its compute units work."""
    tile_bytes: dict[int, int] = dataclasses.field(hash=False, repr=False)
    """How much of its memory is in use."""
    config: dict[str, str] = dataclasses.field(default_factory=dict, hash=False, repr=False)
    """On Tensix, its memory and program configs: ttnn's keywords, each with its source text."""
    scope: str = dataclasses.field(default="", compare=False)
    """The Flax or Equinox modules and `jax.named_scope`s around the call, joined by slashes."""
    source: str = dataclasses.field(default="", compare=False)
    """The calling file and line."""
    _request: Op | None = dataclasses.field(default=None, compare=False, repr=False)


def op_reports(sites: Sequence[CallSite]) -> tuple[OpReport, ...]:
    reports = {  # a loop repeats one site
        site: dataclasses.replace(_op_report(site.request), scope=site.scope, source=site.source)
        for site in dict.fromkeys(sites)
    }
    return tuple(map(reports.__getitem__, sites))


def _op_report(request: Op) -> OpReport:
    """With dictionaries of its own, which the caller may change."""
    cached = _shared_op_report(request)
    copies = {name: dict(value) for name, value in vars(cached).items() if isinstance(value, dict)}
    return dataclasses.replace(cached, **copies)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _shared_op_report(request: Op) -> OpReport:
    timed, emulated = timing(request), _emulated(request)
    kernel, device = timed.op, request.device
    kind = "" if emulated else kernel.published_kind
    error = known_error(device, kind, kernel.published_options, kernel.extents) if kind else None
    groups = range_names(device, kind, is_calibrated=error is not None)
    programs = programs_of(timed.op).launches
    workloads = [workload(program, request.device) for program in programs]
    busy: collections.Counter[int] = collections.Counter()
    memory: collections.Counter[int] = collections.Counter()
    for program, work in zip(programs, workloads, strict=True):
        busy.update(work.busy)
        for cohort in program.cohorts:
            used = dict.fromkeys(cohort.arguments, program.tile_bytes(cohort))
            memory |= collections.Counter(used)
    return OpReport(
        name=request.name,
        strategy=timed.op.strategy,
        shape=request.shape,
        dtype=element_of(request.dtype),
        num_tiles=len(timed.tile_cycles),
        cycles=timed.cycles,
        cycles_range=cycles_range(timed.cycles, groups),
        peak_tile_bytes=timed.peak_tile_bytes,
        bound=timed.bound,
        basis="extrapolated" if error is None else "calibrated",
        error=error,
        bits=timed.op.known_bits,
        emulated=emulated,
        critical_path=timed.critical_path,
        operations=sum(work.operations for work in workloads),
        bytes_moved=sum(work.bytes_moved for work in workloads),
        tile_cycles=timed.tile_cycles,
        tile_busy_cycles={tile: busy[tile] for tile in timed.tile_cycles},
        tile_bytes={tile: memory[tile] for tile in timed.tile_cycles},
        config=timed.op.config(),
        _request=request,
    )


def _emulated(request: Op) -> tuple[str, ...]:
    device, tensors = request.device, (*request.operands, *request.results)
    formats = [] if request.only_moves else [each.dtype for each in tensors]
    lacking = (
        element_of(name)
        for name in formats
        if "float" in name
        and element_of(name)
        not in (*device.dtypes, *(() if block_of(name) else device._float8_dtypes))
    )
    return tuple(sorted(set(lacking)))


def distinct(ops: Sequence[OpReport]) -> list[tuple[OpReport, int]]:
    """Each call site's op, and how often it is launched."""
    calls = collections.Counter(map(id, ops))
    return [(op, calls[key]) for key, op in dict(zip(map(id, ops), ops, strict=True)).items()]


def tile_totals(ops: Sequence[OpReport]) -> dict[int, tuple[int, int]]:
    """Each working tile's busy cycles, and the most memory that it uses."""
    totals: dict[int, tuple[int, int]] = {}
    for op, calls in distinct(ops):
        for tile, busy in op.tile_busy_cycles.items():
            so_far, most = totals.get(tile, (0, 0))
            totals[tile] = so_far + calls * busy, max(most, op.tile_bytes[tile])
    return totals
