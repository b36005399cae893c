"""ttnn's interleaved softmax. Each result is Dst's, and is yet to be packed."""

import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.numerics._alu import Values
from tessella.numerics._arrays import folded, padded
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, rounded_away, truncated


class SoftmaxSteps(Frozen):
    compute: ComputeUnits
    approximate: bool
    numeric_stable: bool
    is_float32: bool
    """Whether x is. The maximum is otherwise cut to bfloat16, whatever Dst holds."""
    part: int | None = None
    """The pages that the kernel for long rows adds up at a time."""

    def softmax(self, x: Values) -> Values:
        exponentials = self.exponentials(x, self.compute.alu.maximum(x))
        return self.compute.multiply(exponentials, self.inverse(self.total(exponentials)))

    def masked(self, x: Values, scale: float, mask: Values) -> Values:
        compute = self.compute
        scalar = truncated(compute.alu, np.float32(scale), BFLOAT16)
        return compute.kept(compute.add(compute.kept(compute.multiply(x, scalar)), mask))

    def total(self, exponentials: Values) -> Values:
        """The vector unit adds up the sums of a long row's parts."""
        compute, alu = self.compute, self.compute.alu
        if self.part is None:
            return compute.row_sum(exponentials)
        size = self.part * PAGE
        parts = padded(alu, exponentials, -1, size).reshape(*exponentials.shape[:-1], -1, size)

        def added(total: Values, own: Values) -> Values:
            total = alu.add(own, total)
            return compute.kept(total)

        sums = alu.xp.moveaxis(compute.row_sum(parts), -2, 0)
        return folded(alu, added, alu.xp.zeros_like(sums[0]), [sums])

    def exponentials(self, x: Values, largest: Values) -> Values:
        compute, alu = self.compute, self.compute.alu
        largest = largest if self.is_float32 else truncated(alu, largest, BFLOAT16)
        x = compute.add(x, -compute.kept(largest)) if self.numeric_stable else compute.unpacked(x)
        exact = vector.float32_exp if compute.unit.fp32_accumulate else vector.bfloat16_exp
        return compute.kept(vector.fast_exp(alu, x) if self.approximate else exact(alu, x))

    def inverse(self, total: Values) -> Values:
        compute, alu = self.compute, self.compute.alu
        y = vector.newton_reciprocal(alu, total, is_fast=self.approximate)
        rounds = not (compute.unit.fp32_accumulate or self.approximate)
        return compute.kept(rounded_away(alu, y, BFLOAT16) if rounds else y)
