"""Rounding to bfloat8_b and bfloat4_b, in integers, so that no backend can change a bit.

Each function takes and returns float32. Blocks run along the last axis, and a short last one is
padded with zeros. An infinity or a NaN stays, and takes the rest of its block to zero.
"""

from collections.abc import Callable

import numpy as np

from tessella.chips._formats import BLOCK, BLOCK_FLOATS
from tessella.numerics._alu import SIGN_BIT, Alu, Values

_FRACTION_BITS = 23


def round_on_host(alu: Alu, values: Values, name: str) -> Values:
    """As tt-metal's blockfloat_common.cpp: to nearest even, ignoring the bits shifted out."""
    dropped = _FRACTION_BITS + 1 - BLOCK_FLOATS[name].magnitude_bits

    def magnitudes(aligned: Values) -> Values:
        return (aligned + (1 << dropped - 1) - 1 + (aligned >> dropped & 1)) >> dropped

    return _rounded(alu, alu.bitcast(alu.seal(values), np.int32), name, magnitudes)


def round_on_device(alu: Alu, values: Values, name: str) -> Values:
    """As the packer: to 7 bits, with ties away from zero.

    For bfloat4_b it first rounds each element to 7 bits on its own, and truncates at the end.
    """
    bits, kept = alu.bitcast(alu.seal(values), np.int32), BLOCK_FLOATS[name].magnitude_bits
    if kept < 7:
        bits = (bits + (1 << 16)) & -(1 << 17)
    return _rounded(alu, bits, name, lambda aligned: (aligned + (1 << 16)) >> 17 >> 7 - kept)


def _rounded(alu: Alu, bits: Values, name: str, magnitudes: Callable[[Values], Values]) -> Values:
    xp, kept, shape = alu.xp, BLOCK_FLOATS[name].magnitude_bits, bits.shape
    *leading, width = shape or (1,)
    padded = xp.pad(bits.reshape(*leading, width), [*[(0, 0)] * len(leading), (0, -width % BLOCK)])
    blocks = padded.reshape(*leading, padded.shape[-1] // BLOCK, BLOCK)
    exponents = blocks >> _FRACTION_BITS & 255
    shared = exponents.max(-1, keepdims=True)
    significands = xp.where(
        exponents > 0, blocks & (1 << _FRACTION_BITS) - 1 | 1 << _FRACTION_BITS, 0
    )
    aligned = significands >> xp.minimum(shared - exponents, 31)
    magnitude = xp.minimum(magnitudes(aligned), (1 << kept) - 1)
    scale = (shared - 127 - (kept - 1)) << _FRACTION_BITS
    scaled = alu.bitcast(magnitude.astype(np.float32), np.int32) + scale | blocks & SIGN_BIT
    result = xp.where(magnitude > 0, scaled, 0).reshape(padded.shape)[..., :width]
    return alu.bitcast(result.reshape(shape), np.float32)
