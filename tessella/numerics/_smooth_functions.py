"""The activations themselves, from single float32 operations, so that each ALU gives their bits.

They stand in where a chip's own recipe is not known.
"""

import functools
import math

import numpy as np

from tessella.numerics import _functions
from tessella.numerics._alu import Alu, Values

_F32 = np.float32
_GELU_IS_ZERO, _GELU_IS_X, _PIECES_IN_ONE = -5.54259443, 6, 32


def activated_exactly(alu: Alu, name: str | None, x: Values) -> Values:
    if name in ("relu", "relu6"):
        positive = alu.xp.where(x <= 0, _F32(0), x)
        return alu.xp.where(x > 6, _F32(6), positive) if name == "relu6" else positive
    return x if name is None else alu.flush(_smooth(alu, name, x))


def _smooth(alu: Alu, name: str, x: Values) -> Values:
    def sigmoid(x: Values) -> Values:
        return alu.seal(_F32(1) / alu.add(_F32(1), _functions.exp(alu, -x)))

    if name == "sigmoid":
        return sigmoid(x)
    cube = alu.mul(x, alu.mul(x, x))
    if name == "tanh":
        far = alu.sub(alu.mul(sigmoid(x + x), _F32(2)), _F32(1))
        return alu.xp.where(abs(x) < 0.05, alu.sub(x, alu.mul(cube, _F32(1 / 3))), far)
    if name in ("gelu", "gelu_approx"):
        gate = _normal_distribution(alu, x)
    else:
        bent = alu.mul(alu.add(x, alu.mul(cube, _F32(0.044715))), _F32(math.sqrt(8 / math.pi)))
        gate = sigmoid(x if name == "silu" else bent)
    return alu.xp.where(gate == 0, _F32(0), alu.mul(x, gate))


def _normal_distribution(alu: Alu, x: Values) -> Values:
    """From a polynomial for each piece of the axis, so that it is rounded about once."""
    xp, edge = alu.xp, _F32(_GELU_IS_X)
    position = xp.where(x < edge, xp.maximum(x, -edge), edge) * _F32(_PIECES_IN_ONE)
    middle = xp.round(position)
    piece = middle.astype(np.int32) + _GELU_IS_X * _PIECES_IN_ONE
    constant, *others = (xp.asarray(each)[piece] for each in _polynomials())
    rest = functools.reduce(lambda total, c: alu.add(alu.mul(total, position - middle), c), others)
    return xp.where(x > _F32(_GELU_IS_ZERO), alu.add(constant, rest), _F32(0))


@functools.cache
def _polynomials() -> np.ndarray:
    """The constants in float32, then the highest power's terms first, down to the rest of those."""
    last, offsets = _GELU_IS_X * _PIECES_IN_ONE, np.linspace(-0.5, 0.5, 9)
    points = (offsets[:, None] + np.arange(-last, last + 1)) / _PIECES_IN_ONE
    terms = np.polyfit(offsets, np.vectorize(math.erfc)(-points / math.sqrt(2)) / 2, 4)
    constants = terms[-1].astype(_F32)
    return np.array([constants, *terms[:-1], terms[-1] - constants], _F32)
