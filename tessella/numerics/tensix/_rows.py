"""ttnn's interleaved norms. Each result is Dst's, and is yet to be packed."""

from collections.abc import Mapping

import numpy as np

from tessella.numerics._alu import Values
from tessella.numerics._arithmetic import TensixArithmetic
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, rounded_away, truncated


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
