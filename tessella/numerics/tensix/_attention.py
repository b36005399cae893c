"""ttnn's flash attention, from the scores on. All that it keeps between steps is bfloat16."""

import functools
from typing import Any

import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.numerics._alu import Values
from tessella.numerics._arrays import folded, padded
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, packed, rounded_even, truncated
from tessella.numerics.tensix._unary import looked_up

_FAST_FADE_CONSTANT = 1.0017248


class Flash(Frozen, kw_only=True):
    compute: ComputeUnits
    scale: float
    """It is positive."""
    chunks: tuple[int, int]
    """Of queries and of keys, in pages."""
    skips_hidden_chunks: bool
    approximate: bool
    exp_approx_mode: bool

    def attend(self, scores: Values, v: Values) -> Values:
        """Of [batch, queries, keys], with -inf where hidden, and [batch, keys, width]. In Dst."""
        alu, (batch, rows, _), size = self.compute.alu, scores.shape, self.chunks[1] * PAGE
        scores = padded(alu, scores, 2, size, -np.inf).reshape(batch, rows, -1, size)
        scores = scores.transpose(2, 0, 1, 3)
        v = padded(alu, v, 1, size).reshape(batch, -1, size, v.shape[2]).transpose(1, 0, 2, 3)
        sums = [alu.xp.zeros_like(scores, shape=(batch, rows, n)) for n in (1, PAGE, v.shape[3])]
        state = sums[0] != 0, *sums
        *_, total, weighted = folded(alu, self._step, state, [scores, v, self._taken(scores)])
        return self.compute.multiply(weighted, self._inverse(total))

    def _taken(self, scores: Values) -> Values:
        """For each chunk of keys, the rows that take it."""
        alu, size = self.compute.alu, self.chunks[0] * PAGE
        largest = scores.max(-1)
        if not self.skips_hidden_chunks:
            return alu.xp.ones_like(largest, bool)[..., None]
        chunks = padded(alu, largest, 2, size, -np.inf).reshape(*largest.shape[:2], -1, size)
        is_seen = (chunks != -np.inf).any(-1)
        return alu.xp.repeat(is_seen, size, -1)[..., : largest.shape[2], None]

    def _step(self, state: Any, scores: Values, v: Values, is_taken: Values) -> Any:
        compute, alu, xp = self.compute, self.compute.alu, self.compute.alu.xp
        has_begun, before, total, weighted = state
        largest = xp.where(has_begun, xp.maximum(before, alu.maximum(scores)), alu.maximum(scores))
        weights = vector.fast_exp(alu, compute.add(scores, -largest), self.scale)
        weights = self._stored(compute.unpacked(weights))
        fade = self._fade(compute.add(before, -largest))

        def added(earlier: Values, new: Values) -> Values:
            """The packer adds in L1."""
            return rounded_even(alu, earlier + new)

        def updated(earlier: Values, new: Values) -> Values:
            faded = self._stored(compute.multiply(earlier, fade))
            return xp.where(has_begun, added(faded, new), new)

        total = updated(total, functools.reduce(added, xp.split(weights, self.chunks[1], -1)))
        weighted = updated(weighted, self._stored(compute.dot(weights, v)))
        after = is_taken, largest, total, weighted
        return tuple(xp.where(is_taken, *each) for each in zip(after, state, strict=True))

    def _fade(self, difference: Values) -> Values:
        alu = self.compute.alu
        x = alu.mul(difference, truncated(alu, np.float32(self.scale), BFLOAT16))
        if self.exp_approx_mode:
            return vector.bfloat16_exp(alu, x, _FAST_FADE_CONSTANT)
        return vector.quadratic_exp(alu, x)

    def _inverse(self, total: Values) -> Values:
        compute, alu = self.compute, self.compute.alu
        total = self._stored(compute.row_sum(total))
        if compute.unit.is_wormhole:
            y = vector.newton_reciprocal(alu, total, is_fast=self.approximate)
            return truncated(alu, y, BFLOAT16) if self.approximate else self._stored(y)
        if self.approximate:
            return vector.seed_reciprocal(alu, total)
        return looked_up(compute, "reciprocal", total)

    def _stored(self, x: Values) -> Values:
        return packed(self.compute.alu, x, "bfloat16")
