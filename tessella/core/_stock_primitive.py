"""A vendor's kernel that is bound as a primitive of its own, as the precision recipes' are."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from tessella.core._op import PrimitiveOp
from tessella.core._primitive import Batched, Pair
from tessella.core._stock import StockOp
from tessella.errors import UnsupportedError


class StockPrimitive(StockOp, PrimitiveOp, kw_only=True):
    """It has XLA's values, and no derivative."""

    batch_axes: tuple[tuple[int | None, ...], ...] = ()
    """The `in_axes` of each `vmap` around it, innermost first."""

    @abc.abstractmethod
    def xla_values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """Computes one member of a batch."""

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        batched = functools.reduce(jax.vmap, self.batch_axes, self.xla_values)
        return batched(*operands)

    run = values  # with nothing compiled

    def check(self, *avals: Any) -> None:
        """Raises nothing. XLA can compute what does not fit, so only a clock refuses that."""

    def whole_axes(self, rank: int) -> Iterable[int]:
        return range(rank)

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        batch = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
        grown = self.for_members(batch, [dim is not None for dim in dims])
        axes = (*self.batch_axes, tuple(dims))
        results = dataclasses.replace(grown, batch_axes=axes).bind(*operands)
        return results, [0] * len(results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        raise UnsupportedError(
            "a quantised value has no derivative. precision.matmul and precision.norm_dense have "
            "first derivatives; anywhere else, quantise the result of jax.lax.stop_gradient"
        )
