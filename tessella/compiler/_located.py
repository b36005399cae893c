"""An identity that tells the clock where an offloaded function's argument or result is."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella.core._conversions import converted
from tessella.core._primitive import Batched, Linear, Pair
from tessella.core._tags import Located


class Locate(Linear):
    primitive_name = "located"
    where: Located
    rounds: bool = False
    """Whether x is rounded to its block float, as the packer does while it stores."""

    def is_idle(self, x: Any) -> bool:
        return self.where == Located()

    def tag(self, ctx: object) -> Located:
        return self.where

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        stored = self.where.block_float if self.rounds else None
        return [converted(operands[0], stored, on_device=True)] if stored else operands

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        """The clock looks for the tiles along axis 0, so a batch goes behind them."""
        axis = 1 if self.where.tiles else 0
        x = jnp.moveaxis(operands[0], dims[0], axis)
        home = self.where.home and self.where.home.batched(x.shape[axis])
        return [Locate(dataclasses.replace(self.where, home=home), self.rounds)(x)], [axis]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        return [self(*primals)], [Locate(self.where)(*tangents)]

    def reverse(self, aval: Any) -> Linear:
        return Locate(dataclasses.replace(self.where, is_result=not self.where.is_result))
