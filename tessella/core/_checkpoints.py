"""Lets `jax.checkpoint`'s dot policies save the results of Tessella's matmuls."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tessella._jax_versions import SAVED_AS_A_DOT
from tessella.core._op import Op
from tessella.core._primitive import Batched, Pair, Rules
from tessella.core._tags import Tag


def saveable(result: jax.Array, *, has_batch_axes: bool) -> jax.Array:
    """The policy that saves only unbatched dots asks whether the first operand has length 1."""
    return _Saveable().bind(np.zeros(1 + has_batch_axes, bool), result)[0]


def saveable_if_dots(op: Tag, results: Sequence[jax.Array]) -> list[jax.Array]:
    if not (isinstance(op, Op) and op.contracts):
        return list(results)
    return [saveable(each, has_batch_axes=not op.is_unbatched_product) for each in results]


class _Saveable(Rules):
    primitive_name = SAVED_AS_A_DOT
    hands_on = True

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands[1:]

    def result_types(self, *avals: Any) -> Sequence[Any]:
        return avals[1:]

    def lower(self, ctx: Any, *args: Any) -> Any:
        return args[1:]

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        return self.bind(*operands), dims[1:]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        return self.bind(*primals), tangents[1:]
