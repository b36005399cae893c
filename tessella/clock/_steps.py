"""A schedule: the launches, the reads of counters, and the control flow around them.

Host ops vanish, but what passes through them is kept. A value's `Sources` are the results of
steps, and the arguments, that it was computed from.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Literal

from tessella._frozen import Frozen
from tessella.compiler import _hlo
from tessella.compiler._hlo import Block, Operation
from tessella.compiler.plan._ir import Plan
from tessella.core import _tags
from tessella.core._op import Op
from tessella.errors import ClockError

Key = Hashable
"""A value of StableHLO's, or an array of a plan."""
Sources = frozenset[Key]
FlowKind = Literal["call", "shard_map", "while", "case"]


class ClockStep(Frozen, kw_only=True, eq=False):
    op: Operation
    operands: Sequence[Sources]
    results: Sequence[Key]


class LaunchStep(ClockStep, kw_only=True, eq=False):
    request: Op
    collective: Operation | None = None
    """The op that names the chips which it waits for."""
    part_of: Op | None = None
    """The call that it is one of the kernels of."""
    callers: Sequence[Operation] = ()
    """The calls that lead to its op, if a plan has taken it out of them."""

    @property
    def is_tagged(self) -> bool:
        """Whether its shapes are one chip's. StableHLO's are that only under manual axes."""
        return _hlo.composite_name(self.op) == _tags.COMPOSITE


class ReadStep(ClockStep, kw_only=True, eq=False):
    counter: _tags.CounterRead


class FlowStep(ClockStep, kw_only=True, eq=False):
    """Control flow with steps inside."""

    kind: FlowKind
    bodies: list[Schedule]
    runs: tuple[Schedule, int] | None
    """Which body runs and how often, if no data decides that here or further in."""
    position: int = 0
    """For a plan's, the place of its op in its block."""


class Schedule(Frozen, eq=False):
    arguments: Sequence[Key]
    steps: list[ClockStep]
    results: list[Sources]
    is_planned: bool = False
    """Whether it comes from a plan, so that its keys are no values of StableHLO's."""
    plan: Plan | None = None
    """The plan, if it is that of a whole offloaded function."""

    @property
    def is_static(self) -> bool:
        return all(step.runs for step in self.steps if isinstance(step, FlowStep))

    def results_from(self, operands: Sequence[Sources]) -> list[Sources]:
        """Returns the results' sources in the caller's terms."""
        passed = dict(zip(self.arguments, operands, strict=True))
        return [union([passed.get(s, frozenset([s])) for s in each]) for each in self.results]

    def for_copy(self, block: Block) -> Schedule:
        """Returns a planned schedule whose control flow is that of a copy of its block."""
        ops = _hlo.operations(block)
        steps = [
            dataclasses.replace(step, op=ops[step.position]) if isinstance(step, FlowStep) else step
            for step in self.steps
        ]
        return dataclasses.replace(self, steps=steps)


def union(sets: Sequence[Sources]) -> Sources:
    return sets[0] if len(sets) == 1 else frozenset().union(*sets)


def launches_of(call: Op, kernels: Sequence[Op], first: LaunchStep) -> list[LaunchStep]:
    """Returns a step for each kernel of a call. Each waits for the one before."""
    later = [*first.operands, frozenset(first.results)]
    return [
        dataclasses.replace(
            first, operands=later if i else first.operands, request=each, part_of=call
        )
        for i, each in enumerate(kernels)
    ]


def possible_launches(steps: Iterable[ClockStep]) -> Iterator[LaunchStep]:
    """Yields them in program order."""
    for step in steps:
        if isinstance(step, LaunchStep):
            yield step
        elif isinstance(step, FlowStep):
            for body in step.bodies:
                yield from possible_launches(body.steps)


def refuse_untagged(steps: Iterable[ClockStep]) -> None:
    """Checks steps under a `shard_map` that leaves some mesh axes to the compiler."""
    if not all(launch.is_tagged for launch in possible_launches(steps)):
        raise ClockError(
            "cannot count cycles: a collective or an offloaded op is in a shard_map over only some "
            "mesh axes, so its size on one chip is unknown; map over all of them"
        )


def refuse_respread_kernels(steps: Iterable[ClockStep], devices: int) -> None:
    """Checks steps outside any `shard_map`, in a program for so many devices."""
    for step in steps:
        if isinstance(step, FlowStep) and step.kind != "shard_map":
            for body in step.bodies:
                refuse_respread_kernels(body.steps, devices)
        elif isinstance(step, LaunchStep) and not step.is_tagged and devices > 1:
            raise ClockError(
                f"cannot count cycles: the compiler chooses how an offloaded op is spread over "
                f"{devices} devices; use shard_map, or explicit axes that shard only a batch whose "
                "examples the function keeps apart"
            )
        elif isinstance(step, LaunchStep) and step.is_tagged:
            attributes = step.op.attributes["composite_attributes"]
            if _tags.DEVICES in attributes and int(attributes[_tags.DEVICES].value) < devices:
                raise ClockError(
                    f"cannot count cycles: the compiler chooses how an exported kernel, or one "
                    f"traced without the mesh, is spread over {devices} devices; call it in a "
                    "shard_map, or export or trace it for this mesh"
                )
