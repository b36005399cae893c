"""Inputs that broke other LayerNorms. Each test names the report."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts

from support import FAMILIES, HALF, float64_norm, mesh_of, normal, only_op, sharded, slow_except

ROADS = [{"device": d, "interpret": i} for d in FAMILIES for i in (False, True)]


def wide(y):
    return np.asarray(y).astype(np.float64)


@parameterized.parameters(*ROADS)
@pytest.mark.extended
class HardInputTest(parameterized.TestCase):
    def test_width_under_a_page(self, **road):
        """tenstorrent/tt-metal#28365"""
        y = ts.layer_norm(jnp.array([[[1, 0]]], HALF[road["device"]]), eps=1e-6, **road)
        np.testing.assert_array_equal(wide(y), [[[1, -1]]])

    def test_padding_stays_out_of_the_statistics(self, **road):
        """tenstorrent/tt-metal#41465, triton-lang/triton#9838. Interpreted, padding is NaN."""
        x = normal(1, 1, 37, 72) + 3
        np.testing.assert_allclose(ts.layer_norm(x, **road), float64_norm(x), atol=1e-5)
        y = ts.layer_norm(np.float32([[1, 2, 3]]), **road)
        np.testing.assert_allclose(y, [[-1.224736, 0, 1.224736]], atol=1e-6)

    def test_off_page_width_with_gamma_terminates(self, **road):
        """tenstorrent/tt-metal#43913"""
        x = jnp.zeros((32, 72), HALF[road["device"]]).at[:, :24].set(1)
        y = ts.layer_norm(x, jnp.ones(72, x.dtype), **road)
        np.testing.assert_allclose(wide(y), [[1.414182] * 24 + [-0.707091] * 48] * 32, rtol=2**-8)

    def test_large_mean_with_small_spread(self, **road):
        """microsoft/onnxruntime#28463"""
        y = ts.layer_norm(np.float32([[40000, 40001, 40002, 40003]]), **road)
        np.testing.assert_allclose(y, [[-1.341635, -0.447212, 0.447212, 1.341635]], atol=1e-6)

    def test_constant_row(self, **road):
        """jax-ml/jax#30426"""
        y = ts.layer_norm(np.full(3, -11.000002, np.float32), **road)
        np.testing.assert_allclose(y, 0, atol=1e-3)

    def test_range_of_the_sum_of_squares(self, **road):
        """tenstorrent/tt-metal#55159. The chip overflows too; docs/numerics.md has the range."""
        signs = np.resize(np.float32([-1, 1]), 512)
        np.testing.assert_allclose(ts.layer_norm((signs + 3) * 5e17, **road), signs, atol=1e-5)
        np.testing.assert_array_equal(ts.layer_norm((signs + 3) * 5e18, **road), 0)
        np.testing.assert_allclose(ts.rms_norm(np.full(512, 8e17, "float32"), **road), 1, atol=1e-5)
        np.testing.assert_array_equal(ts.rms_norm(np.full(512, 1e18, "float32"), **road), 0)

    def test_distributed_rms_takes_means_and_not_sums(self, **road):
        """tenstorrent/tt-xla#5209"""
        norm, spec = functools.partial(ts.rms_norm, axis_name="d", **road), jax.P(None, "d")
        spread = jax.jit(jax.shard_map(norm, mesh=mesh_of(d=2), in_specs=spec, out_specs=spec))
        y = spread(np.float32([[1] * 32 + [3] * 32]))
        np.testing.assert_allclose(y, [[0.447214] * 32 + [1.341641] * 32], atol=1e-6)

    def test_padding_stays_out_of_distributed_statistics(self, **road):
        """tenstorrent/tt-metal#41465"""
        norm, spec = (
            functools.partial(ts.rms_norm, axis_name="d", **road),
            jax.P(None, None, None, "d"),
        )
        spread = jax.jit(jax.shard_map(norm, mesh=mesh_of(d=2), in_specs=spec, out_specs=spec))
        np.testing.assert_allclose(spread(jnp.ones((1, 1, 37, 2 * 72), np.float32)), 1, atol=1e-6)

    def test_zero_centered_gamma(self, **road):
        """NVIDIA/Megatron-LM#6859"""
        gamma = np.float32([1, 0, 0, 2])
        norm = functools.partial(ts.rms_norm, gamma=gamma, zero_centered_gamma=True, **road)
        y, pull_back = jax.vjp(norm, np.float32([1, 2, 3, 4]))
        np.testing.assert_allclose(y, [0.730297, 0.730297, 1.095445, 4.381780], atol=1e-6)
        (dx,) = pull_back(jnp.ones(4, np.float32))
        np.testing.assert_allclose(dx, [0.499036, -0.097373, -0.328633, 0.170403], atol=1e-6)

    def test_empty_batch(self, **road):
        """Dao-AILab/flash-attention#1620"""
        x = jnp.ones((3, 0, 2520), HALF[road["device"]])
        for op in (ts.layer_norm, ts.rms_norm):
            norm = functools.partial(op, eps=1e-5, **road)
            y, pull_back = jax.vjp(norm, x, jnp.ones(2520, x.dtype))
            self.assertEqual((y.shape, y.dtype), (x.shape, x.dtype))
            np.testing.assert_array_equal(wide(pull_back(y)[1]), np.zeros(2520))
            self.assertEqual(ts.profile(norm)(x).ops, ())
            self.assertEqual(norm(jnp.ones((3, 0), np.float32)).shape, (3, 0))


