"""The discrete-event engine: runs a program's threads in time order."""

import functools
import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from tessella._frozen import Frozen
from tessella.chips._description import Device, TensixCosts
from tessella.errors import ClockError, DeadlockError, TileMemoryError
from tessella.sim import _program as ir
from tessella.sim._deadlocks import described_deadlock
from tessella.sim._interpreter import Interpreter
from tessella.sim._shortcuts import SteadyState, alike_tiles, join_teams
from tessella.sim._slices import Recorder, Slice, label_of
from tessella.sim._state import Cause, Frame, JumpBack, Ring, Thread, ThreadStep, Tile, reached
from tessella.sim._storage import Storage
from tessella.sim.machines._ipu import IpuMachine
from tessella.sim.machines._machine import Machine
from tessella.sim.machines._tensix import TensixMachine

_MOST_EVENTS = 1_000_000
"""With steady states skipped. The largest kernels that fit a chip take a few thousand."""


class Observer(Protocol):
    """It sees each instruction just before the engine carries that out."""

    def perform(self, thread: Thread, instruction: ir.Instruction) -> None: ...

    def synchronise(self) -> None:
        """Is called when all threads have reached a `Sync`."""

    def finish(self) -> None: ...


_MakeObserver = Callable[[Sequence[Tile]], Observer]


class Run(Frozen):
    finish: dict[int, int]
    """The cycle at which each tile is done."""
    path: tuple[int, ...]
    """The critical path, as cycles by `Cause`."""
    events: int

    @property
    def cycles(self) -> int:
        return max(self.finish.values())


def time_program(program: ir.Program, device: Device, *, shortcuts: bool = True) -> Run:
    """Runs a program without data. The shortcuts, symmetry and steady state, change no count."""
    return _Engine(program, device, None, shortcuts).run()


def record_program(program: ir.Program, device: Device) -> tuple[Run, dict[Thread, list[Slice]]]:
    """As `time_program`, with what each thread did. A skipped steady state is one slice."""
    recorder = Recorder()
    return _Engine(program, device, None, True, recorder).run(), recorder.slices


def machine_of(program: ir.Program, device: Device) -> Machine:
    costs = device._costs
    if isinstance(costs, TensixCosts):
        return TensixMachine(device, costs, program)
    return IpuMachine(device, costs, program)


def execute_program(
    program: ir.Program, device: Device, storage: Storage, *, shortcuts: bool = True
) -> Run:
    """Runs a program on every tile's own memory, reading and writing the tensors in `storage`.

    The one shortcut, symmetry, has alike tiles take each step together.
    """
    data = functools.partial(Interpreter, program, device, storage=storage)
    return _Engine(program, device, data, shortcuts).run()


def observe_program(program: ir.Program, device: Device, observer: _MakeObserver) -> Run:
    """Runs every step of every tile on its own."""
    return _Engine(program, device, observer, False).run()


