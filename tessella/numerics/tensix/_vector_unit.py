"""The exponentials, reciprocals and roots inside ttnn 0.76.0's kernels, with their constants."""

import functools

import numpy as np

from tessella.numerics._alu import Alu, Values
from tessella.numerics._mad import multiply_add
from tessella.numerics.tensix._rounding import BFLOAT16, EXPONENT, FRACTION, packed, rounded_away

_F32 = np.float32
_FAR = 200
"""Beyond this, an exponential is 0 or infinite."""
_EXP_SERIES = (1.37805939e-3, 8.37312452e-3, 4.16695364e-2, 1.66664720e-1, 4.99999851e-1, 1, 1)


def fast_exp(alu: Alu, x: Values, scale: float = 1) -> Values:
    """Of x * scale. A straight line gives the result's bits."""
    x = _within(alu, x, _F32(-88.5) / _F32(scale), _F32(_FAR) / _F32(scale))
    line = _mad(alu, x, _F32(369.329925537109375) * _F32(scale), 32500.818359375)
    return alu.bitcast(alu.xp.clip(_nearest(alu, line), 0, 0xFFFF) << 15, _F32)


def bfloat16_exp(alu: Alu, x: Values, constant: float = 1.001953125) -> Values:
    power = _mad(alu, _within(alu, x, -_FAR, _FAR), 1.4426950216293335, 127)
    fixed = (_within(alu, power, 0, 255) * _F32(2**23)).astype(np.int32)
    fraction = (fixed & FRACTION).astype(_F32)
    y = _polynomial(alu, fraction, (4.791750143340323e-15, 7.839635491371155e-08, constant))
    bits = alu.bitcast(y, np.int32) & FRACTION | fixed & EXPONENT
    return packed(alu, alu.bitcast(bits, _F32), "bfloat16")


def float32_exp(alu: Alu, x: Values) -> Values:
    x = _within(alu, x, -_FAR, _FAR)
    power = _nearest(alu, alu.mul(x, _F32(1.442695)))
    whole = power.astype(_F32)
    rest = _mad(alu, whole, -1.42860677e-6, _mad(alu, whole, -6.93145752e-1, x))
    return _times_two_to(alu, _polynomial(alu, rest, _EXP_SERIES), power)


def quadratic_exp(alu: Alu, x: Values) -> Values:
    """Attention's factor for its earlier sums, on a 16-bit Dst."""
    series = (0.5062836705674557, 1.0150876009852106, 0.9998487929243953)
    return packed(alu, _polynomial_exp(alu, x, series), "bfloat16")


def quartic_exp(alu: Alu, x: Values) -> Values:
    """Attention's factor for its earlier sums, on a 32-bit Dst."""
    series = (4.195943986001434e-2, 0.16792157982882225, 0.4999836570461543, 0.9999622811704765)
    return _polynomial_exp(alu, x, (*series, 1.000000151080618))


def _polynomial_exp(alu: Alu, x: Values, series: tuple[float, ...]) -> Values:
    x = _within(alu, x, -88, 0)
    power = _nearest(alu, alu.mul(x, _F32(1.4426950408889634)))
    rest = _mad(alu, power.astype(_F32), -0.6931471805599453, x)
    return _times_two_to(alu, _polynomial(alu, rest, series), power)


def newton_reciprocal(alu: Alu, x: Values, *, is_fast: bool) -> Values:
    """Of a positive x, before it is rounded to Dst's format."""
    bits = alu.bitcast(x, np.int32)
    significand = alu.bitcast(bits & FRACTION | 126 << 23, _F32)
    y = alu.xp.full_like(x, 1.442695)
    for _ in range(2 if is_fast else 3):
        y = alu.mul(y, _mad(alu, -significand, y, 2))
    return _times_two_to(alu, y, 126 - (bits >> 23 & 255))


def seed_reciprocal(alu: Alu, x: Values) -> Values:
    """Blackhole's instruction: that of the middle of x's bfloat16 interval."""
    middle = alu.bitcast(alu.bitcast(x, np.int32) & -0x10000 | 0x8000, _F32)
    return rounded_away(alu, alu.flush(_F32(1) / middle), BFLOAT16)


def fast_rsqrt(alu: Alu, x: Values) -> Values:
    """Of a positive, finite x."""
    y = alu.bitcast(np.int32(0x5F0B3892) - (alu.bitcast(x, np.int32) >> 1), _F32)
    return alu.mul(y, _mad(alu, -y, alu.mul(x, y), 1.89099014875))


def _mad(alu: Alu, *operands: Values) -> Values:
    return multiply_add(alu, *(_F32(x) if isinstance(x, int | float) else x for x in operands))


def _polynomial(alu: Alu, x: Values, coefficients: tuple[float, ...]) -> Values:
    """The highest power's comes first."""
    return functools.reduce(lambda total, c: _mad(alu, total, x, c), coefficients)


def _within(alu: Alu, x: Values, low: Values, high: Values) -> Values:
    """A NaN counts as large."""
    return alu.xp.where(x < _F32(high), alu.xp.maximum(x, _F32(low)), _F32(high))


def _nearest(alu: Alu, x: Values) -> Values:
    """As an integer, with ties away from zero."""
    size = ((abs(x) * _F32(2)).astype(np.int32) + 1) >> 1
    return alu.xp.where(x < 0, -size, size)


def _times_two_to(alu: Alu, y: Values, power: Values) -> Values:
    """Of a positive y."""
    bits, where = alu.bitcast(y, np.int32), alu.xp.where
    exponent = (bits >> 23) + power
    scaled = where(exponent < 255, bits + (power << 23), EXPONENT)
    return alu.bitcast(where(exponent < 1, 0, scaled), _F32)
