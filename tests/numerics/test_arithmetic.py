import functools
import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.numerics._alu import NumpyAlu, XlaAlu
from tessella.numerics._arithmetic import IpuArithmetic, TensixArithmetic
from tessella.numerics._mad import multiply_add
from tessella.testing import assert_same_bits

from support import DATA, normal

pytestmark = pytest.mark.both_jax

ALUS = (
    ("numpy", NumpyAlu(), lambda f: f),
    ("xla_cpu", XlaAlu(on_cpu=True), jax.jit),
    ("xla_elsewhere", XlaAlu(on_cpu=False), jax.jit),
)


def rational_multiply_add(a, b, c):
    exponent = lambda value: math.frexp(value)[1] - 1
    grid = Fraction(2) ** (max(exponent(a) + exponent(b), exponent(c)) - 26)

    def to_odd(value):
        steps = value / grid
        return steps if steps.denominator == 1 else math.floor(steps) | 1

    return float((to_odd(Fraction(a) * Fraction(b)) + to_odd(Fraction(c))) * grid)


class ArithmeticTest(parameterized.TestCase):
    @parameterized.named_parameters(*ALUS)
    def test_rsqrt_has_ttsims_bits_special_values_included(self, alu, wrap):
        golden = np.load(DATA / "ttsim_rsqrt.npz")
        with np.errstate(all="ignore"):
            assert_same_bits(wrap(TensixArithmetic(alu).rsqrt)(golden["x"]), golden["y"])

    @parameterized.named_parameters(*ALUS)
    def test_multiply_add_follows_its_definition(self, alu, wrap):
        a, b, c = normal(3, 3000)
        c[:1000] *= np.exp2(np.arange(1000) % 80 - 40, dtype=np.float32)
        c[1000:2000] = -(a * b)[1000:2000]
        triples = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
        expected = np.float32([rational_multiply_add(*triple) for triple in triples])
        assert_same_bits(wrap(lambda *xs: multiply_add(alu, *xs))(a, b, c), expected)

    @parameterized.named_parameters(*ALUS)
    def test_ipu_root_is_ieee(self, alu, wrap):
        values = np.abs(normal(4096))
        assert_same_bits(wrap(IpuArithmetic(alu).rsqrt)(values), 1 / np.sqrt(values))

    @parameterized.named_parameters(*ALUS)
    def test_product_is_not_contracted(self, alu, wrap):
        a, b, c = normal(3, 4096)
        assert_same_bits(wrap(lambda a, b, c: alu.add(alu.mul(a, b), c))(a, b, c), a * b + c)

    @parameterized.named_parameters(*ALUS)
    def test_denormals_flush_and_keep_their_sign(self, alu, wrap):
        a, b = np.float32([1e-20, -1e-20, 2e-19]), np.float32([1e-20, 1e-20, 2e-19])
        assert_same_bits(wrap(alu.mul)(a, b), np.float32([0.0, -0.0, a[2] * b[2]]))
        assert_same_bits(wrap(alu.sub)(*np.float32([[1.2e-38], [1.3e-38]])), np.float32([-0.0]))

    @parameterized.named_parameters(*ALUS)
    def test_ipu_float16_saturates(self, alu, wrap):
        narrow = wrap(lambda values: IpuArithmetic(alu).narrow(values, "float16"))
        got = narrow(np.float32([1e6, -1e6, np.inf, 6e-8]))
        assert_same_bits(got, np.float16([65504, -65504, np.nan, 6e-8]))

    def test_ipu_order_is_the_documented_one(self):
        def total(terms):
            lanes = np.pad(terms, ((0, 0), (0, -terms.shape[1] % 24))).reshape(len(terms), -1, 24)
            t = functools.reduce(np.add, lanes.swapaxes(0, 1)).reshape(-1, 6, 4).T
            return functools.reduce(np.add, (t[0] + t[1]) + (t[2] + t[3]))[:, None]

        x, w = normal(70, 100), np.float32(1 / 100)
        d = x - total(x) * w
        y, pull_back = jax.vjp(lambda beta: ts.layer_norm(x, None, beta, device="bow"), x[0])
        assert_same_bits(y, d * (1 / np.sqrt(total(d * d) * w + np.float32(1e-5))) + x[0])
        assert_same_bits(pull_back(x)[0], total(x.T)[:, 0])

    def test_fold_flushes_partial_sums(self):
        terms = np.float32([[1.3e-38], [-1.2e-38], [2e-38]])
        assert_same_bits(NumpyAlu().fold(np.float32([0]), terms), terms[2])
