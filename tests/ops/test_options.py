import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.testing import assert_close_to_reference, assert_same_bits

from support import (
    FAMILIES,
    HALF,
    assert_close,
    float64_norm,
    jit_pulled_back,
    normal,
    only_op,
    pulled_back,
    shaped,
    sharded,
    slow_except,
)

OPS = ("layer_norm", "rms_norm", "residual_layer_norm", "residual_rms_norm")
X, RESIDUAL, GAMMA, GATE = (
    normal(2, 37, 72),
    normal(2, 37, 72, seed=1),
    normal(72, seed=2),
    normal(72, seed=3),
)
TRANSPOSES = {"transpose_residual": True, "transpose_out": True, "write_h": False}
KCAT = {"transpose_residual": True, "kcat_pages": 11}


class ReferenceTest(parameterized.TestCase):
    @parameterized.parameters(*OPS)
    def test_the_twin_has_the_same_arguments(self, name):
        def arguments(module):
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            return [(each.name, each.kind, each.default) for each in parameters]

        self.assertEqual(arguments(ts), arguments(ts.reference))

    def test_rms_norm_is_the_textbooks(self):
        x = X.astype(np.float64) * 1e-3
        expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * GAMMA
        for ops in (ts, ts.reference):
            assert_close(ops.rms_norm(x.astype("float32"), GAMMA), expected, 1e-5)

    @slow_except(
        {"name": "residual_layer_norm", "options": {"zero_centered_gamma": True}, "device": "bow"},
        {"name": "residual_rms_norm", "options": TRANSPOSES, "device": "p150"},
        {"name": "residual_layer_norm", "options": KCAT, "device": "bow"},
    )
    @parameterized.product(
        name=OPS[2:],
        options=({"zero_centered_gamma": True}, TRANSPOSES, KCAT),
        device=FAMILIES,
    )
    @pytest.mark.unoptimised
    @pytest.mark.extended
    def test_values_and_derivatives(self, name, options, device):
        args = X, RESIDUAL.mT if "transpose_residual" in options else RESIDUAL, GAMMA, GATE
        assert_close_to_reference(getattr(ts, name), *args[:3], gate=GATE, device=device, **options)

        @functools.partial(jax.jit, static_argnums=0)
        def derivatives(ops, *args):
            def fn(x, residual, gamma, gate):
                return getattr(ops, name)(x, residual, gamma, gate=gate, device=device, **options)

            return pulled_back(fn, *args)[1], jax.jvp(fn, args, args)[1]

        assert_close(derivatives(ts, *args), derivatives(ts.reference, *args))

    @pytest.mark.extended
    def test_without_a_gate_a_transposed_residual_has_its_own_gradient(self):
        square = X[:, :, :37]
        fn = functools.partial(ts.residual_rms_norm, transpose_residual=True)
        dx, dresidual = pulled_back(fn, square, square * 2)[1]
        assert_same_bits(dresidual, dx.mT)

    @pytest.mark.extended
    def test_zero_centered_gamma_adds_one_in_float32(self):
        x, gamma = X.astype(jnp.bfloat16), (GAMMA / 300).astype(jnp.bfloat16)
        expected = ts.layer_norm(x, gamma.astype("float32") + 1)
        assert_same_bits(ts.layer_norm(x, gamma, zero_centered_gamma=True), expected)
        assert_same_bits(ts.rms_norm(x, zero_centered_gamma=True), ts.rms_norm(x))


class TransposeTest(parameterized.TestCase):
    @parameterized.product(device=FAMILIES, strategy=("rows", "unfused"), on_tiles=(False, True))
    def test_transposes_are_exact(self, device, strategy, on_tiles):
        x = X if device == "p150" else X[:, :5]
        h, y = ts.residual_layer_norm(x, x * 3, GAMMA, gate=GATE, device=device)
        place = (
            functools.partial(ts.tile_put_sharded, tiles=(7, 2), device=device)
            if on_tiles
            else np.asarray
        )
        options = {"transpose_residual": True, "transpose_out": True, "interpret": True}
        got = ts.residual_layer_norm(
            place(x), place(x.mT * 3), GAMMA, gate=GATE, strategy=strategy, device=device, **options
        )
        assert_same_bits(jax.tree.leaves(got), [h, y.mT])

    def test_a_transpose_is_priced_and_is_cheaper_inside_the_kernel(self):
        def added(strategy):
            cycles = [
                only_op(ts.layer_norm, shaped(3520, 256), strategy=strategy, transpose_out=t).cycles
                for t in (False, True)
            ]
            return cycles[1] - cycles[0]

        self.assertBetween(added("rows"), 1, added("unfused") / 4)

    @slow_except("bow")
    @parameterized.parameters(*FAMILIES)
    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_mlp_mixer_block(self, device):
        """The token-mixing MLP works on [channels, tokens], and no transpose is host work."""
        tokens, channels = 20, 48
        shapes = [
            (tokens, 16),
            (16, tokens),
            (channels, 64),
            (64, channels),
            (channels,),
            (channels,),
        ]
        weights = [normal(*shape, seed=i) / 4 for i, shape in enumerate(shapes)]

        def mlp(x, up, down):
            return jax.nn.gelu(x @ up) @ down

        def fused(w, x):
            mixed = mlp(ts.layer_norm(x, w[4], transpose_out=True, device=device), *w[:2])
            h, y = ts.residual_layer_norm(x, mixed, w[5], transpose_residual=True, device=device)
            return h + mlp(y, *w[2:4])

        def textbook(w, x):
            h = x + mlp(ts.reference.layer_norm(x, w[4]).mT, *w[:2]).mT
            return h + mlp(ts.reference.layer_norm(h, w[5]), *w[2:4])

        x = normal(3, tokens, channels)
        assert_close(
            *(jax.jit(functools.partial(pulled_back, f))(weights, x) for f in (fused, textbook))
        )
        report = ts.profile(fused)(weights, x)
        self.assertEqual([op.name for op in report.ops], ["layer_norm", "residual_layer_norm"])
        self.assertNotIn("transpose", report.host_ops)
        self.assertIn("transpose", ts.profile(textbook)(weights, x).host_ops)