@pytest.mark.extended
class WideRowTest(parameterized.TestCase):
    @slow_except({"interpret": True})
    @parameterized.parameters(*ROADS)
    def test_row_too_wide_for_l1(self, device, interpret):
        """tenstorrent/tt-metal#19427"""
        chip = "n150" if device == "p150" else device
        for shape in ((1, 9, 4096), (1, 7, 4544)):
            x = jnp.asarray(np.resize([0, 1], shape), HALF[device])
            gamma, beta = jnp.ones(shape[-1], x.dtype), jnp.zeros(shape[-1], x.dtype)
            for strategy in ("auto", "stream", "split"):
                options = {"eps": 1e-12, "strategy": strategy, "interpret": interpret}
                y = ts.layer_norm(x, gamma, beta, device=chip, **options)
                np.testing.assert_array_equal(wide(y), np.resize([-1, 1], shape))

    @slow_except({"device": "p150", "interpret": True}, {"device": "bow", "interpret": False})
    @parameterized.parameters(*ROADS)
    def test_backward_at_a_middling_width(self, **road):
        """tenstorrent/tt-metal#49389"""
        x = jnp.ones((32, 5120), HALF[road["device"]])
        _, pull_back = jax.vjp(functools.partial(ts.layer_norm, **road), x, x[0], x[0])
        dx, dgamma, dbeta = map(wide, pull_back(x))
        np.testing.assert_allclose(dx, 0, atol=1e-3)
        np.testing.assert_allclose(dgamma, 0, atol=1e-2)
        np.testing.assert_array_equal(dbeta, 32)
        dx, dgamma = map(wide, jax.vjp(functools.partial(ts.rms_norm, **road), x, x[0])[1](x))
        np.testing.assert_allclose(dx, 0, atol=1e-5)
        np.testing.assert_array_equal(dgamma, 32)


@pytest.mark.extended
class UnevenShardTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_142_pages_on_8_cores(self, interpret):
        """tenstorrent/tt-metal#9539"""
        x = jnp.asarray(np.resize([0, 1], (128, 4544)), "bfloat16")
        x = ts.grid_put(x, sharded(x.shape, "width", 8), device="n150")
        self.assertEqual(x.memory_config.shard_spec.shape, [128, 18 * 32])
        self.assertEqual(only_op(ts.layer_norm, x, strategy="split").num_tiles, 8)
        for strategy in ("auto", "split"):
            y = ts.layer_norm(x, strategy=strategy, interpret=interpret)
            np.testing.assert_allclose(wide(y), np.resize([-0.99998, 0.99998], x.shape), rtol=2**-8)


class AccuracyTest(parameterized.TestCase):
    @parameterized.parameters(*FAMILIES)
    @pytest.mark.extended
    def test_within_one_ulp_of_float64(self, device):
        """NVIDIA/TransformerEngine#2084"""
        x = normal(5040, 1280, dtype=HALF[device])
        exact = float64_norm(x, eps=1e-6)
        ulp = np.exp2(np.floor(np.log2(np.abs(exact)))) * float(jnp.finfo(x.dtype).eps)
        error = np.abs(wide(ts.layer_norm(x, eps=1e-6, device=device)) - exact)
        self.assertLessEqual((error - ulp).max(), 1e-6)

    def test_the_chips_own_error_is_kept(self):
        y = ts.layer_norm(np.full(768, 1000.1, np.float32))
        np.testing.assert_allclose(np.abs(y), 0.058, atol=5e-4)


@pytest.mark.both_jax
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_jaxs_debug_flags_name_the_kernel_at_fault(wrap):
    norm, x = wrap(lambda x, gamma: ts.layer_norm(x, gamma, eps=0.0)), np.eye(4, dtype=np.float32)
    ones, wanted = np.ones(4, np.float32), norm(x, np.ones(4, np.float32))
    with jax.debug_nans(True), jax.debug_infs(True):
        ts.testing.assert_same_bits(norm(x, ones), wanted)
        with pytest.raises(FloatingPointError, match=r"\(nan\) encountered in \w*layer_norm"):
            norm(0 * x, ones)
        with pytest.raises(FloatingPointError, match=r"\(inf\) encountered in \w*layer_norm"):
            norm(x, 3e38 * ones)
