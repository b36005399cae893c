"""What `profile` returns."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from tessella._files import write_whole
from tessella.chips._description import Device
from tessella.clock._memory import Memory
from tessella.compiler.plan._ir import Plan
from tessella.errors import ClockError, _ArgumentError
from tessella.profiling import _csv, _json, _page, _sections, _summary, _trace
from tessella.profiling._difference import Difference
from tessella.profiling._op_report import OpReport
from tessella.profiling._plot import plot


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The kernels of one call of a function. Print it for a summary; `save_html` has all."""

    device: Device
    cycles: int
    """Until the last tile is done, with overlaps and with the gaps between launches."""
    ops: tuple[OpReport, ...]
    """One for each call of a kernel, in program order."""
    starts: tuple[int, ...] | None
    """The cycle at which each op starts. None if data decided a loop or a branch."""
    host_ops: tuple[str, ...]
    """The kinds of ordinary JAX op that were left out, by their StableHLO names."""
    memory: Memory | None = None
    """None in a report that was stored without it."""
    plan: Plan | None = dataclasses.field(default=None, compare=False)
    """The program that the offloaded call became. `str()` lists its launches with their operands.

    It is None if nothing was offloaded, and in a report that was stored or pickled.
    """

    @property
    def fits(self) -> bool | None:
        """Whether all that the program holds at once fits the chip's memories."""
        return self.memory.fits if self.memory else None

    @property
    def seconds(self) -> float:
        return self.cycles / self.device.clock_hz

    @property
    def seconds_range(self) -> tuple[float, float] | None:
        """Where four in five measurements on a card fall. None if it was stored without that.

        The ops' errors are taken to add up, and not to cancel, since a model repeats a few kernels.
        """
        bounds = [op.cycles_range for op in self.ops if op.cycles_range]
        if len(bounds) < len(self.ops):
            return None
        busy = sum(op.cycles for op in self.ops)
        share = min(self.cycles / (busy or 1), 1)  # less than 1 where launches overlap
        low, high = (sum(each[side] for each in bounds) - busy for side in (0, 1))
        hertz = self.device.clock_hz
        return (self.cycles + low * share) / hertz, (self.cycles + high * share) / hertz

    def by_scope(self) -> dict[str, int]:
        """The ops' cycles for each `scope`, largest first. Overlaps and gaps are left out."""
        return _summary.grouped(self.ops, "scope")

    def by_source(self) -> dict[str, int]:
        """As `by_scope`, for each calling line."""
        return _summary.grouped(self.ops, "source")

    def diff(self, other: Report) -> Difference:
        """What changed from this to `other`. Print it, or read `speedup` and `by_kernel()`."""
        if not isinstance(other, Report):
            raise _ArgumentError(
                f"diff takes a Report, not {type(other).__name__}; pass profile(fn)(*args)"
            )
        return Difference(self, other)

    def to_json(self) -> str:
        """The whole report, in a versioned format that `from_json` reads."""
        return _json.encode(
            self.device, self.cycles, self.ops, self.starts, self.host_ops, self.memory
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        return cls(**_json.decode(text))

    def save_trace(self, path: str | os.PathLike[str], *, max_events: int = 500_000) -> None:
        """Writes a trace for ui.perfetto.dev, with a track for each tile's threads.

        Args:
            max_events: past so many, ops lose their tiles' tracks, and then share one slice.
        """
        _trace.save(path, self.device, self._scheduled(), max_events)

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each launch as Tenstorrent's profiler does, for `tt-perf-report`."""
        write_whole(path, _csv.table(self.device, self.ops, self.starts))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no network, with every table, a timeline and a heat map."""
        write_whole(path, _page.page("Tessella report", [self]))

    def plot(self) -> Any:
        """A matplotlib figure: a timeline, a heat map of busy tiles, and a roofline.

        It needs the `plot` extra.
        """
        scheduled = None if self.starts is None else self._scheduled()
        return plot(self.device, self.cycles, self.ops, scheduled)

    def _scheduled(self) -> list[tuple[OpReport, int]]:
        if self.starts is None:
            raise ClockError(
                "data decided a loop or a branch, so the order of the launches is unknown; for a "
                "trace, give the loop a fixed length, or profile its body"
            )
        return list(zip(self.ops, self.starts, strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plan": None}  # it refers to the lowered program

    def __repr__(self) -> str:
        return _sections.as_text(_summary.brief(self))

    def _repr_html_(self) -> str:
        return _sections.as_html(_summary.brief(self))
