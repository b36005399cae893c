"""The launches of quantising, and the conversions that a neighbouring launch makes for free."""

from collections.abc import Sequence
from typing import Any

import jax

from tessella.core._stock_primitive import StockPrimitive
from tessella.core._tags import Included, Tag
from tessella.core.programs._streams import elementwise_program
from tessella.numerics import _quantize
from tessella.ops.reduce._op import Reduce
from tessella.sim._program import Program

_jitted_quantize = jax.jit(_quantize.quantize)


class Quantize(StockPrimitive, kw_only=True):
    """Takes x and the quantiser's leaves, and gives the leaves of a `Quantized`."""

    kind = "quantize"
    rule: Any = None
    """The quantiser's structure. Without one, x is only cast to the result's dtype."""
    is_included: bool = False

    def tensix(self) -> list[Program]:
        return [elementwise_program(self)]

    def sized(self, *avals: Any) -> Tag:
        return Included() if self.is_included else self

    def xla_values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        x, *leaves = operands
        if self.rule is None:
            return [x.astype(self.result.dtype)]
        return jax.tree.leaves(_jitted_quantize(x, self.rule.unflatten(leaves)))


class Amax(Reduce, StockPrimitive):
    """The pass that finds x's largest magnitude. It hands x on, and `Quantize` works that out."""

    def xla_values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands
