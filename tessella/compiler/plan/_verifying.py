"""Checks that a plan is a program that could run. The tests do that for every plan."""

import math
from collections.abc import Iterator, Sequence

from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.plan._footprint import footprint_of, total
from tessella.compiler.plan._ir import (
    Alias,
    Control,
    Free,
    Host,
    Launch,
    Loop,
    Plan,
    Step,
    takes_memory,
)
from tessella.core._meaning import Stored
from tessella.core._stored import Array
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import NoCallError, Operand


class MalformedPlanError(AssertionError):
    """The compiler has made a plan that breaks its own rules."""


def verify(plan: Plan) -> None:
    """Raises unless the plan keeps these rules.

    - Each array is made once, before it is read, and is not read once it is freed or changed.
    - A body frees all that it makes and does not return.
    - The prelude launches nothing, and reads only arguments and its own results.
    - Each op finds its arrays where they are, in the formats, shapes and layouts that its
      ttnn call takes. Block floats are tiled.
    - A loop carries each array at one home.
    - All that the plan has put in L1 fits there, with the kernels' buffers.
    """
    if faults := [*_of_body(plan, set()), *_of_room(plan)]:
        raise MalformedPlanError("\n".join([*faults, str(plan)]))


def _of_body(plan: Plan, around: set[Array]) -> Iterator[str]:
    exists, freed, own = around | set(plan.arguments), set[Array](), set[Array]()
    changed: set[Array] = set()
    if any(isinstance(step, Launch | Control) for step in plan.prelude):
        yield "the prelude launches a kernel"
    for place, step in enumerate(plan.steps):
        yield from _of_reads(_name(step), step.inputs, exists, freed)
        if not isinstance(step, Free) and not changed.isdisjoint(step.inputs):
            yield f"{_name(step)} reads an array that has since been changed in place"
        targets = (
            [y.base for y in step.outputs if y.base] if isinstance(step, Launch | Loop) else []
        )
        if targets:
            changed.update(x for x in exists if x.stored in targets)
        if isinstance(step, Loop) and (
            len(set(targets)) < len(targets) or _reads_any(step, changed)
        ):
            yield "a loop changes an array in place that it also reads as it was"
        if isinstance(step, Free):
            if not own.issuperset(step.inputs):
                yield "an array is freed that the body has not made"
            freed.update(step.inputs)
        elif isinstance(step, Control):
            alive = {x for x in exists if x.stored not in freed}
            yield from (fault for body in step.bodies for fault in _of_body(body, alive))
        yield from _of_step(step)
        for y in step.outputs:
            if y in exists or (y.base and y.base not in exists):
                yield f"{_name(step)} makes an array twice, or a view of one that does not exist"
        exists.update(step.outputs)
        if place >= len(plan.prelude):
            own.update(filter(takes_memory, step.outputs))
    yield from _of_reads("the return", plan.results, exists, freed)
    if not changed.isdisjoint(plan.results):
        yield "an array is returned that has since been changed in place"
    if own - freed - {y.stored for y in plan.results}:
        yield "an array is never freed"


def _reads_any(loop: Loop, arrays: set[Array]) -> bool:
    return any(x in arrays for body in loop.bodies for step in body.body for x in step.reads())


def _of_reads(
    reader: str, arrays: Sequence[Array], exists: set[Array], freed: set[Array]
) -> Iterator[str]:
    if not exists.issuperset(arrays):
        yield f"{reader} reads an array that has not been made"
    if not freed.isdisjoint(x.stored for x in arrays):
        yield f"{reader} reads an array that has been freed"


def _of_step(step: Step) -> Iterator[str]:
    if any(y.format in BLOCK_FLOATS and not y.stored.is_tiled for y in step.outputs):
        yield f"{_name(step)} makes a block float that is not tiled"
    if isinstance(step, Alias):
        if any(y.stored is not x.stored for y, x in zip(step.outputs, step.inputs, strict=False)):
            yield f"the view {_name(step)} is not in its operand's memory"
    elif isinstance(step, Launch) and _is_planned(step):
        yield from _of_arrays(step, step.op.operands, step.read)
        yield from _of_arrays(step, step.op.results, step.written)
        yield from _of_calls(step)
    elif isinstance(step, Loop):
        body = step.bodies[1]
        for arrays in zip(body.arguments, body.results, step.outputs, strict=True):
            if len({x.shape for x in arrays}) > 1:
                yield "a loop carries an array in two shapes"
            is_planned = not any(x.stored.is_placed or x.base for x in arrays[::2])
            if is_planned and arrays[0].home and len({x.stored.home for x in arrays}) > 1:
                yield "a loop carries an array at two homes"


def _of_calls(launch: Launch) -> Iterator[str]:
    """The caller answers for the arrays that it has placed."""
    arrays = (*launch.inputs, *launch.outputs)
    if launch.op.device.family != "tensix" or any(x.stored.is_placed for x in arrays):
        return
    try:
        parts = [part for call in launch.calls(has_keywords=False) for part in call.parts()]
    except NoCallError:
        return
    for operand in (each for each in parts if isinstance(each, Operand)):
        x = launch.inputs[operand.place]
        is_whole = math.prod(x.extent) == math.prod(x.stored.extent)
        if is_whole and not x.is_loaded and not launch.op.is_empty and not operand.finds(x):
            yield f"{launch.op.name} takes {operand}, and the array lies otherwise"


def _is_planned(launch: Launch) -> bool:
    """Returns whether the plan has chosen where its arrays are, as it does for its own reshards."""
    return launch.can_move or isinstance(launch.meaning, Stored)


def _of_arrays(launch: Launch, tensors: Sequence[Tensor], arrays: Sequence[Array]) -> Iterator[str]:
    for tensor, x in zip(tensors, arrays, strict=False):
        found = x.tensor(tensor.shape)
        if (tensor.home, tensor.in_banks) != (found.home, found.in_banks):
            yield f"{launch.op.name} looks for an array at {tensor.home}, and it is at {found.home}"
        if tensor.dtype != found.dtype and not x.is_loaded:
            yield f"{launch.op.name} takes an array for {tensor.dtype}, and it is {found.dtype}"


def _of_room(plan: Plan) -> Iterator[str]:
    """Arrays that the caller has placed may not fit, and the clock warns of that."""
    launches = list(plan.launches())
    homes = [
        x.stored for launch in launches for x in (*launch.inputs, *launch.outputs) if x.stored.home
    ]
    if homes and not any(x.is_placed for x in homes) and all(map(_is_planned, launches)):
        footprint = footprint_of(plan)
        needed, room = total([*footprint.arguments, footprint.own]).l1, plan.device._usable_memory
        if needed > room:
            yield f"the plan needs {needed:,} bytes of a core's L1, which has {room:,}"


def _name(step: Step) -> str:
    return step.meaning.name if isinstance(step, Launch | Alias | Host) else type(step).__name__
