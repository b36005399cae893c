"""Lays a schedule's launches and reads out in time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tessella.chips._description import Device
from tessella.clock._peers import with_peers
from tessella.clock._steps import ClockStep, FlowStep, Key, LaunchStep, ReadStep, Schedule, Sources
from tessella.clock._times import NEVER, READY, Time, is_known, latest, shifted, slowest
from tessella.core._op import Op
from tessella.core._tags import CounterRead
from tessella.core._timing import timing
from tessella.errors import ClockError, TileMemoryError, UnsupportedError


@dataclasses.dataclass
class Moment:
    """The clock at one point of a program."""

    tiles: Time
    values: dict[Key, Time | None] = dataclasses.field(default_factory=dict)
    """When each source is there. None or absent means from the start."""
    control: Time | None = None
    """When it was known that this part of the program would run."""

    def when(self, *needed: Sources) -> Time | None:
        return latest(self.values.get(source) for source in frozenset().union(*needed))

    def bind(self, values: Iterable[Key], times: Iterable[Time | None]) -> None:
        self.values.update(zip(values, list(times), strict=True))


class Timeline:
    """A launch starts once its tiles are free and its operands' producers have finished."""

    def __init__(
        self,
        device: Device,
        follow_data: Callable[[Timeline, FlowStep, Moment], None] | None = None,
        tallied: Sequence[Op] = (),
    ) -> None:
        """
        Args:
            follow_data: advances the clock over control flow that cannot be worked out here.
            tallied: ops whose launches are counted, each in a column after the tiles'.
        """
        self.device, self._follow_data, self._tallied = device, follow_data, list(tallied)
        self.start = np.zeros((2, device.num_tiles + len(tallied)), np.int64)
        self.launch_starts: list[int] | None = None
        """Set it to a list to have each launch's start added, where no data decides the flow."""
        self._durations = functools.cache(self._uncached_durations)

    def advance(self, steps: Iterable[ClockStep], now: Moment) -> None:
        for step in steps:
            if isinstance(step, LaunchStep):
                self._launch(step, now)
            elif isinstance(step, ReadStep):
                self._read(step, now)
            elif isinstance(step, FlowStep) and step.runs and is_known(now.tiles):
                self._static_flow(step, *step.runs, now)
            elif isinstance(step, FlowStep) and self._follow_data:
                self._follow_data(self, step, now)

    def run(self, body: Schedule, arguments: Iterable[Time | None], now: Moment) -> list[Time]:
        """Advances over a block, and returns when each of its results is there."""
        now.bind(body.arguments, arguments)
        self.advance(body.steps, now)
        return [now.when(sources) for sources in body.results]

    def _launch(self, step: LaunchStep, now: Moment) -> None:
        mask, durations = self._durations(step.request)
        is_beside = step.request.runs_beside
        free = self.start if is_beside else shifted(now.tiles, mask)
        waits = latest([free, now.when(*step.operands), now.control])
        start = slowest(waits, each_row=False)
        if self.launch_starts is not None:
            self.launch_starts.append(int(start[0, 0]))
        finish = shifted(
            with_peers(start, step.collective) if step.collective else start, durations
        )
        now.tiles = now.tiles if is_beside else latest([now.tiles, finish])
        now.values.update(dict.fromkeys(step.results, finish))
        if step.request in self._tallied:
            column = self.device.num_tiles + self._tallied.index(step.request)
            now.tiles = shifted(now.tiles, np.arange(self.start.shape[1]) == column)

    def _uncached_durations(self, request: Op) -> tuple[np.ndarray, np.ndarray]:
        if not request.device._agrees_with(self.device):
            raise ClockError(
                f"cannot count cycles: {request.name} runs on {request.device} but the counter is "
                f"on {self.device}; give both the same device"
            )
        try:
            timed = timing(request)
        except (TileMemoryError, UnsupportedError) as error:  # JAX's ops have no check at tracing
            raise ClockError(f"cannot count cycles: {error}") from None
        finish = timed.tile_cycles
        if timed.synchronises_chip:
            finish = dict.fromkeys(range(self.device.num_tiles), timed.cycles)
        mask, durations = self._mask(finish), self._mask(finish)
        durations[:, list(finish)] = list(finish.values())
        durations[READY] += self.device._costs.launch_gap
        return mask, durations

    def _mask(self, tiles: Iterable[int]) -> np.ndarray:
        mask = np.full_like(self.start, NEVER)
        mask[:, list(tiles)] = 0
        return mask

    def read_time(self, counter: CounterRead, operands: Sequence[Sources], now: Moment) -> Time:
        """A tile reads once it is free, and the operands' producers on other tiles are done."""
        needed = latest([now.when(*operands), now.control])
        if counter.sync:
            everyone = slowest(latest([now.tiles, needed]), each_row=True)
            return shifted(everyone, np.array(self.device._costs.sync))
        if needed is None:
            return now.tiles
        elsewhere = shifted(needed, NEVER - self._mask(counter.tiles))
        return latest([now.tiles, slowest(elsewhere, each_row=True)])

    def _read(self, step: ReadStep, now: Moment) -> None:
        counter, finish = step.counter, None
        if counter.device._agrees_with(self.device):
            start = self.read_time(counter, step.operands, now)
            finish = shifted(start, self._mask(counter.tiles) + self.device._costs.counter_read)
            now.tiles = latest([now.tiles, finish, start if counter.sync else None])
        passed = (latest([finish, now.when(sources)]) for sources in step.operands)
        now.bind(step.results, [*passed, finish])

    def _static_flow(self, step: FlowStep, body: Schedule, count: int, now: Moment) -> None:
        times = [now.when(sources) for sources in step.operands]
        if step.kind != "while":
            now.bind(step.results, self.run(body, [] if step.kind == "case" else times, now))
            return

        def stacked(tiles: Time, carried: list[Time]) -> np.ndarray:
            return np.stack([tiles, *(self.start if time is None else time for time in carried)])

        def iteration(state: np.ndarray) -> np.ndarray:
            inside = Moment(state[0], now.values, now.control)
            carried = self.run(body, state[1:], inside)
            return stacked(inside.tiles, carried)

        now.tiles, *carried = _iterate(
            iteration, stacked(now.tiles, times), count, self.launch_starts
        )
        now.bind(step.results, carried)


def _iterate(
    step: Callable[[np.ndarray], np.ndarray], state: np.ndarray, count: int, log: list[int] | None
) -> np.ndarray:
    """Applies `step` `count` times, in one jump once the state moves in a straight line.

    A step is made of maxima and sums, so it is convex. If it adds the same stride at three points
    of a line, it does so at all points between them. The same goes for the times that it adds to
    `log`, and those of the steps that are jumped over are filled in.
    """
    entries = [] if log is None else log

    def logged(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first = len(entries)
        after, added = step(state), np.array(entries[first:], np.int64)
        del entries[first:]
        return after, added

    stride = times = None
    for left in reversed(range(count)):
        previous, earlier, before = stride, times, state
        state, times = logged(state)
        stride = state - before
        entries += times.tolist()
        if left and previous is not None and np.array_equal(stride, previous):
            last, pace = state + (left - 1) * stride, times - earlier
            end, last_times = logged(last)
            if np.array_equal(end, last + stride) and np.array_equal(
                last_times, times + left * pace
            ):
                if len(times):
                    entries += (times + np.arange(1, left + 1)[:, None] * pace).ravel().tolist()
                return end
    return state