class KcatTest(parameterized.TestCase):
    @slow_except({"width": 72})
    @parameterized.product(device=FAMILIES, width=(64, 72), road=("compiled", "plain", "tiles"))
    @pytest.mark.extended
    def test_layout(self, device, width, road):
        x, pages = X[:, :3, :width], -(-width // 32)
        given = ts.tile_put_sharded(x, (1, 0), device) if road == "tiles" else x
        operand = ts.layer_norm(
            given, kcat_pages=3 * pages + 3, device=device, interpret=road != "compiled"
        )
        y = np.pad(ts.layer_norm(x, device=device), [(0, 0), (0, 0), (0, 32 * pages - width)])
        high = y.astype(jnp.dtype(HALF[device])).astype("float32")
        constants = np.broadcast_to(np.float32([1] * 32 + [0] * 64), (2, 3, 96))
        assert_same_bits(np.asarray(operand), np.concatenate([high, high, y - high, constants], -1))

    @slow_except({"device": "p150", "width": 72}, {"device": "bow", "width": 256})
    @parameterized.product(device=FAMILIES, width=(256, 72))
    @pytest.mark.extended
    def test_a_matmul_on_it_is_50_times_closer_to_float64(self, device, width):
        x, weights, bias = normal(64, width), normal(width, 96, seed=1) / 16, normal(96, seed=2)
        exact = float64_norm(x) @ weights.astype(np.float64) + bias.astype(np.float64)
        pages = 3 * -(-width // 32) + 2

        def matmul(a, b):
            return jnp.matmul(
                *(m.astype(HALF[device]) for m in (a, b)), preferred_element_type="float32"
            )

        @jax.jit
        def both(x, weights, bias):
            stacked = ts.kcat_weights(weights, bias, kcat_pages=pages, device=device)
            kcat = matmul(ts.layer_norm(x, kcat_pages=pages, device=device), stacked)
            return kcat, matmul(ts.layer_norm(x, device=device), weights) + bias[None]

        kcat, plain = (np.abs(np.float64(y) - exact).max() for y in both(x, weights, bias))
        self.assertGreater(plain / kcat, 50)

    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_gradients_pass_through_the_operand_and_the_weights(self):
        def kcat(x, weights, bias):
            return ts.rms_norm(x, kcat_pages=10) @ ts.kcat_weights(weights, bias)

        def plain(x, weights, bias):
            return ts.reference.rms_norm(x) @ weights + bias[None]

        args = X[0], normal(72, 8), normal(8)
        assert_close(jit_pulled_back(kcat, *args), jit_pulled_back(plain, *args))

    def test_rows_of_no_width_still_have_their_ones(self):
        np.testing.assert_array_equal(ts.layer_norm(X[..., :0], kcat_pages=1), 1)

    def test_its_gradient_in_l1_is_counted_once(self):
        def backward_pages(config):
            norm = functools.partial(
                ts.layer_norm, kcat_pages=25, memory_config=config, strategy="rows"
            )
            report = ts.profile(functools.partial(pulled_back, norm))(shaped(32, 256))
            return report.ops[-1].peak_tile_bytes // 4096

        self.assertEqual(backward_pages(sharded((32, 800), "height", 1)), backward_pages(None) + 25)

    def test_bad_weights(self):
        with self.assertRaisesRegex(ValueError, r"bias has shape \(3,\).*\(8,\)"):
            ts.kcat_weights(normal(72, 8), normal(3))
        with self.assertRaisesRegex(ValueError, "kcat_pages=9 is too few.*10 or more"):
            ts.kcat_weights(normal(72, 8), kcat_pages=9)
