"""An identity that makes any count which covers it raise `ClockError`."""

from typing import Any

import jax
from jax.interpreters import mlir

from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import Unpriced, lower_tagged

_TAG = Unpriced(
    "a second derivative of a kernel has no tile program; count the first derivative alone"
)


def unpriced(x: jax.Array) -> jax.Array:
    marked: jax.Array = _unpriced_p.bind(x)[0]
    return marked


def _lowering(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    return lower_tagged(ctx, [x], _TAG, lambda x: [x])


def _linear(values: Any) -> list[Any]:
    return [value if is_zero(value) else unpriced(value) for value in values]


_unpriced_p = define_primitive(
    "unpriced",
    abstract_eval=lambda x: [x],
    lowering=_lowering,
    batch=lambda args, dims: (_linear(args), dims),
    jvp=lambda primals, tangents: (_linear(primals), _linear(tangents)),
    transpose=lambda cotangents, x: _linear(cotangents),
)
