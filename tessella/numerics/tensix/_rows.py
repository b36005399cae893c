"""ttnn's three kernels for LayerNorm and RMSNorm. Each result is Dst's, and is yet to be packed.

A result keeps its padding to whole pages, since that shares the exponents of a block float.
"""

from collections.abc import Callable, Mapping

import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.numerics._alu import Values
from tessella.numerics._arithmetic import TensixArithmetic
from tessella.numerics._arrays import padded
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, rounded_away, truncated

Given = Mapping[str, Values]
"""x, and any of `residual`, `gamma` and `beta`."""


class NormSteps(Frozen):
    compute: ComputeUnits
    eps: float
    subtracts_mean: bool
    approximate: bool

    def kept_rows(self, given: Given) -> Values:
        """The kernel for interleaved arrays, which keeps a whole row in L1."""
        compute, width = self.compute, given["x"].shape[-1]

        def mean(x: Values) -> Values:
            return self._over(compute.row_sum(x[..., :width]), width)

        centred = self._centred(given, mean)
        return self._scaled(centred, mean(compute.multiply(centred, centred)), given)

    def long_rows(self, given: Given) -> Values:
        """The kernel that reads a row again for each pass, and squares in the vector unit."""
        compute, alu, width = self.compute, self.compute.alu, given["x"].shape[-1]
        x, *residual = (self._whole(given[n]) for n in ("x", "residual") if n in given)
        if self.subtracts_mean:
            total = compute.row_sum(alu.xp.concatenate([x, *residual], -1))
            x = compute.add(x, -self._over(total, width))
        else:
            x = compute.unpacked(x)
        centred = compute.add(residual[0], x) if residual else x
        squares = alu.mul(centred, centred)[..., :width]
        return self._scaled(centred, self._over(compute.row_sum(squares), width), given)

    def sharded(
        self, given: Given, shard_pages: int, first_stage: int, combiners: np.ndarray
    ) -> Values:
        """The kernel whose cores each have so many pages of a row.

        The partial means of `first_stage` cores are added up on one of them, which starts with its
        own. `combiners` says which that is, for each row. If there are more cores, the first such
        total goes on to take in the others.
        """
        compute, xp, width = self.compute, self.compute.alu.xp, given["x"].shape[-1]

        def masked(x: Values) -> Values:
            """A ragged row is multiplied by ones and zeros, which costs it its last bits."""
            ones = np.float32(np.arange(x.shape[-1]) < width).reshape(*[1] * (x.ndim - 1), -1)
            return compute.multiply(x, ones) if width % PAGE else x

        def gathered(partials: Values, scale: float) -> Values:
            """Each arrives as the first column of a page."""
            pages = padded(compute.alu, partials[..., None], -1, PAGE)
            return compute.row_sum(pages.reshape(*partials.shape[:-1], -1), scale)

        def mean(x: Values) -> Values:
            shards = padded(compute.alu, x, -1, shard_pages * PAGE)
            shards = shards.reshape(*x.shape[:-1], -1, shard_pages * PAGE)
            cores = shards.shape[-2]
            partials = compute.row_sum(shards, _as_bfloat16(cores / width))[..., 0]
            partials = padded(compute.alu, partials, -1, first_stage)
            partials = partials.reshape(*x.shape[:-1], -1, first_stage)
            if combiners.any():
                turn = (combiners[..., None, None] + np.arange(first_stage)) % first_stage
                partials = xp.take_along_axis(partials, turn.astype(np.int32), -1)
            totals = [gathered(partials[..., 1:, :], 1)[..., 0]] if cores > first_stage else []
            partials = xp.concatenate([partials[..., 0, :], *totals], -1)
            return gathered(partials, _as_bfloat16(1 / cores))

        centred = self._centred(given, lambda x: mean(masked(x)))
        centred = masked(centred) if self.subtracts_mean else centred
        squares = compute.multiply(centred, centred)
        variance = mean(squares if self.subtracts_mean else masked(squares))
        return self._scaled(centred, variance, given)

    def _whole(self, x: Values) -> Values:
        return padded(self.compute.alu, x, -1, PAGE)

    def _over(self, total: Values, width: int) -> Values:
        return self.compute.alu.mul(total, np.float32(1 / width))

    def _centred(self, given: Given, mean: Callable[[Values], Values]) -> Values:
        add, x = self.compute.add, self._whole(given["x"])
        h = add(x, self._whole(given["residual"])) if "residual" in given else x
        return add(h, -mean(h)) if self.subtracts_mean else h

    def _scaled(self, centred: Values, variance: Values, given: Given) -> Values:
        compute, alu = self.compute, self.compute.alu
        variance = compute.add(variance, truncated(alu, np.float32(self.eps), BFLOAT16))
        root = TensixArithmetic(alu).rsqrt(variance)
        if self.approximate:
            is_plain = alu.xp.isfinite(root) & (root > 0)
            root = alu.xp.where(is_plain, vector.fast_rsqrt(alu, variance), root)
        is_wide = compute.unit.fp32_accumulate
        y = compute.multiply(centred, root if is_wide else rounded_away(alu, root, BFLOAT16))
        y = compute.multiply(y, self._whole(given["gamma"])) if "gamma" in given else y
        return compute.add(y, self._whole(given["beta"])) if "beta" in given else y


def _as_bfloat16(number: float) -> float:
    """Returns a scale as the host rounds it, to nearest even."""
    bits = int(np.float32(number).view(np.uint32))
    return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))
