"""Dropping a float32's last bits, as the unpacker and the packer do."""

import numpy as np

from tessella.chips._formats import BLOCK_FLOATS
from tessella.numerics._alu import SIGN_BIT, Alu, Values
from tessella.numerics._block_float import round_on_device

BFLOAT16, TF32 = 7, 10
"""Their fraction bits."""
EXPONENT, FRACTION = 0x7F800000, 0x7FFFFF


def truncated(alu: Alu, x: Values, bits: int) -> Values:
    return alu.bitcast(alu.bitcast(x, np.int32) & -(1 << 23 - bits), np.float32)


def rounded_away(alu: Alu, x: Values, bits: int) -> Values:
    """To nearest, with ties away from zero."""
    bumped = alu.bitcast(x, np.int32) + (1 << 22 - bits)
    return alu.bitcast(bumped & -(1 << 23 - bits), np.float32)


def rounded_even(alu: Alu, x: Values) -> Values:
    """To bfloat16. A NaN stays one."""
    bits = alu.bitcast(alu.seal(x), np.int32)
    return alu.bitcast((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000, np.float32)


def flushed(alu: Alu, x: Values) -> Values:
    """A denormal, and a zero of either sign, give +0."""
    bits = alu.bitcast(x, np.int32)
    return alu.bitcast(alu.xp.where(bits & EXPONENT == 0, 0, bits), np.float32)


def packed(alu: Alu, x: Values, name: str) -> Values:
    """What memory holds once Dst is written in that format. A NaN leaves as an infinity."""
    if name not in ("bfloat16", *BLOCK_FLOATS):
        return x
    bits = alu.bitcast(x, np.int32)
    x = alu.bitcast(alu.xp.minimum(bits & ~SIGN_BIT, EXPONENT) | bits & SIGN_BIT, np.float32)
    x = flushed(alu, rounded_away(alu, x, BFLOAT16 - (name in BLOCK_FLOATS)))
    return round_on_device(alu, x, name) if name in BLOCK_FLOATS else x
