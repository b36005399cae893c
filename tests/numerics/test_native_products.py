"""The native matrix unit has NumPy's bits, on each of its roads."""

import jax
import numpy as np
import pytest

from tessella.numerics._alu import NumpyAlu
from tessella.numerics.native import _products
from tessella.numerics.tensix._compute import plain_products
from tessella.numerics.tensix._matrix_unit import MatrixUnit
from tessella.testing import assert_same_bits

pytestmark = pytest.mark.both_jax

BINADES = [(-3, 3), (-70, -56), (-127, 3), (40, 49), (45, 70), (-127, 127), (-127, -115)]
"""Usual values, products that underflow, the largest moderate ones, and sums that overflow."""
UNITS = [(2, False, True), (4, True, True), (1, True, False), (3, False, False)]


def drawn(rng, shape):
    """Each member of the batch has a range of its own, and the last has infinities and NaNs."""
    low, high = rng.permutation(BINADES * 3).T[:, :, None, None]
    shape = len(low), *shape
    values = rng.choice([-1, 0, 1], shape) * rng.uniform(1, 2, shape)
    values = np.ldexp(values, rng.integers(low, high + 1, shape)).astype(np.float32)
    values[-1] = np.where(
        rng.random(shape[1:]) < 0.02, [np.inf, np.nan][rng.integers(2)], values[-1]
    )
    return values


@pytest.mark.parametrize("with_avx512", [False, True])
@pytest.mark.parametrize(
    ("seed", "unit"),
    [
        pytest.param(seed, MatrixUnit(*UNITS[seed % 4]), marks=[pytest.mark.slow] * (seed > 1))
        for seed in range(24)
    ],
)
def test_any_magnitudes_and_shapes(seed, unit, with_avx512, monkeypatch):
    if with_avx512 and not _products.has_avx512():
        pytest.skip("this processor has no AVX-512")
    monkeypatch.setattr(_products, "has_avx512", lambda: with_avx512)
    rng = np.random.default_rng(seed)
    m, k, n = [(67, 64, 20), (3, 32, 150)][seed] if seed < 2 else (*rng.integers(1, 80, 1), 96, 135)
    dst, a, b = (drawn(rng, shape) for shape in ((m, n), (m, k), (k, n)))
    with np.errstate(all="ignore"):
        wanted = plain_products(NumpyAlu(), unit, dst, a, b)
    assert_same_bits(jax.jit(lambda *xs: _products.native_products(unit, *xs))(dst, a, b), wanted)
