"""A pool's values. A window's pixels are the rows of a page, whose columns are reduced."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella._frozen import Frozen
from tessella.core._stock import StockOp
from tessella.core.exact._chip import OnChip
from tessella.core.exact._products import ALU
from tessella.numerics.tensix._rounding import packed


class Pooling(Frozen):
    """The recipe for a sum with its scale, or for a maximum. Its tuples go by axis."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    scale: float | None
    """None stands for a maximum."""

    def __call__(
        self, chip: OnChip[StockOp], x: jax.Array, *_start: jax.Array
    ) -> Sequence[jax.Array]:
        x = chip.loaded(0, x)
        if self.scale is None:
            window = self.window, self.strides, self.padding, None, self.dilation
            return [chip.packed(lax.reduce_window(x, np.float32(-np.inf), lax.max, *window))]
        pixels = self._pixels(x)
        if chip.op.operands[0].dtype == "float32":  # ttnn has no such kernel
            return [chip.stored(pixels.sum(tuple(range(x.ndim))) * np.float32(self.scale))]
        sums = chip.compute.column_sum(pixels.reshape(1, math.prod(self.window), -1), self.scale)
        sums = packed(ALU, sums, "bfloat16")  # they are tilized from rows of this format
        shape = pixels.shape[x.ndim :]
        return [chip.packed(sums[0, : math.prod(shape)].reshape(shape))]

    def _pixels(self, x: jax.Array) -> jax.Array:
        """Returns [*window, *result]."""
        x, rank = lax.pad(x, np.float32(0), [(*sides, 0) for sides in self.padding]), x.ndim
        for axis in reversed(range(rank)):
            taps = np.arange(self.window[axis], dtype=np.int32) * self.dilation[axis]
            if len(taps) == self.strides[axis] == 1:
                x = jnp.expand_dims(x, axis)
                continue
            starts = np.arange(0, x.shape[axis] - taps[-1], self.strides[axis], dtype=np.int32)
            x = jnp.take(x, taps[:, None] + starts, axis, mode="clip")
        return x.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
