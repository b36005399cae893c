"""What `profile` returns."""

import collections
import dataclasses
import functools

from tessella.chips._description import Device
from tessella.kernels._request import Request
from tessella.planning._timing import timing
from tessella.profiling._table import format_shape, format_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpReport:
    """One kernel call."""

    name: str
    strategy: str
    shape: tuple[int, ...]
    """On one chip, after vmap. For a move, the shape of one shard."""
    dtype: str
    num_tiles: int
    cycles: int
    """From the kernel's start to its last tile's end."""
    peak_tile_bytes: int
    bound: str
    """The largest part of `critical_path`."""
    basis: str
    """`extrapolated`: this kind of kernel has not been compared with silicon."""
    critical_path: dict[str, int] = dataclasses.field(hash=False)
    """The chain of work that `cycles` is made of: compute, broadcast, dram, noc, exchange, sync,
    launch and link."""
    tile_cycles: dict[int, int] = dataclasses.field(hash=False, repr=False)
    """When each working tile is done."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The kernels of one call of a function. Print it for a table."""

    device: Device
    cycles: int
    """Until the last tile is done, with overlaps and with the gaps between launches."""
    ops: tuple[OpReport, ...]
    """One for each call of a kernel, in program order."""
    host_ops: tuple[str, ...]
    """The kinds of ordinary JAX op that were left out, by their StableHLO names."""

    @property
    def seconds(self) -> float:
        return self.cycles / self.device.clock_hz

    def __repr__(self) -> str:
        rows = [
            (
                *(op.name, format_shape(op.shape), op.dtype, op.strategy, calls, op.num_tiles),
                *(op.cycles, op.peak_tile_bytes, op.bound, op.basis, _largest_parts(op)),
            )
            for op, calls in collections.Counter(self.ops).items()
        ]
        header = (
            *("op", "shape", "dtype", "strategy", "calls", "tiles"),
            *("cycles/call", "peak bytes/tile", "bound", "basis", "critical path"),
        )
        lines = [f"{self.device}: {self.cycles:,} cycles, {self.seconds * 1e6:,.2f} us"]
        lines += [format_table(header, rows, align="llllrrrrlll") if rows else "No kernels."]
        if self.host_ops:
            lines += [f"Left out, as host work: {', '.join(self.host_ops)}"]
        return "\n".join(lines)


def _largest_parts(op: OpReport) -> str:
    parts = collections.Counter(op.critical_path).most_common(3)
    return ", ".join(f"{cause} {cycles / op.cycles:.0%}" for cause, cycles in parts)


def op_reports(launches: list[Request]) -> tuple[OpReport, ...]:
    by_identity = {id(request): request for request in launches}  # a loop repeats one object
    report = functools.cache(_op_report)
    reports = {key: report(request) for key, request in by_identity.items()}
    return tuple(reports[id(request)] for request in launches)


def _op_report(request: Request) -> OpReport:
    timed = timing(request)
    return OpReport(
        name=request.name,
        strategy=timed.strategy,
        shape=request.shape,
        dtype=request.dtype,
        num_tiles=len(timed.tile_cycles),
        cycles=timed.cycles,
        peak_tile_bytes=timed.peak_tile_bytes,
        bound=timed.bound,
        basis="extrapolated",
        critical_path=dict(timed.critical_path),
        tile_cycles=dict(timed.tile_cycles),
    )
