"""ttnn's interleaved softmax. Each result is Dst's, and is yet to be packed."""

from tessella._frozen import Frozen
from tessella.numerics._alu import Values
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, rounded_away


class SoftmaxSteps(Frozen):
    compute: ComputeUnits
    approximate: bool
    numeric_stable: bool

    def softmax(self, x: Values) -> Values:
        exponentials = self.exponentials(x, self.compute.alu.maximum(x))
        return self.compute.multiply(exponentials, self.inverse(self.compute.row_sum(exponentials)))

    def exponentials(self, x: Values, largest: Values) -> Values:
        compute, alu = self.compute, self.compute.alu
        x = compute.add(x, -largest) if self.numeric_stable else compute.unpacked(x)
        exact = vector.float32_exp if compute.unit.fp32_accumulate else vector.bfloat16_exp
        return compute.kept(vector.fast_exp(alu, x) if self.approximate else exact(alu, x))

    def inverse(self, total: Values) -> Values:
        compute, alu = self.compute, self.compute.alu
        y = vector.newton_reciprocal(alu, total, is_fast=self.approximate)
        rounds = not (compute.unit.fp32_accumulate or self.approximate)
        return compute.kept(rounded_away(alu, y, BFLOAT16) if rounds else y)
