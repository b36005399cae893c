"""ttnn 0.76.0's three kernels for flash attention, from the scores on.

Prefill has one kernel for a 16-bit Dst, which streams, and an older one for a 32-bit Dst. Decode
has its own. All keep the running maximum and the weighted values in bfloat16. Scores are
[batch, queries, keys] with -inf where hidden, and values are [batch, keys, width].
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.numerics._alu import Values
from tessella.numerics._arrays import folded, padded
from tessella.numerics.tensix import _vector_unit as vector
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import BFLOAT16, flushed, packed, rounded_even, truncated
from tessella.numerics.tensix._unary import looked_up

_FAST_FADE_CONSTANT = 1.0017248


class _Running(NamedTuple):
    """What a core keeps of each query, from one chunk of keys to the next."""

    has_begun: Values
    largest: Values
    total: Values
    weighted: Values


class _Flash(Frozen, kw_only=True):
    compute: ComputeUnits
    scale: float
    """It is positive."""
    chunk: int
    """The pages in a chunk of keys."""
    approximate: bool
    exp_approx_mode: bool

    def _in_chunks(self, scores: Values, v: Values) -> tuple[Values, Values]:
        """Returns both with a first axis for the chunks."""
        alu, (batch, rows, _), size = self.compute.alu, scores.shape, self.chunk * PAGE
        scores = padded(alu, scores, 2, size, -np.inf).reshape(batch, rows, -1, size)
        v = padded(alu, v, 1, size).reshape(batch, -1, size, v.shape[2])
        return scores.transpose(2, 0, 1, 3), v.transpose(1, 0, 2, 3)

    def _through(
        self, step: Any, total_width: int, scores: Values, v: Values, *others: Values
    ) -> _Running:
        """Takes the chunks in order. The first of the others says which queries take each."""
        xp, shape = self.compute.alu.xp, scores.shape[1:3]
        zeros = [xp.zeros_like(scores, shape=(*shape, n)) for n in (1, total_width, v.shape[3])]

        def taken(state: _Running, scores: Values, v: Values, takes: Values, *rest: Values) -> Any:
            after = step(state, scores, v, *rest)
            return _Running(*(xp.where(takes, *each) for each in zip(after, state, strict=True)))

        start = _Running(zeros[0] != 0, *zeros)
        return _Running(*folded(self.compute.alu, taken, start, [scores, v, *others]))

    def _weights(self, state: _Running, scores: Values) -> tuple[Values, Values, Values]:
        """Returns the maximum so far, the weights in Dst, and the factor for earlier sums."""
        compute, alu, xp = self.compute, self.compute.alu, self.compute.alu.xp
        own = self._stored(truncated(alu, alu.maximum(scores), BFLOAT16))
        largest = xp.where(state.has_begun, xp.maximum(state.largest, own), own)
        weights = self._in_dst(vector.fast_exp(alu, compute.add(scores, -largest), self.scale))
        fade = self._fade(compute.add(state.largest, -largest), self.exp_approx_mode)
        return largest, weights, self._stored(fade)

    def _fade(self, difference: Values, is_approximate: bool) -> Values:
        alu, is_wide = self.compute.alu, self.compute.unit.fp32_accumulate
        x = alu.mul(difference, truncated(alu, np.float32(self.scale), BFLOAT16))
        if not is_approximate:
            return vector.quartic_exp(alu, x) if is_wide else vector.quadratic_exp(alu, x)
        if is_wide:
            return vector.float32_exp(alu, x)
        return vector.bfloat16_exp(alu, x, _FAST_FADE_CONSTANT)

    def _reciprocal(self, total: Values) -> Values:
        """Returns it as it stands in Dst."""
        y = vector.newton_reciprocal(self.compute.alu, total, is_fast=self.approximate)
        is_rounded = not (self.approximate or self.compute.unit.fp32_accumulate)
        return self._stored(y) if is_rounded else self._in_dst(y)

    def _in_dst(self, x: Values) -> Values:
        """Returns what Dst holds of a result of the vector unit."""
        is_wide = self.compute.unit.fp32_accumulate
        return flushed(self.compute.alu, x if is_wide else self.compute.unpacked(x))

    def _stored(self, x: Values) -> Values:
        return packed(self.compute.alu, x, "bfloat16")

    def _added_in_l1(self, earlier: Values, new: Values) -> Values:
        return rounded_even(self.compute.alu, earlier + new)


class Prefill(_Flash, kw_only=True):
    def masked(self, scores: Values, mask: Values) -> Values:
        if self.compute.unit.fp32_accumulate:
            return self.compute.add(scores, mask)
        return self._added_in_l1(scores, mask)

    def attend(self, scores: Values, v: Values, takes: Values, runs: np.ndarray) -> Values:
        """Returns the result in Dst.

        Args:
            takes: [chunks, batch or 1, queries], whether a query's core takes that chunk of keys.
            runs: [chunks, queries], after how many pages of keys its weighted values leave Dst.
        """
        is_wide = self.compute.unit.fp32_accumulate
        part = math.gcd(self.chunk, *map(int, np.unique(runs)))
        step = self._wide_step if is_wide else functools.partial(self._streaming_step, part)
        others = takes[..., None], runs[:, None, :, None].astype(np.int32)
        *_, total, weighted = self._through(step, PAGE, *self._in_chunks(scores, v), *others)
        return self.compute.multiply(weighted, self._inverse(self.compute.row_sum(total)))

    def _streaming_step(
        self, part: int, state: _Running, scores: Values, v: Values, run: Values
    ) -> Any:
        compute, xp = self.compute, self.compute.alu.xp
        largest, weights, fade = self._weights(state, scores)

        def updated(earlier: Values, new: Values) -> Values:
            faded = self._stored(compute.multiply(earlier, fade))
            return xp.where(state.has_begun, self._added_in_l1(new, faded), new)

        total = functools.reduce(self._added_in_l1, xp.split(weights, self.chunk, -1))
        weighted = self._weighted(weights, v, part, run)
        return True, largest, updated(state.total, total), updated(state.weighted, weighted)

    def _weighted(self, weights: Values, v: Values, part: int, run: Values) -> Values:
        """Multiplies `part` pages at a time. The packer adds up the runs in L1."""
        compute, xp, parts = self.compute, self.compute.alu.xp, self.chunk // part
        if parts == 1:
            return self._stored(compute.dot(weights, v))

        def step(sums: Any, weights: Values, v: Values, pages: Values) -> Any:
            dst, is_packed = compute.dot(weights, v, sums[0]), pages % run == 0
            in_l1 = self._added_in_l1(sums[1], self._stored(dst))
            return xp.where(is_packed, np.float32(0), dst), xp.where(is_packed, in_l1, sums[1])

        zeros = xp.zeros_like(weights, shape=(*weights.shape[:2], v.shape[2]))
        pieces = xp.stack(xp.split(weights, parts, 2)), xp.stack(xp.split(v, parts, 1))
        ends = np.arange(part, self.chunk + 1, part, dtype=np.int32)
        dst, in_l1 = folded(compute.alu, step, (zeros, zeros), [*pieces, ends])
        return self._added_in_l1(in_l1, self._stored(dst))

    def _wide_step(self, state: _Running, scores: Values, v: Values, _: Values) -> Any:
        """The weights and their totals are float32 in L1."""
        compute, alu, xp = self.compute, self.compute.alu, self.compute.alu.xp
        largest, weights, fade = self._weights(state, scores)
        total = functools.reduce(alu.add, xp.split(weights, self.chunk, -1))
        weighted = self._stored(compute.dot(weights, v))
        whole_total = compute.add(total, compute.multiply(state.total, fade))
        whole = self._added_in_l1(weighted, self._stored(compute.multiply(state.weighted, fade)))
        begun = state.has_begun
        return True, largest, xp.where(begun, whole_total, total), xp.where(begun, whole, weighted)

    def _inverse(self, total: Values) -> Values:
        compute, unit = self.compute, self.compute.unit
        if unit.is_wormhole or unit.fp32_accumulate:
            return self._reciprocal(compute.unpacked(total))
        if self.approximate:
            return vector.seed_reciprocal(compute.alu, total)
        return looked_up(compute, "reciprocal", total)


class Decode(_Flash, kw_only=True):
    """A team of cores shares the chunks of one head, and merges its results in pairs."""

    team: int

    def masked(self, scores: Values, mask: Values) -> Values:
        return self._stored(self.compute.add(scores, mask))

    def attend(self, scores: Values, v: Values, takes: Values = None) -> Values:
        """Returns the result in Dst. `takes` is as for `Prefill`, and needs a team of one."""
        xp, batch = self.compute.alu.xp, len(scores)
        scores, v = self._in_chunks(scores, v)
        shares = self._shares(len(scores))
        if takes is None:
            takes = np.repeat(shares >= 0, batch, 1)[..., None]
        scores, v = (x[shares].reshape(len(shares), -1, *x.shape[2:]) for x in (scores, v))
        state = self._through(self._step, 1, scores, v, takes[..., None])
        parts = zip(*(xp.split(each, shares.shape[1]) for each in state), strict=True)
        # The members that have no chunk are the first.
        members = dict(enumerate((_Running(*each) for each in parts), self.team - shares.shape[1]))
        while len(members) > 1:
            pairs: dict[int, _Running] = {}
            for place, own in members.items():
                other = pairs.get(place // 2)
                pairs[place // 2] = self._merged(own, other) if other else own
            members = pairs
        ((*_, total, weighted),) = members.values()
        return self._stored(self.compute.multiply(weighted, self._stored(self._reciprocal(total))))

    def _shares(self, chunks: int) -> np.ndarray:
        """Returns the chunk that each working member takes at each step, or else -1."""
        runs = np.array_split(np.arange(chunks), min(self.team, chunks))
        filled = [np.pad(run, (0, len(runs[0]) - len(run)), constant_values=-1) for run in runs]
        return np.stack(filled, 1)

    def _step(self, state: _Running, scores: Values, v: Values) -> Any:
        compute, xp = self.compute, self.compute.alu.xp
        largest, weights, fade = self._weights(state, scores)
        weights = self._stored(weights)

        def updated(earlier: Values, dst: Values) -> Values:
            faded, new = self._stored(compute.multiply(earlier, fade)), self._stored(dst)
            return xp.where(state.has_begun, self._stored(compute.add(faded, new)), new)

        total = updated(state.total, compute.row_sum(weights))
        return True, largest, total, updated(state.weighted, compute.dot(weights, v))

    def _merged(self, *pair: _Running) -> _Running:
        """The vector unit works out both factors, and the total."""
        compute, alu = self.compute, self.compute.alu
        largest = alu.xp.maximum(*(each.largest for each in pair))
        totals, sums = [], []
        for each in pair:
            fade = self._fade(alu.sub(each.largest, largest), is_approximate=True)
            totals.append(self._in_dst(alu.mul(fade, each.total)))
            sums.append(self._stored(compute.multiply(each.weighted, self._stored(fade))))
        total = self._stored(self._in_dst(alu.add(*totals)))
        return _Running(pair[0].has_begun, largest, total, self._stored(compute.add(*sums)))
