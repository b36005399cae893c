"""What `profile` returns."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from tessella.chips._description import Device
from tessella.clock._memory import Memory
from tessella.errors import ClockError
from tessella.profiling import _json, _summary, _trace
from tessella.profiling._op_report import OpReport
from tessella.profiling._plot import plot


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The kernels of one call of a function. Print it for tables; a notebook shows them as HTML."""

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

    @property
    def fits(self) -> bool | None:
        """Whether all that the program holds at once fits the chip's memories."""
        return self.memory.fits if self.memory else None

    @property
    def seconds(self) -> float:
        return self.cycles / self.device.clock_hz

    def by_scope(self) -> dict[str, int]:
        """The ops' cycles for each `scope`, largest first. Overlaps and gaps are left out."""
        return {name: cycles for name, _, cycles in _summary.grouped(self.ops, "scope")}

    def by_source(self) -> dict[str, int]:
        """As `by_scope`, for each calling line."""
        return {name: cycles for name, _, cycles in _summary.grouped(self.ops, "source")}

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
            max_events: once there are so many, later ops appear only on the chip's own track.
        """
        _trace.save(path, self.device, self._scheduled(), max_events)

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

    def __repr__(self) -> str:
        return _summary.as_text(self._sections())

    def _repr_html_(self) -> str:
        return _summary.as_html(self._sections())

    def _sections(self) -> list[_summary.Section]:
        return _summary.sections(self.device, self.cycles, self.ops, self.host_ops, self.memory)
