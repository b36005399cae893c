"""exp and log from single float32 operations, so that NumPy and XLA give the same bits.

They are Tessella's own, not a chip's, and within 2 units in the last place.
"""

import math
from collections.abc import Sequence

import numpy as np

from tessella.numerics._alu import Alu, Values

_F32 = np.float32
_LN2_HIGH, _LN2_LOW = _F32(355 / 512), _F32(math.log(2) - 355 / 512)
"""The first has so few bits that its product with an exponent is exact."""
_BITS_OF_ROOT_HALF = np.int32(0x3F3504F3)


def exp(alu: Alu, values: Values) -> Values:
    x = alu.xp.clip(values, _F32(-104), _F32(89))
    k = alu.xp.round(alu.mul(x, _F32(math.log2(math.e))))
    rest = alu.sub(alu.sub(x, alu.mul(k, _LN2_HIGH)), alu.mul(k, _LN2_LOW))
    result = _polynomial(alu, rest, [1 / math.factorial(n) for n in range(8)])
    exponent = alu.xp.where(k == k, k, 0).astype(np.int32)
    for half in (exponent >> 1, exponent - (exponent >> 1)):  # 2**k alone may not be a float32
        result = alu.mul(result, alu.bitcast((half + 127) << 23, np.float32))
    return result


def log(alu: Alu, values: Values) -> Values:
    xp, bits = alu.xp, alu.bitcast(values, np.int32)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 23
    near_one, k = alu.bitcast(bits - (exponent << 23), np.float32), exponent.astype(np.float32)
    s = alu.seal(alu.sub(near_one, _F32(1)) / alu.add(near_one, _F32(1)))
    series = alu.mul(s, _polynomial(alu, alu.mul(s, s), [2 / n for n in (1, 3, 5, 7, 9)]))
    result = alu.add(alu.add(series, alu.mul(k, _LN2_LOW)), alu.mul(k, _LN2_HIGH))
    result = xp.where(values == 0, _F32(-np.inf), xp.where(values == np.inf, values, result))
    return xp.where(values >= 0, result, _F32(np.nan))


def _polynomial(alu: Alu, x: Values, coefficients: Sequence[float]) -> Values:
    total: Values = _F32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = alu.add(alu.mul(x, total), _F32(coefficient))
    return total
