"""ttnn's two kernels for GroupNorm, on [examples, positions, channels] in whole pages.

Both take one group at a time, by masking the pages that it has a part of. Every intermediate is
packed as bfloat16. A scale is applied twice in a sum over a page, so it is a square root.
"""

import math
from collections.abc import Mapping

import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.numerics._alu import Values
from tessella.numerics._arrays import folded, padded
from tessella.numerics._mad import multiply_add
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import FACE, ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, packed, rounded_away, truncated

_SLOT = 8
"""The partial sums are gathered so many elements apart."""
_F32 = np.float32


def group_columns(channels: int, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the channels of the pages that each group spans, and which of them are its own."""
    size = channels // groups
    starts = np.arange(groups)[:, None] * size
    span = -(-int((starts % PAGE).max() + size) // PAGE) * PAGE
    columns = starts // PAGE * PAGE + np.arange(span)
    return np.minimum(columns, channels - 1), (columns >= starts) & (columns < starts + size)


class GroupNormSteps(Frozen, kw_only=True):
    compute: ComputeUnits
    groups: int
    eps: float
    approximate: bool
    team: int
    """The cores that share the positions of one example."""
    blocks: int | None
    """The parts in which each of them takes its positions. None for the kernel for shards."""

    def normalised(self, x: Values, parameters: Mapping[str, Values]) -> Values:
        """`parameters` may have `gamma` and `beta`."""
        compute, one = self.compute, _F32(1)
        masked = self._times(x, one)
        mean = self._mean(masked, None if self.blocks else one)
        centred = self._times(self._stored(compute.add(x if self.blocks else masked, -mean)), one)
        variance = (
            self._mean(self._times(centred, centred))
            if self.blocks
            else self._mean(centred, centred)
        )
        y = self._times(centred, self._inverse_root(variance))
        y = self._times(y, parameters["gamma"]) if "gamma" in parameters else y
        return self._stored(compute.add(y, parameters["beta"])) if "beta" in parameters else y

    def _stored(self, dst: Values) -> Values:
        return packed(self.compute.alu, dst, "bfloat16")

    def _times(self, x: Values, y: Values) -> Values:
        return self._stored(self.compute.multiply(x, y))

    def _mean(self, x: Values, factor: Values = None) -> Values:
        """Returns that of each channel's group. With a factor, the products add up page on page."""
        compute, xp = self.compute, self.compute.alu.xp
        examples, positions, channels = x.shape
        pages = self._pages(x)
        if factor is not None:
            factors = self._pages(xp.broadcast_to(factor, x.shape))
            given = [xp.moveaxis(each, -3, 0) for each in (pages, factors)]

            def added(dst: Values, a: Values, b: Values) -> Values:
                return compute.unit.multiply(compute.alu, a, b, dst)

            total = folded(compute.alu, added, xp.zeros_like(given[0][0]), given)
            pages = self._stored(total)[..., None, :, :]
        partials = self._total(pages, positions // self.team * (channels // self.groups))
        partials = partials.swapaxes(-1, -2).reshape(examples, self.groups, -1)
        if self.blocks or self.team > 1:
            slots = padded(compute.alu, partials[..., None], -1, _SLOT)
            slots = padded(compute.alu, slots.reshape(examples, self.groups, -1), -1, PAGE**2)
            partials = self._total(
                slots.reshape(examples, self.groups, -1, 4 * FACE, FACE), self.team
            )
        return xp.repeat(partials.reshape(examples, 1, self.groups), channels // self.groups, -1)

    def _pages(self, x: Values) -> Values:
        """Returns [examples, groups, team, blocks, pages], each page as its four faces stacked."""
        (examples, _, channels), xp = x.shape, self.compute.alu.xp
        columns, are_own = group_columns(channels, self.groups)
        masked = xp.where(are_own[None, None], x[..., columns], _F32(0))
        parts, across = self.team * (self.blocks or 1), columns.shape[1] // PAGE
        faces = masked.reshape(examples, parts, -1, 2, FACE, self.groups, across, 2, FACE)
        faces = faces.transpose(0, 5, 1, 2, 6, 3, 7, 4, 8)
        return faces.reshape(examples, self.groups, self.team, self.blocks or 1, -1, 4 * FACE, FACE)

    def _total(self, pages: Values, count: int) -> Values:
        """Returns the sum of each run of pages over the count. A page's columns are added first."""
        compute, leading = self.compute, pages.shape[:-3]
        scale = float(_F32(1) / _F32(math.sqrt(count)))
        columns = compute.column_sum(pages.reshape(-1, 4 * FACE, FACE), scale)
        columns = truncated(compute.alu, columns, BFLOAT16).reshape(math.prod(leading), -1, 1)
        return self._stored(compute.column_sum(columns, scale)).reshape(leading)

    def _inverse_root(self, variance: Values) -> Values:
        """These kernels take ttnn's older square root, and then its reciprocal."""
        compute, alu = self.compute, self.compute.alu
        x = compute.add(variance, truncated(alu, _F32(self.eps), BFLOAT16))
        half_bits = alu.bitcast(x, np.int32) >> 1
        if self.approximate:
            root = alu.bitcast(half_bits + (127 << 22), _F32)
        else:
            y = alu.bitcast(np.int32(0x5F370000) - half_bits, _F32)
            for _ in range(2):
                y = alu.mul(multiply_add(alu, alu.mul(y, y), alu.mul(x, _F32(-0.5)), _F32(1.5)), y)
            root = alu.mul(y, x)
        is_wide = compute.unit.fp32_accumulate
        root = root if is_wide else truncated(alu, root, BFLOAT16)
        y = vector.newton_reciprocal(alu, root, is_fast=self.approximate)
        is_cut = self.approximate and not is_wide
        return truncated(alu, y, BFLOAT16) if is_cut else rounded_away(alu, y, BFLOAT16)
