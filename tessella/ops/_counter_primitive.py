"""The counter primitive: (*xs) -> (*xs, t). Its lowering works out t."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tessella._jax_versions import once_per_module
from tessella.chips._description import Device
from tessella.errors import ClockError
from tessella.kernels._request import Request
from tessella.ops import _tags
from tessella.ops._clock import _hlo
from tessella.ops._clock._hlo import MEASURE_SCOPE
from tessella.ops._clock._reader import Reader
from tessella.ops._clock._times import counter_words
from tessella.ops._register import define_primitive, zero_like

PROFILE_SCOPE = f"{MEASURE_SCOPE}_for_profile"
"""The same, around a function that has already been lowered as the outermost one."""


@dataclasses.dataclass(frozen=True)
class Total:
    """The cycles of a whole function on every tile, then how often each of `tallied` was launched.

    Unlike a `CounterRead` it is no instruction of the chip's, and costs nothing.
    """

    device: Device
    tallied: tuple[Request, ...] = ()

    @property
    def tiles(self) -> range:
        return range(self.device.num_tiles + len(self.tallied))


Counter = _tags.CounterRead | Total | None
"""None once dead-code elimination has removed t."""


def _impl(*xs: Any, counter: Counter) -> Any:
    if counter is None:
        return xs
    raise ClockError("cycle_count needs jax.jit; outside it, use tessella.measure(fn)(*args)")


def _abstract_eval(*xs: Any, counter: Counter) -> Any:
    if counter is None:
        return xs
    mesh = xs[0].sharding.mesh if xs else jax.sharding.get_abstract_mesh()
    words = jax.core.ShapedArray(
        (len(counter.tiles), 2), np.uint32, sharding=jax.NamedSharding(mesh, jax.P(None, None))
    )
    # Devices may take different branches, so t varies over every manual axis.
    varying = words.manual_axis_type.update(varying=frozenset(mesh.manual_axes))
    return *xs, words.update(manual_axis_type=varying)


def _lowering(ctx: mlir.LoweringRuleContext, *xs: Any, counter: Counter) -> Any:
    if counter is None:
        return xs
    block = ir.InsertionPoint.current.block
    owner = block.owner.operation
    function = _hlo.attribute(owner, "sym_name") if owner.name == "func.func" else ""
    program = _hlo.attribute(ctx.module_context.module.operation, "sym_name", "")
    if isinstance(counter, Total):
        if MEASURE_SCOPE not in (program if function == "main" else function):
            raise ClockError("a transformation has taken measure() apart; apply measure last")
        reader = Reader(ctx, block, counter.device, counts_reads=False, tallied=counter.tallied)
        return *xs, counter_words(reader.tiles_done(), counter.tiles)
    if function != "main" and PROFILE_SCOPE not in program:
        raise ClockError(
            "cycle_count must be in the outermost jitted function; in an inner jit, loop, cond, "
            "checkpoint or shard_map, use tessella.measure(fn)(*args)"
        )
    device = counter.device
    reader = once_per_module(ctx, device, lambda: Reader(ctx, block, device, counts_reads=True))
    words = counter_words(reader.read(counter, xs), counter.tiles)
    # The read stays in the program, so that later reads see its cost.
    return _tags.emit_tagged(ctx, [*xs, words], counter, lambda *values: values)


def _jvp(xs: Sequence[Any], tangents: Sequence[Any], *, counter: Counter) -> Any:
    results = cycle_count_p.bind(*xs, counter=counter)
    return results, [*tangents, *map(zero_like, results[len(xs) :])]


def _batch(xs: Sequence[Any], dims: Sequence[int | None], *, counter: Counter) -> Any:
    results = cycle_count_p.bind(*xs, counter=counter)
    return results, [*dims, None][: len(results)]


def _dce(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """A read that nobody looks at is not made, and keeps no operand alive."""
    count = len(eqn.invars)
    if any(used[count:]):
        return [True] * count, eqn
    kept = [i for i in range(count) if used[i]]
    identity = eqn.replace(
        invars=[eqn.invars[i] for i in kept],
        outvars=[eqn.outvars[i] for i in kept],
        params={"counter": None},
    )
    return used[:count], identity if kept else None


# Tangents go around a read, so it is never transposed.
cycle_count_p = define_primitive(
    "cycle_count",
    impl=_impl,
    abstract_eval=_abstract_eval,
    lowering=_lowering,
    batch=_batch,
    jvp=_jvp,
    dce=_dce,
    lowers_in_place=True,
)
