"""A reduction's values. A sum has the scale that makes it a mean."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from tessella._frozen import Frozen
from tessella.core._stock import StockOp
from tessella.core._tags import MODELLED, TTSIM
from tessella.core.exact._chip import OnChip, widened
from tessella.core.exact._products import ALU
from tessella.numerics.tensix._rounding import packed


class Sum(Frozen):
    axes: tuple[int, ...]
    scale: float

    def __call__(
        self, chip: OnChip[StockOp], x: jax.Array, *_start: jax.Array
    ) -> Sequence[jax.Array]:
        shape = [size for axis, size in enumerate(x.shape) if axis not in self.axes]
        x, last = chip.loaded(0, x), x.ndim - 1
        if chip.is_ipu:
            return [chip.stored(ALU.mul(x.sum(self.axes), np.float32(self.scale)).reshape(shape))]
        # The last axis is a launch of its own.
        others = [axis for axis in self.axes if axis != last and x.shape[axis] > 1]
        if last in self.axes:
            x = chip.compute.row_sum(x, 1 if others else self.scale)
            x = packed(ALU, x, chip.result_format) if others else x
        if others or last not in self.axes:
            kept = [axis for axis in range(last) if axis not in others]
            terms = math.prod(x.shape[axis] for axis in others)
            columns = x.transpose(*others, *kept, last).reshape(1, terms, -1)
            x = chip.compute.column_sum(columns, self.scale).reshape(-1, x.shape[-1])
        return [chip.packed(x).reshape(shape)]


class Extreme(Frozen):
    by: str
    axes: tuple[int, ...]
    is_sought: bool
    """Whether its operand is compared with it. If it were then rounded, none would be equal."""

    @property
    def bits(self) -> str:
        return MODELLED if self.is_sought else TTSIM

    def __call__(
        self, chip: OnChip[StockOp], x: jax.Array, *_start: jax.Array
    ) -> Sequence[jax.Array]:
        if self.is_sought:
            return [getattr(widened(x), self.by)(self.axes)]
        return [chip.stored(getattr(chip.loaded(0, x), self.by)(self.axes))]
