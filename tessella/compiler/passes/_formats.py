"""Gives each array its format, and each kernel its options.

A kernel that has the chip's values takes both from its tag, where the first stage settled them. Any
other takes them from its scope, by the rule that the first stage goes by.
"""

import dataclasses
import functools
from collections.abc import Sequence

from tessella.compiler.plan._ir import Branch, Launch, Loop, Plan, Step
from tessella.core._scope import Settings
from tessella.core._stock import StockOp
from tessella.core._stored import Array
from tessella.core._tags import MODELLED, XLA
from tessella.ops.collective._op import Collective
from tessella.ops.conv._op import Conv
from tessella.ops.gather._op import Gather


def with_formats(plan: Plan, settings: Settings) -> Plan:
    formats = _Formats(plan)
    for body in plan.nested():
        for x in body.arguments if body is not plan else ():
            formats.store(x, None if x.is_weight else settings.activations)
        for step in body.body:
            if isinstance(step, Launch) and step.can_move:
                formats.note(step)
            elif isinstance(step, Loop):
                given = (x for x in step.inputs if x.stored in plan.arguments and not x.is_weight)
                for x in (each for each in (*given, *step.outputs) if each.size > 1):
                    formats.store(x, settings.activations)
            elif isinstance(step, Branch):
                for y in (each for each in step.outputs if each.size > 1):
                    formats.store(y, settings.activations)
    changes: dict[Array, dict[str, object]] = {
        x: {"narrowed_to": n} for x, n in formats.names.items()
    }
    plan = plan.with_arrays(changes)
    return plan.with_steps(functools.partial(_with_upload, plan.given)).with_steps(_settled)


def _with_upload(arguments: set[Array], step: Step) -> Sequence[Step]:
    """Tells a convolution that its image comes from the host, which can pad its pixels."""
    if not (isinstance(step, Launch) and isinstance(step.op, Conv) and step.can_move):
        return [step]
    x = step.read[0]
    is_uploaded = x.stored in arguments and not (
        x.is_loaded or x.stored.is_placed or x.is_broadcast
    )
    return [dataclasses.replace(step, op=dataclasses.replace(step.op, is_uploaded=is_uploaded))]


class _Formats:
    def __init__(self, plan: Plan) -> None:
        self.names: dict[Array, str] = {}
        self._given = plan.given

    def of(self, x: Array) -> str | None:
        return x.stored.narrowed_to or self.names.get(x.stored)

    def store(self, x: Array, name: str | None) -> None:
        """The first format that an array gets is the one that it keeps."""
        if name and "float" in x.stored.dtype and not (self.of(x) or x.stored.is_placed):
            self.names[x.stored] = name

    def note(self, launch: Launch) -> None:
        activations, kernel = launch.settings.activations, launch.settled
        for place, x in enumerate(launch.inputs):
            if x.stored.is_weight:
                self.store(x, _weights_format(launch, place))
            elif x.stored in self._given and x.stored.size > 1:
                self.store(x, activations)
        op = launch.op
        if isinstance(op, Collective):  # it sends and writes the format that it reads
            self.store(launch.written[0], self.of(launch.read[0]))
            return
        kept = (
            self.of(launch.read[0])
            if isinstance(op, StockOp) and op.keeps_format and launch.read
            else None
        )
        for y, tensor in zip(launch.written, kernel.results if kernel else (), strict=False):
            self.store(y, tensor.dtype if tensor.dtype != y.dtype or activations else None)
        for y in launch.outputs:
            self.store(y, kept or activations)


def _weights_format(launch: Launch, place: int) -> str | None:
    if launch.op.name == "concat":  # it becomes a part of the activations
        return launch.settings.activations
    operand = launch.operands.index(place) if place in launch.operands else None
    kernel = launch.settled
    if kernel and operand is not None and operand < len(kernel.operands):
        return kernel.operands[operand].dtype
    return launch.settings.weights_format(
        is_matrix=operand is not None and launch.op.is_matrix(operand)
    )


def _settled(step: Step) -> Sequence[Step]:
    if not isinstance(step, Launch):
        return [step]
    op = step.op
    if step.can_move:
        operands = list(op.operands)
        for operand, (place, x) in enumerate(zip(step.operands, step.read, strict=True)):
            is_loaded = x.is_weight or (x.is_constant and x.size > 1 and step.settled is not None)
            is_open = is_loaded and "float" in x.dtype and not x.stored.is_placed
            name = (_weights_format(step, place) if is_open else None) or x.format
            operands[operand] = dataclasses.replace(operands[operand], dtype=name)
        op = dataclasses.replace(step, op=op.relocated(operands, op.results)).fitted().op
    if isinstance(op, Gather) and op.name == "gather" and step.can_move:
        op = dataclasses.replace(op, is_loaded=step.inputs[0].is_weight)
    if kernel := step.settled:
        op = op.settled_as(kernel)
    elif step.bound:
        op = op.known_as(step.bound.bits)
    elif (
        step.settings.values == "chip"
        and isinstance(op, StockOp)
        and op.bits == XLA
        and not op.rounds
    ):
        op = op.known_as(MODELLED)
    op = op.within(step.settings).for_launch(step.meaning, step.inputs)
    return [dataclasses.replace(step, op=op)]
