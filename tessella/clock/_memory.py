"""The memory of a whole program, from its schedule."""

import collections
import dataclasses
import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tessella.chips._description import Device
from tessella.clock._steps import ClockStep, FlowStep, LaunchStep, Schedule, Sources
from tessella.compiler import _hlo
from tessella.compiler.plan._footprint import (
    Bytes,
    Footprint,
    buffers_of,
    bytes_of,
    footprint_of,
    total,
)
from tessella.core._tensor import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes in use when each memory is at its fullest. Those of L1 are for one tile.

    An IPU has no DRAM, and its tiles' memory is given as L1.
    """

    dram_weights: int
    dram_activations: int
    dram_capacity: int
    l1_weights: int
    l1_activations: int
    l1_buffers: int
    """What the kernel that is then running takes for itself."""
    l1_capacity: int

    @property
    def dram(self) -> int:
        return self.dram_weights + self.dram_activations

    @property
    def l1(self) -> int:
        return self.l1_weights + self.l1_activations + self.l1_buffers

    @property
    def fits(self) -> bool:
        return self.dram <= self.dram_capacity and self.l1 <= self.l1_capacity

    def __str__(self) -> str:
        dram = (
            f"DRAM {format_size(self.dram)} of {format_size(self.dram_capacity)} (weights "
            f"{format_size(self.dram_weights)}, activations {format_size(self.dram_activations)}); "
        )
        return (
            f"{dram if self.dram_capacity else ''}each tile {format_size(self.l1)} of "
            f"{format_size(self.l1_capacity)} (weights {format_size(self.l1_weights)}, activations "
            f"{format_size(self.l1_activations)}, buffers {format_size(self.l1_buffers)})"
        )


def format_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def checked_memory(
    steps: Sequence[ClockStep], results: Sequence[Sources], device: Device
) -> Memory:
    """Warns unless it fits."""
    returned = [source for sources in results for source in sources]
    peak = _footprint([], [_event(step, device) for step in steps], returned).own
    capacities = {"dram_capacity": device._dram_bytes, "l1_capacity": device._usable_memory}
    memory = Memory(**peak._asdict(), **capacities)
    if not memory.fits:
        warnings.warn(
            f"the program does not fit on {device}, so its count is of a chip with more memory: "
            f"{memory}; {_way_out(memory, device)}",
            stacklevel=4,
        )
    return memory


def _way_out(memory: Memory, device: Device) -> str:
    if device.family == "tensix" and memory.dram <= memory.dram_capacity:
        return "keep some of the placed arrays in DRAM, or shard them over more cores"
    narrow = "bfloat8_b" if device.family == "tensix" else "jnp.float16"
    if memory.dram_weights + memory.l1_weights > memory.dram_activations + memory.l1_activations:
        return f"narrow the weights with Policy(weights={narrow}), or use shard_map over more chips"
    return "take a smaller batch, use jax.checkpoint, or use shard_map over more chips"


_Held = Sequence[tuple[Hashable, Bytes]]


class _Event(NamedTuple):
    reads: _Held
    writes: _Held
    meanwhile: Bytes
    """What the step takes besides the arrays that it reads and writes."""


def _footprint(
    arguments: Sequence[Hashable], events: Sequence[_Event], results: Sequence[Hashable]
) -> Footprint:
    """Each array lives from its event to its last reader. What no event writes is always there."""
    sizes: dict[Hashable, Bytes] = {}
    for key, size in (each for event in events for each in (*event.writes, *event.reads)):
        sizes[key] = size if key not in sizes or any(size.weights) else sizes[key]
    written = {key for event in events for key, _ in event.writes}
    last = {key: i for i, event in enumerate(events) for key, _ in (*event.writes, *event.reads)}
    freed = collections.defaultdict(list)
    for key in written.difference(results):
        freed[last[key]].append(key)
    unwritten = set(written)
    now = most = total(sizes[key] for key in sizes.keys() - written - set(arguments))
    for i, event in enumerate(events):
        now = now.plus(total(sizes[key] for key, _ in event.writes if key in unwritten))
        unwritten.difference_update(key for key, _ in event.writes)
        most = most.fuller(now.plus(event.meanwhile))
        now = now.plus(total(sizes[key] for key in freed[i]), -1)
    passed, returned = ([sizes.get(key, Bytes()) for key in keys] for keys in (arguments, results))
    return Footprint(passed, returned, most)


def _event(step: ClockStep, device: Device) -> _Event:
    def read(sizes: Sequence[Bytes]) -> list[tuple[Hashable, Bytes]]:
        """An operand that the host makes of several arrays counts as the one that it is read as."""
        given = zip(step.operands, sizes, strict=False)
        return [(next(iter(keys)) if len(keys) == 1 else keys, size) for keys, size in given]

    if isinstance(step, LaunchStep):
        op = step.part_of or step.request
        given, made = ([bytes_of(t, device) for t in each] for each in (op.operands, op.results))
        written = list(zip(step.results, made, strict=False))
        return _Event(read(given), written, buffers_of([step.request], [*given, *made]))
    if not isinstance(step, FlowStep):
        return _Event([], [], Bytes())
    inside = max((_of_schedule(body, device) for body in step.bodies), key=lambda f: sum(f.own))
    written = list(zip(step.results, inside.results, strict=False))
    meanwhile = inside.own
    for _, size in written:
        meanwhile = meanwhile.plus(size, -1)
    if step.kind == "while":
        written = [(y, size if any(size) else _stack(step, y, device)) for y, size in written]
    return _Event(read(inside.arguments), written, meanwhile)


def _stack(loop: FlowStep, result: _hlo.Value, device: Device) -> Bytes:
    """Returns the size of a loop's result, if the host stacks it from what kernels make."""
    body, (shape, dtype) = loop.bodies[1], _hlo.shape_and_dtype(result.type)
    trips = dict(zip(body.arguments, body.results, strict=True))
    sources = body.results[list(loop.results).index(result)]
    # What it carries was made by the trip before.
    is_made = sources.union(*(trips.get(each, ()) for each in sources)).difference(trips)
    if not is_made or min(shape, default=0) <= 0:
        return Bytes()
    return bytes_of(Tensor(shape, dtype), device)


def _of_schedule(schedule: Schedule, device: Device) -> Footprint:
    if schedule.plan:
        return footprint_of(schedule.plan)
    events = [_event(step, device) for step in schedule.steps]
    results = [next(iter(each)) if len(each) == 1 else None for each in schedule.results]
    return _footprint(schedule.arguments, events, results)
