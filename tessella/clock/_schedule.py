"""Reduces StableHLO to a schedule. An offloaded function's schedule is read from its plan."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tessella._jax_versions import mesh_axis_sizes
from tessella.chips._description import Device
from tessella.clock._steps import (
    ClockStep,
    FlowKind,
    FlowStep,
    Key,
    LaunchStep,
    ReadStep,
    Schedule,
    Sources,
    launches_of,
    refuse_untagged,
    union,
)
from tessella.compiler import _collectives, _hlo
from tessella.compiler._hlo import Block, Operation
from tessella.compiler._second_stage import lacking_kernels, planned
from tessella.compiler.plan import _ir
from tessella.core import _tags
from tessella.core._op import Op
from tessella.core._scope import Settings, settings_of
from tessella.errors import ClockError

_PLUMBING = ("constant", "sharding_constraint", "optimization_barrier")
_FLOW = ("stablehlo.while", "stablehlo.case", "sdy.manual_computation")


class Scheduler:
    """Schedules the blocks of one module. JAX's own collectives name no chip, and get `device`."""

    def __init__(self, symbols: Any, device: Device, *, counts_reads: bool) -> None:
        self.symbols, self.device, self.counts_reads = symbols, device, counts_reads
        self.host_ops: set[str] = set()
        self.plans: dict[str, _ir.Plan] = {}
        """Those of the offloaded functions that have been met, by their names."""
        self._functions: dict[str, Schedule] = {}
        self._sources: dict[Key, Sources] = {}

    def on(self, device: Device) -> Scheduler:
        """Returns a scheduler for another chip. It need not make the plans again."""
        other = Scheduler(self.symbols, device, counts_reads=self.counts_reads)
        other.plans = self.plans
        return other

    def sources(self, value: Key) -> Sources:
        return self._sources.get(value, frozenset([value]))

    def function(self, name: str) -> Schedule:
        if name not in self._functions:
            if settings := settings_of(name):
                plan = self.plans.get(name) or self._planned(name, settings)
                self._functions[name] = dataclasses.replace(self._of_plan(plan), plan=plan)
            else:
                self._functions[name] = self.block(_hlo.blocks(self.symbols[name].operation)[0])
        return self._functions[name]

    def block(self, block: Block, original: Schedule | None = None) -> Schedule:
        """`original` is the schedule of the block that this one is a copy of."""
        if original and original.is_planned:
            return original.for_copy(block)
        *body, end = _hlo.operations(block)
        steps = self.steps(body)
        return Schedule(list(block.arguments), steps, [self.sources(v) for v in end.operands])

    def steps(self, ops: Iterable[Operation]) -> list[ClockStep]:
        return [step for op in ops for step in self._of_op(op)]

    def _at(self, op: Operation, operands: Iterable[Key], results: Iterable[Key]) -> ClockStep:
        return ClockStep(op=op, operands=list(map(self.sources, operands)), results=list(results))

    # StableHLO

    def _of_op(self, op: Operation) -> Sequence[ClockStep]:
        at, composite = self._at(op, op.operands, op.results), _hlo.composite_name(op)
        if composite == _tags.COMPOSITE and isinstance(_tags.tag_of(op), _tags.Computed):
            return self._call(at, "call", self.function(_hlo.ops_of(op, self.symbols)))
        if composite == _tags.COMPOSITE:
            return self._tagged(at, _tags.tag_of(op))
        if composite == _hlo.SHADOW:
            return self._on_host(at)
        if op.name in _hlo.CALLEE_ATTRIBUTES:
            return self._call(at, "call", self.function(_hlo.callee(op)))
        if _collectives.is_collective(op):
            return self._tagged(at, _collectives.tag(op, self.symbols, self.device))
        bodies = [self.block(each) for each in _hlo.blocks(op)]
        if any(body.steps for body in bodies) or op.name in _FLOW:
            return self._control(at, bodies)
        self._note_host_op(op)
        captured = [union(body.results) - set(body.arguments) for body in bodies]
        return self._on_host(dataclasses.replace(at, operands=[*at.operands, *captured]))

    def _tagged(self, at: ClockStep, tag: _tags.Tag) -> Sequence[ClockStep]:
        if isinstance(tag, _tags.Unpriced):
            raise ClockError(f"cannot count cycles: {tag.reason}")
        if isinstance(tag, _tags.OnHost):
            self.host_ops.add(tag.name)
        if isinstance(tag, _tags.CounterRead):  # the last operand is the count itself
            if self.counts_reads:
                return [ReadStep(**vars(at) | {"operands": at.operands[:-1]}, counter=tag)]
            return self._passes(at, [*at.operands[:-1], frozenset()])
        if not isinstance(tag, Op) or tag.is_empty:
            return self._on_host(at)
        if tag.only_loads and all(map(_hlo.is_program_input, at.operands[-1])):
            return self._on_host(at)
        return self._launches(at, tag, tag.expanded())

    # Plans

    def _planned(self, function: str, settings: Settings) -> _ir.Plan:
        plan = planned(self.symbols, function, settings)
        if lacking := lacking_kernels(plan):
            if settings.strict:
                raise ClockError(f"cannot count cycles: {lacking}")
            warnings.warn(lacking, stacklevel=2)
        self.plans[function] = plan
        return plan

    def _of_plan(self, plan: _ir.Plan) -> Schedule:
        steps = [each for step in plan.steps for each in self._of_step(step)]
        results = [self.sources(y) for y in plan.results]
        return Schedule(plan.arguments, steps, results, is_planned=True)

    def _of_step(self, step: _ir.Step) -> Sequence[ClockStep]:
        if step.site is None:
            return ()
        op, callers, positions = step.site
        at = self._at(op, step.inputs, step.outputs)
        if isinstance(step, _ir.Launch) and step.kernels:
            return self._launches(at, step.op, step.kernels, callers)
        if isinstance(step, _ir.Control):
            flows = self._control(at, [self._of_plan(body) for body in step.bodies])
            return [_within(flow, callers, positions) for flow in flows]
        if isinstance(step, _ir.Host) and step.tag:
            return self._tagged(at, _tags.Included() if isinstance(step.tag, Op) else step.tag)
        if isinstance(step, _ir.Host) and step.lacks_kernel:
            self._note_host_op(op)
        return self._on_host(at)

    # Both

    def _launches(
        self, at: ClockStep, call: Op, kernels: Sequence[Op], callers: Sequence[Operation] = ()
    ) -> Sequence[ClockStep]:
        first = LaunchStep(**vars(at), request=call, callers=callers)
        if _collectives.is_collective(at.op):
            return [dataclasses.replace(first, collective=at.op)]
        if call.joins_chips:
            function = self.symbols[_hlo.callee(at.op)].operation
            if collective := _collectives.inside(function, self.symbols):
                return [dataclasses.replace(first, collective=collective)]
        return launches_of(call, kernels, first)

    def _on_host(self, at: ClockStep) -> Sequence[ClockStep]:
        return self._passes(at, [union(at.operands)] * len(at.results))

    def _passes(self, at: ClockStep, results: Sequence[Sources]) -> Sequence[ClockStep]:
        """Notes what passes through an op that is no step."""
        self._sources.update(zip(at.results, results, strict=True))
        return ()

    def _call(self, at: ClockStep, kind: FlowKind, body: Schedule) -> Sequence[FlowStep]:
        if not body.steps:
            self._passes(at, body.results_from(at.operands))
            return ()
        runs = (body, 1) if body.is_static else None
        return [FlowStep(**vars(at), kind=kind, bodies=[body], runs=runs)]

    def _control(self, at: ClockStep, bodies: list[Schedule]) -> Sequence[FlowStep]:
        if at.op.name == "sdy.manual_computation":
            if bodies[0].steps and self._leaves_axes_free(at.op):
                refuse_untagged(bodies[0].steps)
            return self._call(at, "shard_map", bodies[0])
        if any(body.steps for body in bodies):
            return [_branching(at, bodies)]
        if at.op.name == "stablehlo.while":
            self._passes(at, _through_loop(list(at.operands), *bodies))
        else:
            branches = zip(*(body.results for body in bodies), strict=True)
            self._passes(at, [union([*at.operands, *each]) for each in branches])
        return ()

    def _leaves_axes_free(self, shard_map: Operation) -> bool:
        sizes = mesh_axis_sizes(_hlo.mesh_of(shard_map), self.symbols)
        return any(
            size > 1 for axis, size in sizes.items() if axis not in _hlo.manual_axes(shard_map)
        )

    def _note_host_op(self, op: Operation) -> None:
        if op.name == "stablehlo.custom_call":
            self._check_transparent(op)
        if (name := op.name.partition(".")[2]) not in _PLUMBING:
            self.host_ops.add(name)

    def _check_transparent(self, op: Operation) -> None:
        target = _hlo.attribute(op, "call_target_name")
        returns_data = not all(map(_hlo.is_token, op.results))
        called = _hlo.called_functions(op)
        if (
            ("python" in target and returns_data)
            or target == "CustomSPMDPartitioning"
            or any(self.function(name).steps for name in called)
        ):
            raise ClockError(
                f"cannot count cycles: a callback or custom call ({target}) may hide kernels; "
                "move it out of the function, or use measure() on the parts around it"
            )


