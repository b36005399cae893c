"""Counts through control flow that data decides.

The op gets a shadow: a copy that also carries the clock. XLA drops whatever in the copy does not
decide a branch or a trip count. JAX still refers to the ops that it emitted, so none is edited.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.extend.mlir.dialects import stablehlo as hlo

from tessella._jax_versions import mesh_axis_sizes
from tessella.clock._schedule import Scheduler
from tessella.clock._steps import FlowStep, Schedule
from tessella.clock._timeline import Moment, Timeline
from tessella.clock._times import Time, emitted, latest, maximum_over, tensor_type
from tessella.compiler import _collectives, _hlo
from tessella.compiler._hlo import Block, Operation, Value
from tessella.core import _emit, _tags
from tessella.core._scope import without_settings
from tessella.errors import ClockError


class Shadows:
    def __init__(self, module: Any, scheduler: Scheduler) -> None:
        self._module, self._scheduler = module, scheduler
        self._muted_functions: dict[str, str] = {}

    def follow(self, timeline: Timeline, step: FlowStep, now: Moment) -> None:
        """Emits the shadow at the insertion point, and advances `now` to its results."""
        emit = {
            "call": self._call,
            "case": self._case,
            "while": self._while,
            "shard_map": self._shard_map,
        }[step.kind]
        now.tiles, *results = emit(timeline, step, now)
        now.bind(step.results, results)

    def _call(self, timeline: Timeline, step: FlowStep, now: Moment) -> list[Time]:
        """A case with one branch stands for the callee, since it can use the caller's values."""
        name = _hlo.callee(step.op)
        first = _emit.integers(np.zeros((), np.int32))
        shadow = hlo.CaseOp(_time_types(timeline, 1 + len(step.results)), first, 1)
        (block,) = _copy_blocks(self._scheduler.symbols[name].operation, shadow)
        for operand in step.op.operands:
            block.arguments[0].replace_all_uses_with(operand)
            block.erase_argument(0)
        inside, (body,) = Moment(now.tiles, now.values, now.control), step.bodies
        if body.is_planned:  # its steps still name the arguments that the copy has lost
            inside.bind(body.arguments, map(now.when, step.operands))
        self._branch(timeline, block, dataclasses.replace(body, arguments=()), inside)
        return list(shadow.results)

    def _case(self, timeline: Timeline, step: FlowStep, now: Moment) -> list[Time]:
        control = latest([now.control, now.when(*step.operands)])
        types = _time_types(timeline, 1 + len(step.results))
        shadow = hlo.CaseOp(types, step.op.operands[0], len(step.bodies))
        for block, original in zip(_copy_blocks(step.op, shadow), step.bodies, strict=True):
            self._branch(timeline, block, original, Moment(now.tiles, now.values, control))
        tiles, *results = shadow.results
        return [tiles, *(latest([result, control]) for result in results)]

    def _branch(self, timeline: Timeline, block: Block, original: Schedule, inside: Moment) -> None:
        body, end = self._scheduler.block(block, original), _hlo.operations(block)[-1]
        with ir.InsertionPoint(end):
            results = timeline.run(body, [], inside)
            hlo.return_(_emit_all(timeline, [inside.tiles, *results]))
        end.erase()
        self._mute(block)

    def _while(self, timeline: Timeline, step: FlowStep, now: Moment) -> list[Time]:
        op, before = step.op, [now.when(sources) for sources in step.operands]
        pairs = zip(step.bodies[1].arguments, step.bodies[1].results, strict=True)
        changing = [i for i, (argument, sources) in enumerate(pairs) if sources != {argument}]
        extra = _emit_all(timeline, [now.tiles, now.control, *(before[i] for i in changing)])
        types = _time_types(timeline, len(extra))
        shadow = hlo.WhileOp([*op.results.types, *types], [*op.operands, *extra])
        test_block, body_block = _copy_blocks(op, shadow)
        test = self._scheduler.block(test_block, step.bodies[0])
        body = self._scheduler.block(body_block, step.bodies[1])

        def enter(tiles: Time, control: Time, *changed: Time) -> tuple[Moment, list[Time]]:
            """The clock once the condition has been tested on the carried values."""
            carried = dict(enumerate(before)) | dict(zip(changing, changed, strict=True))
            inside = Moment(tiles, now.values)
            inside.control = latest([control, *timeline.run(test, carried.values(), inside)])
            return inside, list(carried.values())

        for time_type in types:
            test_block.add_argument(time_type, op.location)
        arguments = [body_block.add_argument(time_type, op.location) for time_type in types]
        end = _hlo.operations(body_block)[-1]
        with ir.InsertionPoint(end):
            inside, carried = enter(*arguments)
            after = timeline.run(body, carried, inside)
            times = [inside.tiles, inside.control, *(after[i] for i in changing)]
            hlo.return_([*end.operands, *_emit_all(timeline, times)])
        end.erase()
        self._mute(test_block)
        self._mute(body_block)
        final, carried = enter(*list(shadow.results)[len(op.results) :])
        waited = (latest([t, final.control]) if i in changing else t for i, t in enumerate(carried))
        return [final.tiles, *waited]

    def _shard_map(self, timeline: Timeline, step: FlowStep, now: Moment) -> list[Time]:
        """Every device runs its own clock. From outside, one sees the slowest."""
        op, shape = step.op, timeline.start.shape
        ins, axes = _hlo.shardings(op, "in_shardings"), _hlo.manual_axes(op)
        mesh_name = _hlo.mesh_of(op)
        sizes = mesh_axis_sizes(mesh_name, self._scheduler.symbols)
        devices = math.prod(sizes[axis] for axis in axes)

        def sharding(*dimensions: list[str]) -> Any:
            references = ([sdy.AxisRefAttr.get(axis) for axis in d] for d in dimensions)
            closed = [sdy.DimensionShardingAttr.get(each, True) for each in references]
            return sdy.TensorShardingAttr.get(mesh_name, closed)

        extra = _emit_all(timeline, [now.tiles, now.control, *map(now.when, step.operands)])
        count = 1 + len(op.results)
        shadow = sdy.ManualComputationOp(
            [tensor_type(devices, *shape)] * count,
            [*op.operands, *extra],
            sdy.TensorShardingPerValueAttr.get([*ins, *[sharding([], [])] * len(extra)]),
            sdy.TensorShardingPerValueAttr.get([sharding(axes, [], [])] * count),
            op.attributes["manual_axes"],
        )
        (block,) = _copy_blocks(op, shadow)
        body, end = self._scheduler.block(block, step.bodies[0]), _hlo.operations(block)[-1]
        tiles, control, *arguments = (block.add_argument(t.type, op.location) for t in extra)
        with ir.InsertionPoint(end):
            inside = Moment(tiles, {}, control)
            results = timeline.run(body, arguments, inside)
            times = _emit_all(timeline, [inside.tiles, *results])
            sdy.return_([hlo.reshape(tensor_type(1, *shape), time) for time in times])
        end.erase()
        self._mute(block)
        return [maximum_over(result, [0]) for result in shadow.results]

    def _mute(self, block: Block) -> None:
        """A shadow must not be counted again, nor repeat a side effect."""
        for op in _hlo.operations(block):
            if _hlo.composite_name(op) in (_tags.COMPOSITE, _hlo.SHADOW):
                op.attributes["name"] = ir.StringAttr.get(_hlo.SHADOW)
            elif _collectives.is_collective(op):
                _collectives.mute(op)
            elif key := _hlo.CALLEE_ATTRIBUTES.get(op.name):
                muted = self._muted_function(_hlo.attribute(op, key))
                op.attributes[key] = ir.FlatSymbolRefAttr.get(muted)
            elif _hlo.attribute(op, "has_side_effect", False):
                _remove_effect(op)
            else:
                for inner in _hlo.blocks(op):
                    self._mute(inner)

    def _muted_function(self, name: str) -> str:
        if name not in self._muted_functions:
            symbols = self._scheduler.symbols
            copy = symbols[name].operation.clone(ip=False)
            copy.attributes["sym_name"] = ir.StringAttr.get(without_settings(name))
            self._module.body.append(copy)
            self._muted_functions[name] = symbols.insert(copy).value
            self._mute(_hlo.blocks(copy)[0])
        return self._muted_functions[name]


def _remove_effect(op: Operation) -> None:
    tokens = [operand for operand in op.operands if _hlo.is_token(operand)]
    for result in op.results:
        if tokens and _hlo.is_token(result):
            result.replace_all_uses_with(tokens[0])
        elif list(result.uses):
            raise ClockError(
                "cannot count cycles: control flow holds both a kernel and a side effect that "
                "returns data; use measure() inside it"
            )
    op.erase()


def _copy_blocks(original: Operation, shadow: Any) -> list[Block]:
    copy = original.clone(ip=False)
    for source, target in zip(copy.regions, shadow.regions, strict=True):
        source.blocks[0].append_to(target)
    return _hlo.blocks(shadow)


def _time_types(timeline: Timeline, count: int) -> list[Any]:
    return [tensor_type(*timeline.start.shape)] * count


def _emit_all(timeline: Timeline, times: Sequence[Time | None]) -> list[Value]:
    return [emitted(timeline.start if time is None else time) for time in times]
