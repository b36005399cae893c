"""IEEE's quotient and square root, for which the vector unit has no instruction.

Newton's steps bring the significand within one unit in the last place. The remainder is then found
exactly, from halves of 12 bits whose products lose nothing, and tells which neighbour is nearest.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tessella.core.rows.generated._vectors import Vector

_LOWEST_OF_EXPONENT, _EXPONENT, _SIGN_AND_EXPONENT = 1 << 23, 0x7F800000, 0xFF800000
_BITS_OF_HALF, _BITS_OF_ONE = 0x3F000000, 0x3F800000


def quotient(a: Vector, b: Vector) -> Vector:
    """Returns a / b, if a is at most 1 in size or b is at least 1."""
    alu = a.alu
    top, bottom = _significand(a), _significand(b)
    doubling = (top - bottom) & _LOWEST_OF_EXPONENT  # so that the quotient is from 1 to 2
    twice_inverse = (b & _SIGN_AND_EXPONENT) ^ _EXPONENT
    scale = alu.mul(alu.mul(a & _SIGN_AND_EXPONENT, twice_inverse), _BITS_OF_HALF - doubling)
    for each in (a, b):
        scale = alu.where(each.is_nan(), each, scale) if each.step.bits is None else scale
    top, minus = top + doubling, -bottom

    inverse = alu.multiply_add(minus, 8 / 17, 24 / 17)
    for _ in range(2):
        inverse = alu.multiply_add(alu.multiply_add(minus, inverse, 1.0), inverse, inverse)
    near = alu.mul(top, inverse)
    near = alu.larger(alu.multiply_add(alu.multiply_add(minus, near, top), inverse, near), 1.0)

    rest = _plus_product(top, near, minus)
    return alu.mul(_nearest(near, rest, alu.mul(minus, -(2.0**-24))), scale)


def root(values: Vector) -> Vector:
    """Returns the square root of what is positive. The caller deals with zero and NaN."""
    alu = values.alu
    halved = (values - _BITS_OF_ONE) >> 24
    square = values - (halved << 24)  # from 1 to 4

    inverse = np.int32(0x5F3759DF) - (square >> 1)
    for _ in range(2):
        error = alu.multiply_add(alu.mul(square, inverse), -inverse, 1.0)
        inverse = alu.multiply_add(error, alu.mul(inverse, 0.5), inverse)
    near = alu.mul(square, inverse)
    error = alu.multiply_add(near, -near, square)
    near = alu.larger(alu.multiply_add(error, alu.mul(inverse, 0.5), near), 1.0)

    # The root is halfway to a neighbour at a remainder of 2^-48 ± near * 2^-23. So a remainder of
    # exactly -near * 2^-23 is past that, and a negative one has a lower limit.
    rest = _plus_product(square, near, -near)
    found = _nearest(near, rest, alu.mul(near, 2.0**-23) + (rest >> 31))
    return alu.where(values == np.inf, values, alu.bitcast(found + (halved << 23), np.float32))


def _significand(values: Vector) -> Vector:
    return values.alu.emit("setexp({0}, 127)", abs(values))


def _plus_product(total: Vector, a: Vector, b: Vector) -> Vector:
    """Returns total + a * b, which is exact if the two nearly cancel."""
    alu = a.alu
    a_high, b_high = a & -0x1000, b & -0x1000
    a_low, b_low = alu.sub(a, a_high), alu.sub(b, b_high)
    for left, right in ((a_high, b_high), (a_high, b_low), (a_low, b_high), (a_low, b_low)):
        total = alu.multiply_add(left, right, total)
    return total


def _nearest(near: Vector, rest: Vector, limit: Vector) -> Vector:
    """Moves to the next float, on the remainder's side, if the remainder is past the limit."""
    step = (rest >> 31) | 1
    return near.alu.where((limit - abs(rest)).test("<"), near + step, near)