def _within(flow: FlowStep, callers: Sequence[Operation], positions: Sequence[int]) -> FlowStep:
    """Puts a plan's control flow back into its calls, since a shadow needs their values."""
    flow = dataclasses.replace(flow, position=positions[-1])
    for caller, position in reversed(list(zip(callers, positions, strict=False))):
        body = Schedule((), [flow], [frozenset([y]) for y in flow.results], is_planned=True)
        flow = FlowStep(
            op=caller,
            operands=(),
            results=flow.results,
            kind="call",
            bodies=[body],
            runs=(body, 1) if flow.runs else None,
            position=position,
        )
    return flow


def _branching(at: ClockStep, bodies: list[Schedule]) -> FlowStep:
    op = at.op
    if op.name == "stablehlo.case":
        index = _hlo.constant_integer(op.operands[0])
        taken = bodies[index] if index is not None and 0 <= index < len(bodies) else None
        runs = (taken, 1) if taken and taken.is_static else None
        return FlowStep(**vars(at), kind="case", bodies=bodies, runs=runs)
    if op.name != "stablehlo.while" or bodies[0].steps:
        where = "the condition of a while_loop" if op.name == "stablehlo.while" else op.name
        raise ClockError(f"cannot count cycles: a kernel is inside {where}; call it outside")
    count = _hlo.trip_count(op) if bodies[1].is_static else None
    runs = None if count is None else (bodies[1], count)
    return FlowStep(**vars(at), kind="while", bodies=bodies, runs=runs)


def _through_loop(carried: list[Sources], test: Schedule, body: Schedule) -> list[Sources]:
    """Returns what each result of a loop without steps may come from, after any number of trips."""
    while True:
        (decision,) = test.results_from(carried)
        trips = zip(carried, body.results_from(carried), strict=True)
        grown = [before | after | decision for before, after in trips]
        if grown == carried:
            return carried
        carried = grown
