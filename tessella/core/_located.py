"""An identity that tells the clock where an array of an offloaded function is."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from tessella.arrays._memory_config import BufferType
from tessella.arrays._placement import block_float_of, is_on_tiles
from tessella.core._arrays import home
from tessella.core._conversions import converted
from tessella.core._primitive import Batched, Linear, Pair
from tessella.core._tags import Located
from tessella.errors import UnsupportedError


class Locate(Linear):
    primitive_name = "located"
    where: Located
    rounds: Literal["host", "packer"] | None = None
    """As what x is rounded to its block float."""

    def is_idle(self, x: Any) -> bool:
        return self.where == Located()

    def tag(self, ctx: object) -> Located:
        return self.where

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        if not (self.rounds and self.where.block_float):
            return operands
        return [converted(operands[0], self.where.block_float, on_device=self.rounds == "packer")]

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        """The clock looks for the tiles along axis 0, so a batch goes behind them."""
        axis = 1 if self.where.tiles else 0 if self.where.home else dims[0]
        x = jnp.moveaxis(operands[0], dims[0], axis)
        home = self.where.home and self.where.home.batched(x.shape[axis])
        return [Locate(dataclasses.replace(self.where, home=home), self.rounds)(x)], [axis]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        of_tangent = Locate(dataclasses.replace(self.where, is_weight=False, is_guessed=False))
        return [self(*primals)], [of_tangent(*tangents)]

    def reverse(self, aval: Any) -> Linear:
        return Locate(dataclasses.replace(self.where, is_result=not self.where.is_result))


def location(placed: Any, **more: Any) -> Located:
    if is_on_tiles(placed):
        if placed.device.family != "ipu":
            raise UnsupportedError(
                f"an argument is {placed._whereabouts} of {placed.device}, and ttnn's kernels take "
                "memory configs; place it with grid_put, or pass its .array"
            )
        return Located(tiles=placed.tiles if placed._tile_axis == 0 else None, **more)
    config, block_float = placed.memory_config, block_float_of(placed)
    return Located(
        home=home("an argument or result", placed),
        block_float=str(block_float) if block_float else None,
        in_banks=config.is_sharded() and config.buffer_type == BufferType.DRAM,
        **more,
    )
