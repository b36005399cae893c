"""ttnn's interleaved softmax and norms. Each result is Dst's, and is yet to be packed."""

from collections.abc import Mapping

import numpy as np

from tessella._frozen import Frozen
from tessella.numerics._alu import Values
from tessella.numerics._arithmetic import TensixArithmetic
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, rounded_away, truncated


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


def norm(
    compute: ComputeUnits, given: Mapping[str, Values], *, eps: float, subtracts_mean: bool
) -> dict[str, Values]:
    """h and y. Only RMSNorm on a 16-bit Dst takes the fast root, as ttnn's default for it does."""
    alu, is_wide = compute.alu, compute.unit.fp32_accumulate

    def mean(x: Values) -> Values:
        return alu.mul(compute.row_sum(x), np.float32(1 / x.shape[-1]))

    h = compute.add(given["x"], given["residual"]) if "residual" in given else given["x"]
    centred = compute.add(h, -mean(h)) if subtracts_mean else h
    scalar = truncated(alu, np.float32(eps), BFLOAT16)
    variance = compute.add(mean(compute.multiply(centred, centred)), scalar)
    root = TensixArithmetic(alu).rsqrt(variance)
    if not (is_wide or subtracts_mean):
        is_plain = alu.xp.isfinite(root) & (root > 0)
        root = alu.xp.where(is_plain, vector.fast_rsqrt(alu, variance), root)
    y = compute.multiply(centred, root if is_wide else rounded_away(alu, root, BFLOAT16))
    y = compute.multiply(y, given["gamma"]) if "gamma" in given else y
    return {"h": h, "y": compute.add(y, given["beta"]) if "beta" in given else y}
