"""What ttnn's matmul does with its blocks of K, its bias and its activation."""

import numpy as np

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.numerics._alu import Values
from tessella.numerics._arrays import folded, padded
from tessella.numerics.tensix._compute import FACE, ComputeUnits
from tessella.numerics.tensix._rounding import flushed, packed, rounded_even
from tessella.numerics.tensix._unary import activated


class Blocking(Frozen, kw_only=True):
    depth: int
    """The pages of K in a block."""
    k: int
    has_bias: bool
    packer_l1_acc: bool
    adds_two_blocks: bool = False
    """Whether the packer adds from two blocks on. Otherwise that takes three, or a bias."""
    is_batched: bool
    """That kernel reloads a float32 sum as an operand."""
    activation: str | None
    result: str
    spills_narrow: bool = False
    """Whether float32 sums too wait in the result's format, unless the packer adds them up."""
    packs_all: bool = False
    """Whether the packer adds up every block, and the sums are then read back as an operand."""
    backward_pages: tuple[int, ...] = ()
    """The result's columns of pages that take the blocks from last to first."""

    @property
    def count(self) -> int:
        return max(ceil_div(self.k, self.depth * PAGE), 1)

    def matmul(self, compute: ComputeUnits, a: Values, b: Values, bias: Values = None) -> Values:
        """Of [batch, M, K] by [batch, K, N]. The bias must broadcast to the result."""
        alu, (batch, m, _), n, width = compute.alu, a.shape, b.shape[2], self.depth * PAGE
        a = padded(alu, a, 2, width).reshape(batch, m, self.count, width).transpose(2, 0, 1, 3)
        b = padded(alu, padded(alu, b, 1, width), 2, FACE)
        b = b.reshape(batch, self.count, width, b.shape[2]).transpose(1, 0, 2, 3)
        if self.backward_pages:
            is_backward = np.isin(np.arange(b.shape[3]) // PAGE, self.backward_pages)
            forward, backward = np.flatnonzero(~is_backward), np.flatnonzero(is_backward)
            parts = [
                self._sums(compute, a, b[..., forward]),
                self._sums(compute, a[::-1], b[::-1][..., backward]),
            ]
            sums = alu.xp.concatenate(parts, -1)[..., np.argsort([*forward, *backward])]
        else:
            sums = self._sums(compute, a, b)
        return self.finished(compute, sums[..., :n], bias)

    def _sums(self, compute: ComputeUnits, a: Values, b: Values) -> Values:
        """Of operands whose first axis counts the blocks."""
        alu, numbers = compute.alu, np.arange(self.count, dtype=np.int32)
        sums = alu.xp.zeros_like(a, shape=(*a.shape[1:3], b.shape[3]))
        return folded(alu, lambda *given: self.after(compute, *given), sums, [a, b, numbers])

    def after(
        self, compute: ComputeUnits, sums: Values, a: Values, b: Values, block: Values
    ) -> Values:
        """The sums so far, with one more block. Without a bias, the last stays in Dst."""
        alu, is_wide = compute.alu, compute.unit.fp32_accumulate
        stays = alu.xp.logical_and(block == self.count - 1, not (self.has_bias or self.packs_all))
        reloaded = sums if is_wide and not self.is_batched else compute.unpacked(sums)
        is_short = self.count < 3 - (self.has_bias or self.adds_two_blocks)
        if not self.packs_all and (is_short or not self.packer_l1_acc):
            dst = compute.dot(a, b, reloaded)
            if is_wide and not self.spills_narrow:
                return dst
            return alu.xp.where(stays, dst, packed(alu, dst, self.result))
        dst = compute.dot(a, b, alu.xp.where(stays, reloaded, np.float32(0)))
        total = flushed(alu, alu.seal(sums + dst))
        return alu.xp.where(stays, dst, total if is_wide else rounded_even(alu, total))

    def finished(self, compute: ComputeUnits, sums: Values, bias: Values = None) -> Values:
        reloaded = compute.unpacked(sums) if self.packs_all else sums
        dst = reloaded if bias is None else compute.add(sums, bias)
        return packed(compute.alu, activated(compute, self.activation, dst), self.result)
