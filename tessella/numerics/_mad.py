"""The SFPU's multiply-add, which is neither a true FMA nor two roundings.

Let E be the larger of exponent(a) + exponent(b) and exponent(c). The exact product and c are each
rounded to odd on a grid of 2^(E - 26), added, and rounded to nearest even (tenstorrent/ttsim,
src/fma.cpp). It is done in 32-bit integers, so JAX's x64 flag does not matter.
"""

import numpy as np

from tessella.numerics._alu import Alu, Values

_BIAS = 127


def multiply_add(alu: Alu, a: Values, b: Values, c: Values) -> Values:
    """a * b + c, for finite operands whose result is zero or normal."""
    xp = alu.xp
    (sign_a, exponent_a, a), (sign_b, exponent_b, b), (sign_c, exponent_c, c) = (
        _fields(alu, value) for value in (a, b, c)
    )
    exponent_product = xp.where((a == 0) | (b == 0), np.int32(0), exponent_a + exponent_b - _BIAS)
    exponent = xp.maximum(exponent_product, exponent_c)
    product = _shift_to_odd(alu, _top_of_product(a, b), exponent - exponent_product)
    addend = _shift_to_odd(alu, c << 3, exponent - exponent_c)
    total = xp.where(sign_a ^ sign_b, -product, product) + xp.where(sign_c, -addend, addend)
    scaled = alu.bitcast(total.astype(np.float32), np.int32) + ((exponent - _BIAS - 26) << 23)
    return alu.bitcast(xp.where(total == 0, np.int32(0), scaled), np.float32)


def _fields(alu: Alu, value: Values) -> tuple[Values, Values, Values]:
    """Sign, biased exponent and 24-bit significand. A denormal counts as zero."""
    bits = alu.bitcast(value, np.int32)
    exponent = (bits >> 23) & 0xFF
    significand = alu.xp.where(exponent == 0, np.int32(0), (bits & 0x7FFFFF) | 0x800000)
    return bits < 0, exponent, significand


def _top_of_product(a: Values, b: Values) -> Values:
    """a * b / 2^20 rounded to odd, from 12-bit halves so that nothing overflows."""
    a_high, a_low, b_high, b_low = a >> 12, a & 0xFFF, b >> 12, b & 0xFFF
    low = a_low * b_low
    middle = a_high * b_low + a_low * b_high + (low >> 12)
    inexact = ((low & 0xFFF) | (middle & 0xFF)) != 0
    return (((a_high * b_high) << 4) + (middle >> 8)) | inexact.astype(np.int32)


def _shift_to_odd(alu: Alu, value: Values, distance: Values) -> Values:
    distance = alu.xp.minimum(distance, np.int32(30))
    kept = value >> distance
    return kept | ((kept << distance) != value).astype(np.int32)
