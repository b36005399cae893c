"""Reads the clock while a function is being lowered, by walking the ops emitted so far."""

import math
from collections.abc import Sequence

import jax
from jax.interpreters import mlir

from tessella._jax_versions import device_count
from tessella.chips._description import Device
from tessella.kernels._request import Request
from tessella.ops._clock import _hlo
from tessella.ops._clock._hlo import Block, Value
from tessella.ops._clock._schedule import (
    Scheduler,
    refuse_respread_kernels,
    refuse_untagged,
)
from tessella.ops._clock._shadows import Shadows
from tessella.ops._clock._timeline import Moment, Timeline
from tessella.ops._clock._times import Time
from tessella.ops._tags import CounterRead


class Reader:
    """The clock of one block. It remembers how far it has got, so each op is walked once."""

    def __init__(
        self,
        ctx: mlir.LoweringRuleContext,
        block: Block,
        device: Device,
        *,
        counts_reads: bool,
        tallied: Sequence[Request] = (),
    ) -> None:
        self._block, self._walked = block, 0
        mesh = jax.sharding.get_abstract_mesh()
        free = (size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        self._is_partly_manual = bool(mesh.manual_axes) and math.prod(free) > 1
        self._devices = 1 if mesh.manual_axes else device_count(ctx)
        self._scheduler = Scheduler(
            ctx.module_context.symbol_table, device, counts_reads=counts_reads
        )
        shadows = Shadows(ctx.module_context.module, self._scheduler)
        self._timeline = Timeline(device, shadows.follow, tallied)
        self._now = Moment(self._timeline.start)

    def tiles_done(self) -> Time:
        ops = _hlo.operations(self._block)
        steps, self._walked = self._scheduler.steps(ops[self._walked :]), len(ops)
        refuse_respread_kernels(steps, self._devices)
        if self._is_partly_manual:
            refuse_untagged(steps)
        self._timeline.advance(steps, self._now)
        return self._now.tiles

    def read(self, counter: CounterRead, operands: Sequence[Value]) -> Time:
        self.tiles_done()
        sources = [self._scheduler.sources(operand) for operand in operands]
        return self._timeline.read_time(counter, sources, self._now)
