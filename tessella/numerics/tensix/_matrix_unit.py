"""The matrix unit's sums and products, as ttsim 1.10.0 has them. docs/numerics.md has the steps.

Exponents are integers and significands are small, so that no input overflows on the way.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tessella._frozen import Frozen
from tessella.numerics._alu import SIGN_BIT, Alu, Values
from tessella.numerics.tensix._rounding import BFLOAT16, EXPONENT, FRACTION, TF32, truncated

GROUP = 8
"""Products that are added up before they meet Dst. Two groups meet it together."""
LEFT, RIGHT = (7, 4), (5, 5)
"""How many bits of a significand the multiplier takes first, and how many then."""
BINADES_DOWN = (0, 5, 7, 12)
"""By phase."""
MODERATE = np.float32(2.0**50)
"""The sums of a group of smaller operands can be held at their own scale, in float32."""

_HEADROOM = 1
"""Binades that keep half of the least sum's last place from being flushed."""
_EMPTY = np.float32(0)
_OF_ZERO = np.int32(-999)
_WHOLE_NUMBERS = np.float32(1.5 * 2**23)
"""Whatever is added to this is rounded to a whole number."""
_PAST_A_TIE = np.float32(1 + 2.0**-14)
"""Moves a product of 12 bits off a tie, away from zero, and none across one."""

Term = tuple[Values, Values]
"""A whole number n, times 2**14, and an exponent e. They are worth n * 2**(e - 137)."""


class Factor(NamedTuple):
    """An operand, as the multiplier takes it. Its pieces are whole numbers with its sign."""

    exponent: Values
    high: Values
    low: Values


class MatrixUnit(Frozen):
    phases: int
    fp32_accumulate: bool
    is_wormhole: bool

    @property
    def operand_bits(self) -> int:
        return TF32 if self.fp32_accumulate else BFLOAT16

    def accumulated(self, alu: Alu, dst: Values, terms: Sequence[Term]) -> Values:
        xp, bits = alu.xp, alu.bitcast(dst, np.int32)
        own = bits >> 23 & 255
        top = functools.reduce(xp.maximum, (exponent for _, exponent in terms), own)

        def aligned(doubled: Values, exponent: Values) -> Values:
            halves = alu.shifted_right(doubled, top - exponent)
            return (halves + 1) >> 1 if self.fp32_accumulate else (halves + 8193) >> 14

        size = aligned(_significand(alu, bits) << 1, own)
        total = xp.where(bits < 0, -size, size)
        for number, exponent in terms:
            total = total + aligned(number, exponent)
        if not self.fp32_accumulate:
            rounded = alu.bitcast(total.astype(np.float32), np.int32) + 0x8000
            return alu.scaled(rounded & -0x10000, top - 137)
        if self.is_wormhole:  # its normaliser has a fault
            total = xp.where(total == -1, -(1 << 27), total)
        size = abs(total)
        # The last bit makes the conversion take a tie away from zero.
        doubled = (size << 1 | xp.minimum(size >> 24, 1)).astype(np.float32)
        return alu.scaled(alu.bitcast(doubled, np.int32) | total & SIGN_BIT, top - 151)

    def add(self, alu: Alu, x: Values, y: Values) -> Values:
        """Elementwise, as it stands in Dst."""
        xp = alu.xp
        given = [alu.bitcast(truncated(alu, each, self.operand_bits), np.int32) for each in (x, y)]
        top = xp.maximum(*(bits >> 23 & 255 for bits in given))

        def aligned(bits: Values) -> Values:
            halves = alu.shifted_right(_significand(alu, bits) >> 12, top - (bits >> 23 & 255))
            size = (halves + 1) >> 1
            return xp.where(bits < 0, -size, size)

        total = aligned(given[0]) + aligned(given[1])
        return self.accumulated(alu, np.float32(0), [(total << 14, top)])

    def multiply(self, alu: Alu, x: Values, y: Values, dst: Values = _EMPTY) -> Values:
        """Elementwise, added to Dst. The first operand is the one that is cut 5 + 5."""
        left, right = self.factor(alu, y, LEFT), self.factor(alu, x, RIGHT)
        for phase in range(self.phases):
            a, b = pieces(left, right, phase)
            number = (a * b).astype(np.int32) << 14
            term = lowered(alu, number, left.exponent + right.exponent, BINADES_DOWN[phase])
            dst = self.accumulated(alu, dst, [term])
        return dst

    def factor(self, alu: Alu, x: Values, widths: tuple[int, int]) -> Factor:
        first, then = widths
        bits = alu.bitcast(truncated(alu, x, self.operand_bits), np.int32)
        exponent = bits >> 23 & 255
        number = alu.bitcast(bits & ~np.int32(EXPONENT) | (126 + first) << 23, np.float32)
        high = truncated(alu, number, first - 1)
        low = (truncated(alu, number, first + then - 1) - high) * np.float32(2**first)
        return Factor(alu.xp.where(exponent == 0, _OF_ZERO, exponent), high, low)

    def right_factor(self, alu: Alu, x: Values) -> Factor:
        """For `group_sum`."""
        exponent, high, low = self.factor(alu, x, RIGHT)
        return Factor(exponent, high * _PAST_A_TIE, low * _PAST_A_TIE)


def pieces(left: Factor, right: Factor, phase: int) -> tuple[Values, Values]:
    return left.low if phase & 2 else left.high, right.low if phase & 1 else right.high


def alignment(alu: Alu, exponents: Sequence[Values]) -> tuple[Values, list[Values]]:
    """The largest of a group's sums of two exponents, and each product's weight beside it."""
    top = functools.reduce(alu.xp.maximum, exponents)
    least = top - 127
    biased = (alu.xp.maximum(each - least, 0) for each in exponents)
    return top, [alu.bitcast(each << 23, np.float32) for each in biased]


def with_own_weight(alu: Alu, factor: Factor) -> Factor:
    """Returns it with its pieces times its power of two, for operands under `MODERATE`.

    Products of such pieces need no weights, if they are added to `whole_numbers_at` their top.
    """
    exponent, high, low = factor
    weight = alu.bitcast(alu.xp.maximum(exponent + _HEADROOM, 0) << 23, np.float32)
    return Factor(exponent, high * weight, low * weight)


def whole_numbers_at(alu: Alu, top: Values) -> Values:
    """It means nothing for a top that is so low that `lowered` drops the term."""
    binades = 2 * (_HEADROOM - 127)
    return alu.bitcast((top << 23) + (_bits(_WHOLE_NUMBERS) + (binades << 23)), np.float32)


def group_sum(
    alu: Alu, weighted: Sequence[tuple[Values, Values]], total: Values = _WHOLE_NUMBERS
) -> Values:
    """Rounds each product to a whole number, and adds them up. Fusing them changes nothing."""
    for left, right in weighted:
        total = alu.loose_multiply_add(left, right, total)
    return alu.bitcast(total, np.int32) << 14  # which leaves no bit of the number that it began as


def lowered(alu: Alu, number: Values, top: Values, binades: Values) -> Term:
    """A phase's term. It is nothing once its exponent underflows."""
    exponent = top - (binades + 127)
    return alu.xp.where(exponent < 1, 0, number), exponent


def _bits(number: np.float32) -> int:
    return int(number.view(np.int32))


def _significand(alu: Alu, bits: Values) -> Values:
    return alu.xp.where(bits & EXPONENT == 0, 0, bits & FRACTION | FRACTION + 1)