class _Engine:
    def __init__(
        self,
        program: ir.Program,
        device: Device,
        data: _MakeObserver | None,
        shortcuts: bool,
        recorder: Recorder | None = None,
    ) -> None:
        self.machine, self.recorder = machine_of(program, device), recorder
        self.tiles: list[Tile] = []
        self.threads: list[Thread] = []
        for cohort, alike in zip(program.cohorts, alike_tiles(program), strict=True):
            code = {name: self._flatten(body, []) for name, body in cohort.threads.items()}
            for together in alike if shortcuts else [(tile,) for tile in cohort.arguments]:
                self._add_tile(together, cohort, code, device._costs.launch)
        join_teams(program, self.tiles)
        self.by_id = {tile.ids[0]: tile for tile in self.tiles}
        self.queue = sorted((thread.time, thread.number) for thread in self.threads)
        self.at_sync: list[Thread] = []
        self.loop_entries = itertools.count()
        self.steady = SteadyState(self.tiles, self.machine) if shortcuts and not data else None
        self.data = data(self.tiles) if data else None

    def _add_tile(
        self,
        ids: tuple[int, ...],
        cohort: ir.Cohort,
        code: dict[str, list[ThreadStep]],
        launch: int,
    ) -> None:
        tile = Tile(ids, cohort, {b.name: Ring(b.pages) for b in cohort.buffers if b.circular})
        for name, steps in code.items():
            thread = Thread(len(self.threads), name, tile, steps)
            start = launch + self.machine.start(cohort.threads[name])
            if self.recorder:
                self.recorder.record(thread, "launch", start)
            thread.spend(start, Cause.LAUNCH)
            tile.threads.append(thread)
            self.threads.append(thread)
        self.tiles.append(tile)

    def _flatten(self, body: Sequence[ir.Instruction], code: list[ThreadStep]) -> list[ThreadStep]:
        for instruction in body:
            if not isinstance(instruction, ir.Repeat):
                code.append(ThreadStep(instruction, *self.machine.price(instruction)))
            elif instruction.count and instruction.body:
                code.append(ThreadStep(instruction))
                start = len(code)
                self._flatten(instruction.body, code)
                code.append(ThreadStep(JumpBack(start)))
        return code

    def run(self) -> Run:
        events = 0
        while self.queue:
            events += 1
            if self.steady and events > _MOST_EVENTS:
                raise ClockError(
                    f"cannot count cycles: a kernel has neither ended nor repeated itself after "
                    f"{_MOST_EVENTS:,} events; split its arrays over several calls"
                )
            thread = self.threads[heapq.heappop(self.queue)[1]]
            now = self._advance(thread)
            if not self.queue or self.queue[0][0] > now:
                self.machine.end_cycle(now)
        if stuck := [thread for thread in self.threads if not thread.finished]:
            raise DeadlockError(described_deadlock(stuck, set(self.threads) - set(self.at_sync)))
        if self.data:
            self.data.finish()
        finish = {i: max(t.time for t in tile.threads) for tile in self.tiles for i in tile.ids}
        return Run(finish, tuple(max(self.threads, key=lambda t: t.time).path), events)

    def _advance(self, thread: Thread) -> int:
        """Runs a thread until it takes time, blocks or ends. Returns the present cycle."""
        while thread.position < len(thread.code):
            step, now = thread.code[thread.position], thread.time
            instruction = step.instruction
            if isinstance(instruction, JumpBack):
                self._repeat(thread, instruction)
                continue
            if not self._is_ready(thread, instruction):
                thread.blocked = True
                if isinstance(instruction, ir.Sync):
                    self._arrive(thread, step)
                return now
            if isinstance(instruction, ir.Barrier) and thread.copies_done > now:
                self._record(thread, thread.copies_done)
                thread.spend(thread.copies_done - now, thread.copies_cause)
            elif isinstance(instruction, ir.Receive) and (due := _due(thread, instruction)) > now:
                self._record(thread, due)
                thread.spend(due - now, Cause.NOC)
            else:
                self._perform(thread, instruction)
                self._record(thread, now + step.cycles)
                thread.position += 1
                thread.spend(step.cycles, step.cause)
            if thread.time > now:
                heapq.heappush(self.queue, (thread.time, thread.number))
                return now
        thread.finished = True
        return thread.time

    def _record(self, thread: Thread, end: int) -> None:
        if self.recorder and end > thread.time:
            self.recorder.record(thread, label_of(thread.code[thread.position].instruction), end)

    def _repeat(self, thread: Thread, repeat: JumpBack) -> None:
        frame = thread.frames[-1]
        frame.counter += 1
        if frame.counter == frame.loop.count:
            thread.frames.pop()
            thread.position += 1
            return
        thread.position = repeat.start
        if self.steady and (skipped := self.steady.skip(thread)):
            self.queue = [(time + skipped, number) for time, number in self.queue]
            for each in self.threads:
                if self.recorder and not each.finished:
                    self.recorder.record(each, "steady state", each.time, each.time - skipped)

    def _is_ready(self, thread: Thread, instruction: ir.Instruction | JumpBack) -> bool:
        match instruction:
            case ir.Wait():
                return thread.tile.rings[instruction.buffer.name].filled >= instruction.pages
            case ir.Reserve():
                ring = thread.tile.rings[instruction.buffer.name]
                return ring.capacity - ring.filled >= instruction.pages
            case ir.Await():
                return thread.tile.semaphores[instruction.semaphore] >= instruction.count
            case ir.Receive():
                return instruction.is_announced or bool(thread.tile.inbox[instruction.channel])
        return not isinstance(instruction, ir.Sync)

    def _perform(self, thread: Thread, instruction: ir.Instruction) -> None:
        if self.data:
            self.data.perform(thread, instruction)
        match instruction:
            case ir.Repeat():
                thread.frames.append(Frame(instruction, next(self.loop_entries)))
            case ir.Reserve():
                thread.tile.rings[instruction.buffer.name].reserved = instruction.pages
            case ir.Push() | ir.Pop():
                self._move_pointer(thread, instruction)
                self._wake(thread.tile.threads, thread)
            case ir.Signal():
                self._signal(thread, instruction)
            case ir.Await():
                thread.tile.semaphores[instruction.semaphore] -= instruction.count
            case ir.Burst(target=ir.Channel(is_announced=False) as channel):
                self._post(thread, instruction, channel)
            case ir.Expect(name):
                thread.tile.expected[name].append(thread.time)
            case ir.Receive(name, is_announced=False):
                thread.tile.expected[name].popleft()
                thread.tile.inbox[name].popleft()
            case ir.Burst():
                self.machine.start_burst(thread, instruction)
            case ir.Multicast():
                self.machine.start_multicast(thread, instruction)
            case ir.Transfer():
                self.machine.start_transfer(thread, instruction)
            case ir.Send():
                self.machine.start_send(thread, instruction)

    def _signal(self, thread: Thread, signal: ir.Signal) -> None:
        receivers, count = reached(signal, thread.tile, self.tiles)
        for tile in receivers:
            tile.semaphores[signal.semaphore] += count
            self._wake(tile.threads, thread)

    def _post(self, thread: Thread, burst: ir.Burst, channel: ir.Channel) -> None:
        cores = channel.receivers.listed(thread.variables())
        for core, message in zip(cores, self.machine.post(thread, burst, cores), strict=True):
            self.by_id[core].inbox[channel.name].append(message)
            self._wake(self.by_id[core].threads, thread)

    def _move_pointer(self, thread: Thread, instruction: ir.Push | ir.Pop) -> None:
        name, pages = instruction.buffer.name, instruction.pages
        ring = thread.tile.rings[name]
        if isinstance(instruction, ir.Push):
            if pages > ring.reserved:
                raise TileMemoryError(
                    f"{thread} overflows buffer {name!r}: it pushes {pages} pages, having "
                    f"reserved {ring.reserved} of the buffer's {ring.capacity}"
                )
            ring.reserved -= pages
            ring.filled += pages
            return
        if pages > ring.filled:
            raise TileMemoryError(
                f"{thread} pops {pages} pages from buffer {name!r}, which holds {ring.filled}"
            )
        ring.filled -= pages
        ring.front = (ring.front + pages) % ring.capacity

    def _wake(self, candidates: Sequence[Thread], waker: Thread) -> None:
        for thread in candidates:
            if thread.blocked and self._is_ready(thread, thread.code[thread.position].instruction):
                self._record(thread, waker.time)
                self._resume(thread, waker.time, waker.path)

    def _arrive(self, thread: Thread, step: ThreadStep) -> None:
        self.at_sync.append(thread)
        if len(self.at_sync) < len(self.threads):
            return
        if self.data:
            self.data.synchronise()
        for waiting in self.at_sync:
            self._record(waiting, thread.time + step.cycles)
        thread.spend(step.cycles, step.cause)
        for waiting in self.at_sync:
            waiting.position += 1
            self._resume(waiting, thread.time, thread.path)
        self.at_sync.clear()

    def _resume(self, thread: Thread, time: int, path: list[int]) -> None:
        thread.blocked, thread.time, thread.path = False, time, list(path)
        heapq.heappush(self.queue, (time, thread.number))


def _due(thread: Thread, receive: ir.Receive) -> int:
    """Returns when the message is there. It cannot set out before the receiver has room."""
    if receive.is_announced:
        return 0
    message, had_room = (
        thread.tile.inbox[receive.channel][0],
        thread.tile.expected[receive.channel][0],
    )
    return max(message.arrival, had_room + message.duration)
