"""Reduces StableHLO to a schedule: the launches, the reads, and the control flow around them.

Host ops vanish, but what passes through them is kept. A value's `Sources` are the results of
steps, and the block arguments, that it was computed from.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from tessella._frozen import Frozen
from tessella._jax_versions import mesh_axis_sizes
from tessella.chips._description import Device
from tessella.clock import _collectives
from tessella.compiler import _hlo
from tessella.compiler._hlo import Block, Operation, Value
from tessella.compiler._second_stage import lacking_kernels, selected
from tessella.core import _tags
from tessella.core._op import Op
from tessella.core._scope import Settings, settings_of
from tessella.core.graph._graph import Graph, GraphNode
from tessella.errors import ClockError

Sources = frozenset[Value]

_PLUMBING = ("constant", "sharding_constraint", "optimization_barrier")


class Step(Frozen):
    op: Operation
    operands: list[Sources]


class Launch(Step):
    request: Op
    collective: Operation | None = None
    """The op that names the chips which it waits for."""
    part_of: Op | None = None
    """The call that it is one of the launches of, outside `offload`."""

    @property
    def is_tagged(self) -> bool:
        """If not, its shapes are StableHLO's, which are one chip's only under manual axes."""
        return _hlo.composite_name(self.op) == _tags.COMPOSITE


class Read(Step):
    counter: _tags.CounterRead


class Flow(Step):
    """Control flow with steps inside."""

    kind: Literal["call", "shard_map", "while", "case"]
    bodies: list[Schedule]
    runs: tuple[Schedule, int] | None
    """Which body runs and how often, if no data decides that here or further in."""


class Schedule(Frozen):
    arguments: list[Value]
    steps: list[Step]
    results: list[Sources]
    graph: Graph | None
    """With the kernels of its ordinary ops, if it is offloaded."""

    @property
    def is_static(self) -> bool:
        return all(step.runs for step in self.steps if isinstance(step, Flow))

    def results_from(self, operands: Sequence[Sources]) -> list[Sources]:
        """The results' sources in the caller's terms."""
        passed = dict(zip(self.arguments, operands, strict=True))
        return [_union([passed.get(s, frozenset([s])) for s in each]) for each in self.results]


def possible_launches(steps: Iterable[Step]) -> Iterator[Launch]:
    """In program order."""
    for step in steps:
        if isinstance(step, Launch):
            yield step
        elif isinstance(step, Flow):
            for body in step.bodies:
                yield from possible_launches(body.steps)


def refuse_untagged(steps: Iterable[Step]) -> None:
    """For steps under a `shard_map` that leaves some mesh axes to the compiler."""
    if not all(launch.is_tagged for launch in possible_launches(steps)):
        raise ClockError(
            "cannot count cycles: a collective or an offloaded op is in a shard_map over only some "
            "mesh axes, so its size on one chip is unknown; map over all of them"
        )


def refuse_respread_kernels(steps: Iterable[Step], devices: int) -> None:
    """For steps outside any `shard_map`, in a program for so many devices."""
    for step in steps:
        if isinstance(step, Flow) and step.kind != "shard_map":
            for body in step.bodies:
                refuse_respread_kernels(body.steps, devices)
        elif isinstance(step, Launch) and not step.is_tagged and devices > 1:
            raise ClockError(
                f"cannot count cycles: the compiler chooses how an offloaded op is spread over "
                f"{devices} devices; use shard_map"
            )
        elif isinstance(step, Launch) and step.is_tagged:
            attributes = step.op.attributes["composite_attributes"]
            if _tags.DEVICES in attributes and int(attributes[_tags.DEVICES].value) < devices:
                raise ClockError(
                    f"cannot count cycles: the compiler chooses how an exported kernel, or one "
                    f"traced without the mesh, is spread over {devices} devices; call it in a "
                    "shard_map, or export or trace it for this mesh"
                )


class Scheduler:
    """Schedules the blocks of one module. JAX's own collectives name no chip, and get `device`."""

    def __init__(self, symbols: Any, device: Device, *, counts_reads: bool) -> None:
        self.symbols, self.device, self.counts_reads = symbols, device, counts_reads
        self.host_ops: set[str] = set()
        self._functions: dict[str, Schedule] = {}
        self._sources: dict[Value, Sources] = {}

    def sources(self, value: Value) -> Sources:
        return self._sources.get(value, frozenset([value]))

    def function(self, name: str, graph: Graph | None = None) -> Schedule:
        (block,) = _hlo.blocks(self.symbols[name].operation)
        if graph is not None:  # that depends on the caller's arrays
            return self.block(block, graph)
        if name not in self._functions:
            settings = settings_of(name)
            graph = self._selected(name, settings) if settings else None
            self._functions[name] = self.block(block, graph)
        return self._functions[name]

    def _selected(self, function: str, settings: Settings) -> Graph:
        graph = selected(self.symbols, function, settings)
        if lacking := lacking_kernels(graph):
            if settings.strict:
                raise ClockError(f"cannot count cycles: {lacking}")
            warnings.warn(lacking, stacklevel=2)
        return graph

    def block(self, block: Block, graph: Graph | None = None) -> Schedule:
        *body, end = _hlo.operations(block)
        steps = self.steps(body, graph)
        return Schedule(
            list(block.arguments), steps, [self.sources(v) for v in end.operands], graph
        )

    def steps(self, ops: Iterable[Operation], graph: Graph | None = None) -> list[Step]:
        nodes = graph.nodes if graph else itertools.repeat(None)
        return [step for each in zip(ops, nodes, strict=False) for step in self._steps(*each)]

    def _steps(self, op: Operation, node: GraphNode | None) -> Sequence[Step]:
        operands = [self.sources(value) for value in op.operands]
        if node and node.launches:
            launches, whole = node.launches, None
        elif (step := self._step(op, operands, node)) is None:
            return []
        elif isinstance(step, Launch) and not step.collective:
            launches, whole = step.request.expanded(), step.request
        else:
            return [step]
        # Each waits for the one before, which has given the op's results their time.
        later = [*operands, frozenset(op.results)]
        return [
            Launch(op, later if i else operands, each, None, whole)
            for i, each in enumerate(launches)
        ]

    def _step(self, op: Operation, operands: list[Sources], node: GraphNode | None) -> Step | None:
        if node and (node.is_free or node.op):
            return self._on_host(op, operands)
        composite, regions = _hlo.composite_name(op), node.regions if node else []
        if replaced := _hlo.replaced_function(op, self.symbols):
            return self._call(op, operands, "call", self.function(replaced, *regions))
        if composite == _tags.COMPOSITE:
            return self._tagged(op, operands)
        if composite == _hlo.SHADOW:
            return self._on_host(op, operands)
        if op.name in _hlo.CALLEE_ATTRIBUTES:
            callee = self.function(_hlo.callee(op), *regions)
            return self._call(op, operands, "call", callee)
        if _collectives.is_collective(op):
            request = _collectives.request(op, self.symbols, self.device)
            if request is None or request.is_empty:
                return self._on_host(op, operands)
            return Launch(op, operands, request, op)
        if op.name == "stablehlo.custom_call":
            self._check_transparent(op)
        bodies = [self.block(*each) for each in itertools.zip_longest(_hlo.blocks(op), regions)]
        if op.name == "sdy.manual_computation":
            if bodies[0].steps and self._leaves_axes_free(op):
                refuse_untagged(bodies[0].steps)
            return self._call(op, operands, "shard_map", bodies[0])
        if any(body.steps for body in bodies):
            return _branching(op, operands, bodies)
        if op.name == "stablehlo.while":
            return self._passes(op, _through_loop(operands, *bodies))
        if op.name == "stablehlo.case":
            branches = zip(*(body.results for body in bodies), strict=True)
            return self._passes(op, [_union([*operands, *each]) for each in branches])
        if (name := op.name.partition(".")[2]) not in _PLUMBING:
            self.host_ops.add(name)
        captured = (_union(body.results) - set(body.arguments) for body in bodies)
        return self._on_host(op, [*operands, *captured])

    def _on_host(self, op: Operation, operands: Sequence[Sources]) -> Step | None:
        return self._passes(op, [_union(operands)] * len(op.results))

    def _passes(self, op: Operation, results: Sequence[Sources]) -> Step | None:
        """An op that is no step."""
        self._sources.update(zip(op.results, results, strict=True))
        return None

    def _tagged(self, op: Operation, operands: list[Sources]) -> Step | None:
        tag = _tags.tag_of(op)
        if isinstance(tag, _tags.Unpriced):
            raise ClockError(f"cannot count cycles: {tag.reason}")
        if isinstance(tag, _tags.OnHost):
            self.host_ops.add(tag.name)
        if isinstance(tag, _tags.CounterRead) and self.counts_reads:
            return Read(op, operands[:-1], tag)  # the last operand is the count itself
        if isinstance(tag, _tags.CounterRead):
            return self._passes(op, [*operands[:-1], frozenset()])
        if (
            not isinstance(tag, Op)
            or tag.is_empty
            or (tag.only_loads and all(map(_hlo.is_program_input, operands[-1])))
        ):
            return self._on_host(op, operands)
        if not tag.joins_chips:
            return Launch(op, operands, tag)
        function = self.symbols[_hlo.callee(op)].operation
        return Launch(op, operands, tag, _collectives.inside(function, self.symbols))

    def _call(
        self,
        op: Operation,
        operands: list[Sources],
        kind: Literal["call", "shard_map"],
        body: Schedule,
    ) -> Step | None:
        if body.steps:
            return Flow(op, operands, kind, [body], (body, 1) if body.is_static else None)
        return self._passes(op, body.results_from(operands))

    def _leaves_axes_free(self, shard_map: Operation) -> bool:
        sizes = mesh_axis_sizes(_hlo.mesh_of(shard_map), self.symbols)
        return any(
            size > 1 for axis, size in sizes.items() if axis not in _hlo.manual_axes(shard_map)
        )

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


def _branching(op: Operation, operands: list[Sources], bodies: list[Schedule]) -> Flow:
    if op.name == "stablehlo.case":
        index = _hlo.constant_integer(op.operands[0])
        taken = bodies[index] if index is not None and 0 <= index < len(bodies) else None
        return Flow(op, operands, "case", bodies, (taken, 1) if taken and taken.is_static else None)
    if op.name != "stablehlo.while" or bodies[0].steps:
        where = "the condition of a while_loop" if op.name == "stablehlo.while" else op.name
        raise ClockError(f"cannot count cycles: a kernel is inside {where}; call it outside")
    count = _hlo.trip_count(op) if bodies[1].is_static else None
    return Flow(op, operands, "while", bodies, None if count is None else (bodies[1], count))


def _through_loop(carried: list[Sources], test: Schedule, body: Schedule) -> list[Sources]:
    """What each result of a loop without steps may come from, after any number of trips."""
    while True:
        (decision,) = test.results_from(carried)
        trips = zip(carried, body.results_from(carried), strict=True)
        grown = [before | after | decision for before, after in trips]
        if grown == carried:
            return carried
        carried = grown


def _union(sets: Sequence[Sources]) -> Sources:
    return sets[0] if len(sets) == 1 else frozenset().union(*sets)
