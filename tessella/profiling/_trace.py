"""A report in the trace-event format that Perfetto and Chrome read.

The chip is process 0, with a slice for each op. Tile t is process t + 1, with its threads.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging

from tessella._files import PathLike, write_whole
from tessella._integers import checked_integer
from tessella.chips._description import Device
from tessella.core._op import Op
from tessella.core._timing import Track, tracks
from tessella.profiling._op_report import OpReport
from tessella.sim._slices import Slice

_Event = dict[str, Any]
_DETAILS = ("strategy", "shape", "dtype", "cycles", "bound", "basis", "scope", "source")


def save(
    path: PathLike, device: Device, ops: Sequence[tuple[OpReport, int]], max_events: int
) -> None:
    """Ops come first, and tiles' tracks get what room is left."""
    most = checked_integer("max_events", max_events, 0)
    shown = len(ops) if len(ops) <= most else max(most - 1, 0)
    trace = _Trace(device, most - len(ops))
    for op, start in itertools.islice(ops, shown):
        trace.add(op, start)
    if shown < len(ops):
        first = min(start for _, start in itertools.islice(ops, shown, None))
        end = max(start + op.cycles for op, start in itertools.islice(ops, shown, None))
        trace.add_span(f"{len(ops) - shown:,} more ops", first, end - first, {})
    if without_tiles := len(ops) - trace.with_tiles:
        logging.warning(
            "the trace is full, so %d of %d ops have no tracks for their tiles, and %d no slice of "
            "their own; raise max_events",
            *(without_tiles, len(ops), len(ops) - shown),
        )
    about = {
        "device": str(device),
        "clock_hz": device.clock_hz,
        "ops_without_tiles": without_tiles,
        "ops_merged": len(ops) - shown,
    }
    events = itertools.chain(map(json.dumps, trace.names()), trace.events)
    write_whole(path, _document(events, about))


def _document(events: Iterator[str], about: dict[str, Any]) -> Iterator[str]:
    yield f'{{"traceEvents": [{next(events)}'
    yield from (f", {event}" for event in events)
    yield f'], "displayTimeUnit": "ns", "otherData": {json.dumps(about)}}}'


class _Trace:
    def __init__(self, device: Device, room: int) -> None:
        self.device, self.with_tiles = device, 0
        self.events: list[str] = []
        """As JSON, which takes a third of the memory."""
        self._room = room
        """For the events of tiles, and those that name their tracks."""
        self._threads: dict[int, dict[str, int]] = {0: {}}
        self._lane_ends: list[int] = []
        self._tracks = functools.cache(tracks)

    def add(self, op: OpReport, start: int) -> None:
        self.add_span(op.name, start, op.cycles, {name: getattr(op, name) for name in _DETAILS})
        own = self._own_tracks(op, op._request) if self._room > 0 else []
        self._room -= self._size(own)
        if not own or self._room < 0:
            return
        self.with_tiles += 1
        self.events += (
            json.dumps(self._event(tile + 1, track.thread, each, start))
            for track in own
            for tile in track.tiles
            for each in track.slices
        )

    def add_span(self, name: str, start: int, cycles: int, details: dict[str, Any]) -> None:
        event = self._event(0, self._lane(start, cycles), Slice(name, 0, cycles), start)
        self.events.append(json.dumps(event | {"args": details}))

    def _size(self, own: Sequence[Track]) -> int:
        threads = {(tile + 1, track.thread) for track in own for tile in track.tiles}
        new = [process for process, name in threads if name not in self._threads.get(process, ())]
        names = len(new) + 2 * len(set(new) - self._threads.keys())
        return names + sum(len(track.tiles) * len(track.slices) for track in own)

    def _own_tracks(self, op: OpReport, request: Op | None) -> list[Track]:
        if request is None:  # a report read from JSON has no programs
            return [
                Track((tile,), "all threads", [Slice(op.name, 0, end)])
                for tile, end in op.tile_cycles.items()
            ]
        return self._tracks(request)

    def _lane(self, start: int, cycles: int) -> str:
        """Slices on one track must not overlap."""
        ends = self._lane_ends
        lane = next((i for i, end in enumerate(ends) if end <= start), len(ends))
        ends[lane : lane + 1] = [start + cycles]
        return f"ops {lane + 1}" if lane else "ops"

    def _event(self, process: int, thread: str, piece: Slice, offset: int) -> _Event:
        threads = self._threads.setdefault(process, {})
        # Perfetto keeps whole nanoseconds, and rounding each end keeps neighbours apart.
        start, end = (
            round((offset + t) * 1e9 / self.device.clock_hz) for t in (piece.start, piece.end)
        )
        return {
            "ph": "X",
            "name": piece.label,
            "pid": process,
            "tid": threads.setdefault(thread, _thread_id(process, len(threads))),
            "ts": start / 1000,
            "dur": (end - start) / 1000,
        }

    def names(self) -> Iterator[_Event]:
        for process, threads in sorted(self._threads.items()):
            name = f"tile {process - 1}" if process else str(self.device)
            about = {"ph": "M", "pid": process}
            yield about | {"name": "process_name", "args": {"name": name}}
            yield about | {"name": "process_sort_index", "args": {"sort_index": process}}
            for thread, number in threads.items():
                yield about | {"name": "thread_name", "tid": number, "args": {"name": thread}}


def _thread_id(process: int, index: int) -> int:
    """Perfetto wants them distinct across processes, and from the processes' own ids."""
    return (process + 1) * 10_000 + index
