"""How much memory a plan takes at its fullest, by when each array is made and when it is freed."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from tessella._integers import ceil_div
from tessella.chips._description import Device
from tessella.chips._formats import size_in_bytes
from tessella.compiler.plan._ir import Alias, Control, Free, Host, Launch, Loop, Plan, Step
from tessella.core._op import Op
from tessella.core._stored import Array
from tessella.core._tensor import Tensor
from tessella.core._timing import timing
from tessella.errors import TileMemoryError, UnsupportedError

_SMALL_L1_STEP = 4096


class Bytes(NamedTuple):
    """Bytes in each memory. Those of L1, or of an IPU's memory, are for one tile."""

    dram_weights: int = 0
    dram_activations: int = 0
    l1_weights: int = 0
    l1_activations: int = 0
    l1_buffers: int = 0

    def plus(self, other: Bytes, times: int = 1) -> Bytes:
        return Bytes(*(a + times * b for a, b in zip(self, other, strict=True)))

    def fuller(self, other: Bytes) -> Bytes:
        """Returns each memory from whichever of the two has more in it."""
        return Bytes(*max(self[:2], other[:2], key=sum), *max(self[2:], other[2:], key=sum))

    @property
    def weights(self) -> Bytes:
        return Bytes(dram_weights=self.dram_weights, l1_weights=self.l1_weights)

    @property
    def l1(self) -> int:
        return self.l1_weights + self.l1_activations + self.l1_buffers


class Footprint(NamedTuple):
    arguments: list[Bytes]
    """What each takes, with all that the prelude makes of it."""
    results: list[Bytes]
    own: Bytes
    """The most that it takes besides its arguments."""


def total(sizes: Iterable[Bytes]) -> Bytes:
    return Bytes(*map(sum, zip(*sizes, strict=True)))


def bytes_of(tensor: Tensor, device: Device, is_weight: bool = False) -> Bytes:
    dram, l1 = 0, tensor.bytes_on_a_core
    if device.family == "ipu":
        l1 = ceil_div(size_in_bytes(tensor.size, tensor.dtype), device.num_tiles)
    elif not tensor.home:
        dram = tensor.pages * tensor.page_bytes
    return Bytes(dram, 0, l1) if is_weight else Bytes(0, dram, 0, l1)


def buffers_of(kernels: Iterable[Op], held: Iterable[Bytes]) -> Bytes:
    """Returns what the kernels take of a tile beyond the arrays that are `held` for them."""
    peak = 0
    for each in dict.fromkeys(kernels):
        with contextlib.suppress(TileMemoryError, UnsupportedError):  # the clock refuses that
            peak = max(peak, 0 if each.is_empty else timing(each).peak_tile_bytes)
    return Bytes(l1_buffers=max(peak - total(held).l1, 0))


def small_l1_bytes(plan: Plan) -> int:
    """Returns the `l1_small_size` that a card must be opened with. Equal calls share their part."""
    needed = sum(op.small_l1_bytes() for op in {launch.op for launch in plan.launches()})
    return ceil_div(needed, _SMALL_L1_STEP) * _SMALL_L1_STEP


def footprint_of(plan: Plan) -> Footprint:
    sizes = _Sizes(plan)
    arguments, resident = dict.fromkeys(plan.arguments, Bytes()), Bytes()
    for x, size in sizes.of_arrays.items():
        source = x
        while source in sizes.sources:
            source = sizes.sources[source]
        if source in arguments:
            arguments[source] = arguments[source].plus(size)
        elif x.is_weight:
            resident = resident.plus(size)
    results = [Bytes() if y.stored in arguments else sizes.of(y) for y in plan.results]
    return Footprint(list(arguments.values()), results, _fullest(plan, resident, sizes))


def _fullest(plan: Plan, now: Bytes, sizes: _Sizes) -> Bytes:
    most = now
    for step, after in itertools.zip_longest(plan.body, plan.body[1:]):
        if isinstance(step, Free):
            now = now.plus(total(map(sizes.of, step.inputs)), -1)
            continue
        made = total(sizes.of(y) for y in step.outputs if not (y.base or y.is_weight))
        if isinstance(step, Control):
            # A loop's outputs hold what it carries. Any other's are its bodies' results.
            during = (
                now.plus(made).plus(_taken_over(step, after, sizes), -1)
                if isinstance(step, Loop)
                else now
            )
            for body in step.bodies:
                most = most.fuller(_fullest(body, during, sizes))
        now = now.plus(made)
        if isinstance(step, Launch):
            held = map(sizes.of, {x.stored for x in (*step.inputs, *step.outputs)})
            most = most.fuller(now.plus(buffers_of(step.kernels, held)))
        elif not isinstance(step, Loop):
            most = most.fuller(now)
    return most


