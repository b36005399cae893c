"""The counter primitive: (*xs) -> (*xs, t). Its lowering works out t from the ops so far."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tessella._frozen import Frozen
from tessella._jax_versions import device_count, once_per_module
from tessella.chips._description import Device
from tessella.clock._memory import checked_memory
from tessella.clock._schedule import Scheduler
from tessella.clock._shadows import Shadows
from tessella.clock._steps import ClockStep, refuse_respread_kernels, refuse_untagged
from tessella.clock._timeline import Moment, Timeline
from tessella.clock._times import Time, counter_words
from tessella.compiler import _hlo
from tessella.compiler._hlo import MEASURE_SCOPE, Block, Value
from tessella.core import _tags
from tessella.core._emit import emit_tagged
from tessella.core._op import Op
from tessella.core._primitive import Batched, Pair, Rules, primitive, zero_like
from tessella.core._tags import CounterRead
from tessella.errors import ClockError

PROFILE_SCOPE = f"{MEASURE_SCOPE}_for_profile"
"""The same, around a function that has already been lowered as the outermost one."""


class Total(Frozen):
    """The cycles of a whole function on every tile, then how often each of `tallied` was launched.

    Unlike a `CounterRead` it is no instruction of the chip's, and costs nothing.
    """

    device: Device
    tallied: tuple[Op, ...] = ()

    @property
    def tiles(self) -> range:
        return range(self.device.num_tiles + len(self.tallied))


class _Place(Frozen):
    """Where a counter is being lowered.

    A jit is lowered after the call that traced it has returned, and JAX's transformations rebuild
    it. Only its name comes through both, so that is how a measured function is known.
    """

    function: str
    """The function whose own block it is in. It is empty in a loop, a branch or a `shard_map`."""
    program: str

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, block: Block) -> "_Place":
        owner = block.owner.operation
        function = _hlo.attribute(owner, "sym_name") if owner.name == "func.func" else ""
        return cls(function, _hlo.attribute(ctx.module_context.module.operation, "sym_name", ""))

    @property
    def is_measured_function(self) -> bool:
        """The outermost function is always `main`, and its jit names the program."""
        return MEASURE_SCOPE in (self.program if self.function == "main" else self.function)

    @property
    def may_read_the_clock(self) -> bool:
        return self.function == "main" or PROFILE_SCOPE in self.program


class Count(Rules):
    primitive_name = "cycle_count"
    hands_on = True
    counter: _tags.CounterRead | Total | None
    """None once dead-code elimination has removed t."""

    def run(self, *xs: Any) -> Any:
        if self.counter is None:
            return xs
        raise ClockError("cycle_count needs jax.jit; outside it, use tessella.measure(fn)(*args)")

    def result_types(self, *xs: Any) -> Any:
        if (counter := self.counter) is None:
            return xs
        mesh = xs[0].sharding.mesh if xs else jax.sharding.get_abstract_mesh()
        words = jax.core.ShapedArray(
            (len(counter.tiles), 2), np.uint32, sharding=jax.NamedSharding(mesh, jax.P(None, None))
        )
        # Devices may take different branches, so t varies over every manual axis.
        varying = words.manual_axis_type.update(varying=frozenset(mesh.manual_axes))
        return *xs, words.update(manual_axis_type=varying)

    def lower(self, ctx: mlir.LoweringRuleContext, *xs: Any) -> Any:
        if (counter := self.counter) is None:
            return xs
        block = ir.InsertionPoint.current.block
        place = _Place.of(ctx, block)
        if isinstance(counter, Total):
            if not place.is_measured_function:
                raise ClockError("a transformation has taken measure() apart; apply measure last")
            reader = Reader(ctx, block, counter.device, counts_reads=False, tallied=counter.tallied)
            done = reader.tiles_done()
            if not counter.tallied:  # `profile` has looked already
                reader.check_memory(xs)
            return *xs, counter_words(done, counter.tiles)
        if not place.may_read_the_clock:
            raise ClockError(
                "cycle_count must be in the outermost jitted function; in an inner jit, loop, "
                "cond, checkpoint or shard_map, use tessella.measure(fn)(*args)"
            )
        device = counter.device
        reader = once_per_module(ctx, device, lambda: Reader(ctx, block, device, counts_reads=True))
        words = counter_words(reader.read(counter, xs), counter.tiles)
        # The read stays in the program, so that later reads see its cost.
        return emit_tagged(ctx, [*xs, words], counter, lambda *values: values)

    def jvp(self, xs: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        """Tangents go around a read, so it is never transposed."""
        results = self.bind(*xs)
        return results, [*tangents, *map(zero_like, results[len(xs) :])]

    def batched(self, xs: Sequence[Any], dims: Sequence[Any]) -> Batched:
        results = self.bind(*xs)
        return results, [*dims, None][: len(results)]

    def dce(self, used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
        """A read that nobody looks at is not made, and keeps no operand alive."""
        count = len(eqn.invars)
        if any(used[count:]):
            return [True] * count, eqn
        invars = list(itertools.compress(eqn.invars, used))
        outvars = list(itertools.compress(eqn.outvars, used))
        identity = eqn.replace(invars=invars, outvars=outvars, params={"op": Count(None)})
        return used[:count], identity if invars else None


cycle_count_p = primitive("cycle_count", lowers_in_place=True)


class Reader:
    """The clock of one block. It remembers how far it has got, so each op is walked once."""

    def __init__(
        self,
        ctx: mlir.LoweringRuleContext,
        block: Block,
        device: Device,
        *,
        counts_reads: bool,
        tallied: Sequence[Op] = (),
    ) -> None:
        self._block, self._walked, self._steps = block, 0, list[ClockStep]()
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
        self._steps += steps
        return self._now.tiles

    def check_memory(self, results: Sequence[Value]) -> None:
        sources = [self._scheduler.sources(each) for each in results]
        checked_memory(self._steps, sources, self._timeline.device)

    def read(self, counter: CounterRead, operands: Sequence[Value]) -> Time:
        self.tiles_done()
        sources = [self._scheduler.sources(operand) for operand in operands]
        return self._timeline.read_time(counter, sources, self._now)