def _taken_over(loop: Loop, after: Step | None, sizes: _Sizes) -> Bytes:
    """Returns the memory of the inputs that end with the first trip. The loop carries on in it."""
    ending = set(after.inputs) if isinstance(after, Free) else set()
    captured = {x.stored for x in dataclasses.replace(loop, inputs=()).reads()}
    kept = {y.base for y in loop.outputs}
    return total(
        map(sizes.of, ending.intersection(x.stored for x in loop.inputs) - captured - kept)
    )


class _Sizes:
    """The memory of each stored array that the chip has to hold."""

    def __init__(self, plan: Plan) -> None:
        self._device = plan.device
        self._tensors: dict[Array, dict[str, Tensor]] = {}
        """Each array in each format that it is loaded in."""
        self._layers: dict[Array, int] = {}
        """For what is made of one layer of a stack of weights, the layers of that stack."""
        self.sources: dict[Array, Array] = {}
        """The array that each one which is worked out at loading comes from, or stands for."""
        self._visit(plan)
        self.of_arrays = {
            x: total(bytes_of(t, plan.device, x.is_weight) for t in tensors.values())
            for x, tensors in self._tensors.items()
        }
        for x, layers in self._layers.items():
            if x in self.of_arrays:
                self.of_arrays[x] = Bytes().plus(self.of_arrays[x], layers)

    def of(self, x: Array) -> Bytes:
        return self.of_arrays.get(x.stored, Bytes())

    def _visit(self, plan: Plan) -> None:
        prelude = set(plan.prelude)
        for step in plan.steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Control):
                self._control(step)
            elif isinstance(step, Host) and step.lacks_kernel:
                self._hold(*step.inputs, *step.outputs)
            elif isinstance(step, Host | Alias) and step.inputs:
                self._made_at_loading(step, step in prelude)

    def _made_at_loading(self, step: Host | Alias, is_in_prelude: bool) -> None:
        x = max(step.inputs, key=lambda each: each.stored.size * (not each.is_constant))
        for y in (each for each in step.outputs if each.is_weight or is_in_prelude):
            if not y.base:
                self.sources[y] = self.sources.get(x.stored, x.stored)
            picks_a_layer = step.meaning.name == "dynamic_slice" and not is_in_prelude
            layers = x.shape[0] if picks_a_layer else self._layers.get(x)
            if layers and not is_in_prelude:
                self._layers[y] = layers

    def _launch(self, launch: Launch) -> None:
        for x, read in zip(launch.read, launch.op.in_memory(), strict=False):
            stored = x.stored
            is_given = not stored.matrix and not stored.home and launch.can_move
            if is_given and read.size >= stored.size == x.size and not x.is_broadcast:
                self._note(stored, read)
            elif stored.is_weight and launch.can_move:
                self._note(stored, dataclasses.replace(stored.whole(), dtype=read.dtype))
        self._hold(*launch.inputs, *launch.outputs)

    def _control(self, control: Control) -> None:
        for body in control.bodies:
            self._visit(body)
        self._hold(*(x for x in (*control.inputs, *control.outputs) if x.size > 1))
        if isinstance(control, Loop):  # the bodies' arguments stand for its outputs
            for x in (x for body in control.bodies for x in body.arguments):
                self._tensors.pop(x, None)
            return
        for body in (each for each in control.bodies if each.arguments):
            for part, whole in zip(body.arguments, control.inputs, strict=True):
                self._tensors.pop(whole.stored, None)  # a chip holds only its own part
                self.sources[part] = whole.stored
            for part, whole in zip(body.results, control.outputs, strict=True):
                self._tensors[whole] = {part.format: part.whole()}

    def _hold(self, *arrays: Array) -> None:
        for x in (each.stored for each in arrays if each.stored not in self._tensors):
            self._note(x, x.whole())

    def _note(self, x: Array, tensor: Tensor) -> None:
        if not x.is_constant and min(x.shape, default=0) >= 0:
            self._tensors.setdefault(x, {}).setdefault(tensor.dtype, tensor)
