import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from flax import nnx

import tessella as ts
from tessella import precision
from tessella.testing import assert_same_bits

from support import DATA, assert_close, mesh_of, normal, pulled_back, shaped, slow_except

pytestmark = pytest.mark.unoptimised

replace = dataclasses.replace
DELAYED, CURRENT = precision.bf16_with_fp8_mixed(), precision.bf16_with_fp8_current_scaling_mixed()
X, W = normal(40, 160), normal(160, 48, seed=1) / 12
UNROTATED = [name for name in precision.RECIPES if "nvfp4" not in name]
"""NVFP4's three matmuls, and its training, are in test_nvfp4.py."""


class ConfigTest(parameterized.TestCase):
    @parameterized.product(
        [
            {"base": "bf16", "of_base": ("bf16-mixed", jnp.bfloat16, jnp.bfloat16, False, True)},
            {"base": "fp16", "of_base": ("16-mixed", jnp.float16, jnp.float16, False, False)},
        ],
        [
            {"overlay": name, "of_overlay": rest}
            for name, *rest in (
                ("", None, "delayed", False, 1, "most_recent", 0, False),
                ("with_fp8_", "hybrid", "delayed", True, 1024, "max", 0, False),
                ("with_mxfp8_", "e4m3", "mxfp8", True, 1, "most_recent", 0, True),
                (
                    "with_fp8_current_scaling_",
                    "hybrid",
                    "tensorwise",
                    True,
                    1,
                    "most_recent",
                    1,
                    False,
                ),
                (
                    "with_fp8_subchannel_scaling_",
                    "hybrid",
                    "blockwise",
                    False,
                    1,
                    "most_recent",
                    0,
                    False,
                ),
            )
        ],
    )
    def test_nemos_values(self, base, of_base, overlay, of_overlay):
        c = getattr(precision, f"{base}_{overlay}mixed")()
        self.assertEqual(
            (
                c.precision,
                c.params_dtype,
                c.pipeline_dtype,
                c.autocast_enabled,
                c.grad_reduce_in_fp32,
            ),
            of_base,
        )
        fields = (
            c.fp8,
            c.fp8_recipe,
            c.fp8_param_gather,
            c.fp8_amax_history_len,
            c.fp8_amax_compute_algo,
        )
        self.assertEqual(
            [*fields, c.num_layers_at_end_in_bf16, c.reuse_grad_buf_for_mxfp8_param_ag], of_overlay
        )
        self.assertLen({c, replace(c)}, 1)

    @parameterized.parameters(
        ({"fp8": "e5m2"}, "unknown fp8"),
        ({"fp8": None}, "fp8_param_gather is set but fp8 is None"),
        ({"params_dtype": jnp.float16}, "make them agree"),
        ({"first_last_layers_bf16": True}, "does not go with delayed"),
        ({"num_layers_at_end_in_bf16": 1}, "first_last_layers_bf16 is False"),
        ({"fp8_recipe": "mxfp8"}, "reuse_grad_buf"),
        ({"fp8": "bfloat8_b"}, "block_float"),
        ({"fp8_multi_head_attention": True}, "needs fp8_dot_product_attention"),
        ({"fp8_amax_history_len": 0}, ">= 1"),
        ({"loss_scale": 0}, "positive"),
        ({"fp8_wgrad": "no"}, "not a flag"),
    )
    def test_refused(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            replace(DELAYED, **changes)

    def test_first_and_last_layers_stay_wide(self):
        self.assertEqual(
            [CURRENT.for_layer(i, 4) for i in range(4)],
            [precision.bf16_mixed(), CURRENT, CURRENT, precision.bf16_mixed()],
        )


class DelayedTest(parameterized.TestCase):
    def scales(self, amaxes, **changes):
        config = replace(DELAYED, fp8_amax_history_len=3, **changes)
        states = [precision.init_scaling(config)]
        for amax in amaxes:
            states.append(precision.update_scaling(config, states[-1], [amax] * 3))
        return [float(state.input.scale) for state in states]

    def test_the_worked_example(self):
        self.assertEqual(self.scales([2, 8, 1, 1, 1]), [1, 224, 56, 56, 56, 448])
        self.assertEqual(
            precision.quantize(np.float32([8]), DELAYED.quantizer("input", 224.0)).dequantize(), 2
        )

    def test_margin_algorithm_and_special_values(self):
        self.assertEqual(
            self.scales([2, 8, 1], fp8_amax_compute_algo="most_recent", fp8_margin=1),
            [1, 112, 28, 224],
        )
        self.assertEqual(self.scales([0, 2, np.inf, 1, 1, 1]), [1, 1, 224, 224, 224, 224, 448])
        self.assertEqual(self.scales([1e-38, np.nan])[1:], [np.finfo(np.float32).max] * 2)

    def test_the_gradient_holds_each_amax_also_across_chips(self):
        loss = lambda x, state: 3 * precision.matmul(x, W, DELAYED, state).astype("f").sum()
        total = lambda *args: jax.lax.psum(loss(*args), "d")
        mapped = jax.shard_map(
            total, mesh=mesh_of(d=4), in_specs=(jax.P("d"), jax.P()), out_specs=jax.P()
        )
        expected = [abs(each.astype(jnp.bfloat16)).max() for each in (X, W)] + [3]
        for fn in (loss, mapped):
            seen = jax.jit(jax.grad(fn, 1))(X, precision.init_scaling(DELAYED))
            self.assertEqual([float(each.scale) for each in seen], list(map(float, expected)))


@pytest.mark.extended
class MatmulTest(parameterized.TestCase):
    @slow_except(
        "bf16_mixed",
        "bf16_with_fp8_mixed",
        "bf16_with_mxfp8_mixed",
        "bf16_with_fp8_subchannel_scaling_mixed",
        "bf16_with_bfloat8_b_mixed",
    )
    @parameterized.parameters(
        *(name for name in UNROTATED if "fp16_with" not in name or "fnuz" in name)
    )
    def test_each_matmul_has_its_own_formats_and_blocks(self, name):
        config = precision.RECIPES[name]()

        def rounded(a, role, *, along):
            a = a.astype(config.compute_dtype)
            quantizer = config.quantizer(
                role, 1.0 if "fp8_mixed" in name and "mx" not in name else None
            )
            if quantizer is None:
                return np.float64(a)
            round_trip = jax.jit(lambda a: precision.quantize(a, quantizer).dequantize())
            back = round_trip(a if along else a.T)
            return np.float64(back if along else back.T)

        layer = lambda x, w: precision.matmul(x, w, config, precision.init_scaling(config))
        y, (dx, dw) = jax.jit(functools.partial(pulled_back, layer))(X, W)
        g = normal(*y.shape, seed=9, dtype=y.dtype)
        self.assertEqual((y.dtype, dw.dtype), (config.pipeline_dtype, jnp.float32))
        for found, wanted in (
            (y, rounded(X, "input", along=1) @ rounded(W, "weight", along=0)),
            (dx, rounded(g, "gradient", along=1) @ rounded(W, "weight", along=1).T),
            (dw, rounded(X, "input", along=0).T @ rounded(g, "gradient", along=0)),
        ):
            np.testing.assert_allclose(np.float64(found), wanted, 2**-8, 1e-4)

    def matmuls(self, config, device="p150"):
        step = functools.partial(pulled_back, lambda x, w: precision.matmul(x, w, config))
        return [
            op
            for op in ts.profile(step, device)(shaped(512, 1024), shaped(1024, 1024)).ops
            if op.name == "matmul"
        ]

    def test_formats_decide_the_cycles(self):
        both = ("float8_e4m3fn", "float8_e5m2")
        self.assertEqual([op.emulated for op in self.matmuls(CURRENT)], [both[:1], both, both])
        self.assertEqual(
            [op.emulated for op in self.matmuls(replace(CURRENT, fp8="e4m3", fp8_wgrad=False))],
            [both[:1], both[:1], ()],
        )
        self.assertEqual(self.matmuls(precision.fp16_mixed())[0].emulated, ("float16",))
        for device, wide, native in (
            ("p150", precision.bf16_mixed(), precision.bf16_with_bfloat8_b_mixed()),
            ("c600", precision.fp16_mixed(), precision.fp16_with_fp8_fnuz_mixed()),
        ):
            slow, fast = (self.matmuls(config, device)[0] for config in (wide, native))
            self.assertLess(fast.cycles, 0.9 * slow.cycles)
            self.assertEqual(fast.emulated, ())

    def test_autocast_and_pipeline_dtype(self):
        config = precision.MixedPrecisionConfig(
            precision="bf16-mixed",
            params_dtype="float32",
            pipeline_dtype="float32",
            autocast_enabled=True,
        )
        narrow = [np.float32(each.astype(jnp.bfloat16)) for each in (X, W)]
        assert_close(precision.matmul(X, W, config), narrow[0] @ narrow[1])

    @slow_except(
        {"device": "p150", "recipe": precision.bf16_with_mxfp8_mixed},
        {"device": "c600", "recipe": precision.fp16_mixed},
    )
    @parameterized.product(
        device=("p150", "c600"), recipe=(precision.bf16_with_mxfp8_mixed, precision.fp16_mixed)
    )
    def test_norm_dense(self, device, recipe):
        args = X, normal(160, seed=2), normal(160, seed=3), W
        fused = lambda *args: precision.norm_dense(*args, recipe(), device=device).astype("f")
        plain = lambda x, gamma, beta, w: ts.reference.layer_norm(x, gamma, beta) @ w
        found, wanted = (
            jax.tree.leaves(jax.jit(functools.partial(pulled_back, f))(*args))
            for f in (fused, plain)
        )
        for a, b in zip(found, wanted, strict=True):
            self.assertBetween(
                np.linalg.norm(a - b) / np.linalg.norm(b), 1e-4, 0.06 if recipe().fp8 else 0.002
            )
        names = [op.name for op in ts.profile(fused)(*args).ops]
        self.assertEqual(names, ["layer_norm", *["quantize"] * bool(recipe().fp8), "matmul"])

    def test_attention(self):
        q, k, v = (normal(2, 16, 3, 8, seed=i) for i in range(3))
        exact, errors = jax.nn.dot_product_attention(q, k, v, is_causal=True), []
        dot = replace(DELAYED, fp8_dot_product_attention=True)
        for config in (DELAYED, dot, replace(dot, fp8_multi_head_attention=True)):
            attend = functools.partial(precision.attention, config=config, is_causal=True)
            errors.append(
                np.linalg.norm(np.float32(jax.jit(attend)(q, k, v)) - exact) / np.linalg.norm(exact)
            )
        self.assertTrue(5 * errors[0] < errors[1] < errors[2] < 0.1, errors)
        self.assertEqual(
            [op.shape for op in ts.profile(attend)(q, k, v).ops if op.name == "matmul"],
            [(6, 16, 8, 16), (6, 16, 16, 8)],
        )

    def test_layers(self):
        key, state = jax.random.key(0), precision.init_scaling(DELAYED)
        linen = ts.nn.linen.NormDense(48, DELAYED, epsilon=1e-5)
        parameters = linen.init(key, X, state)["params"]
        equinox = ts.nn.equinox.NormDense(160, 48, DELAYED, key=key)
        module = ts.nn.nnx.NormDense(160, 48, DELAYED, epsilon=1e-5, rngs=nnx.Rngs(0))
        for layer, kernel in (
            (functools.partial(linen.apply, {"params": parameters}), parameters["kernel"]),
            (equinox, equinox.parameters["kernel"]),
            (module, module.kernel[...]),
        ):
            assert_same_bits(
                layer(X, state),
                precision.norm_dense(X, None, None, kernel, DELAYED, state, eps=1e-5),
            )
        with self.assertRaisesRegex(ValueError, "init_scaling"):
            equinox(X)


class CollectiveTest(parameterized.TestCase):
    def collectives(self, fn, config):
        mapped = jax.shard_map(
            lambda w: fn(w, config, "d"),
            mesh=mesh_of(d=4),
            in_specs=jax.P("d"),
            out_specs=jax.P("d"),
        )
        ops = ts.profile(mapped)(shaped(4096, 1024)).ops  # so that the barrier is a small part
        return jax.jit(mapped), max(
            (op for op in ops if op.strategy == "line"), key=lambda op: op.cycles
        )

    def test_gradients(self):
        (wide, slow), (narrow, fast) = (
            self.collectives(precision.all_reduce_grads, replace(DELAYED, grad_reduce_in_fp32=each))
            for each in (True, False)
        )
        self.assertEqual((slow.dtype, fast.dtype), ("float32", "bfloat16"))
        self.assertLess(fast.cycles, 0.8 * slow.cycles)
        assert_close(wide(W)[:40], W.reshape(4, 40, 48).sum(0), 1e-6)
        self.assertBetween(abs(narrow(W) - wide(W)).max(), 1e-4, 1e-2)

    @parameterized.parameters(
        CURRENT, replace(precision.bf16_with_bfloat8_b_mixed(), fp8_param_gather=True)
    )
    @pytest.mark.extended
    def test_parameters(self, config):
        (_, slow), (gather, fast) = (
            self.collectives(precision.all_gather_params, c)
            for c in (precision.bf16_mixed(), config)
        )
        self.assertEqual((slow.dtype, fast.dtype), ("bfloat16", "uint8"))
        self.assertLess(fast.cycles, 0.85 * slow.cycles)
        assert_same_bits(
            gather(W)[:160], precision.quantize(W, config.quantizer("weight")).dequantize()
        )
        np.testing.assert_array_equal(jax.grad(lambda w: gather(w).sum())(W), np.full_like(W, 4))


INPUTS = normal(64, 16, seed=5)
TARGETS = np.tanh(INPUTS @ normal(16, 8, seed=6) / 2) + normal(64, 8, seed=7) / 2


@functools.cache
def trainer(config):
    """The first state of a small model, and a function that makes steps from any."""
    optimiser = precision.loss_scaling(optax.adamw(3e-3), config)

    def loss(weights, scaling, scale, fault):
        hidden = precision.norm_dense(INPUTS * fault, None, None, weights[0], config, scaling[0])
        y = precision.matmul(jax.nn.relu(hidden), weights[1], config, scaling[1])
        error = jnp.mean((y.astype("f") - TARGETS) ** 2)
        return error * scale, error

    def step(state, fault):
        weights, scaling, own = state
        (grads, amaxes), error = jax.grad(loss, (0, 1), has_aux=True)(
            weights, scaling, own.scale, fault
        )
        with jax.numpy_dtype_promotion("standard"):  # optax needs it
            updates, own = optimiser.update(grads, own, weights)
        scaling = precision.update_scaling(config, scaling, amaxes, skip=own.skipped)
        return (optax.apply_updates(weights, updates), scaling, own), error

    weights = [normal(16, 12) / 4, normal(12, 8, seed=1) / 4]
    first = weights, [precision.init_scaling(config)] * 2, optimiser.init(weights)
    return first, jax.jit(lambda state, faults: jax.lax.scan(step, state, faults))


@pytest.mark.extended
class TrainingTest(parameterized.TestCase):
    STEPS = np.ones(300, np.float32)

    def final_loss(self, config):
        first, train = trainer(config)
        return float(train(first, self.STEPS)[1][-20:].mean())

    @slow_except("fp16_with_fp8_mixed", "bf16_with_mxfp8_mixed")
    @parameterized.parameters(*(name for name in UNROTATED if "bfloat4" not in name))
    def test_it_ends_near_float32(self, name):
        wanted = self.final_loss(precision.fp32())
        self.assertLess(wanted, 0.4 * np.mean(TARGETS**2))
        self.assertAlmostEqual(self.final_loss(precision.RECIPES[name]()) / wanted, 1, delta=0.05)

    @slow_except(precision.fp16_with_fp8_mixed)
    @parameterized.parameters(precision.fp16_mixed, precision.fp16_with_fp8_mixed)
    def test_an_overflow_changes_only_the_loss_scale(self, recipe):
        first, train = trainer(recipe())
        before, _ = train(first, self.STEPS)
        after, _ = train(before, self.STEPS * 1e6)
        assert_same_bits((*after[:2], after[2].inner), (*before[:2], before[2].inner))
        self.assertEqual((before[2].skipped, after[2].skipped, after[2].scale), (False, True, 1))

    def test_resuming_continues_bit_for_bit(self):
        first, train = trainer(precision.fp16_with_fp8_mixed())
        middle, _ = train(first, self.STEPS)
        restored = precision.state_from_json(precision.state_to_json(middle), first)
        assert_same_bits(train(restored, self.STEPS), train(middle, self.STEPS))

    def test_stored_state(self):
        text, config = (
            (DATA / "scaling_format_1.json").read_text(),
            replace(DELAYED, fp8_amax_history_len=3),
        )
        state = precision.state_from_json(text, precision.init_scaling(config))
        self.assertEqual((state.input.scale, state.weight.amax_history.tolist()), (224, [0, 0, 4]))
        for bad, like, message in (
            (text, precision.init_scaling(DELAYED), r"shape \(3,\).*\(1024,\)"),
            (text, [state], "in only one"),
            (text[:-9], state, "scaling state must be JSON, but line 1 is not"),
            ("[1, 2]", state, "not scaling state"),
            (text.replace('"leaves"', '"other"'), {}, "damaged"),
            (text.replace('"version": 1', '"version": 2'), state, "upgrade"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                precision.state_from_json(bad, like)

    @parameterized.parameters(
        ({}, "x.x.x...x.x", [16, 16, 8, 8, 4, 4, 4, 8, 8, 8, 4]),
        ({"hysteresis": 1, "min_loss_scale": 4}, "xxx", [8, 4, 4]),
        ({"loss_scale": 7}, "xx....", [7] * 6),
    )
    def test_hysteresis(self, changes, steps, scales):
        config = replace(
            precision.fp16_mixed(), initial_loss_scale=16, loss_scale_window=3, **changes
        )
        optimiser = optax.chain(precision.loss_scaling(optax.sgd(1.0), config))
        state = optimiser.init(jnp.zeros(1, np.float32))
        for step, scale in zip(steps, scales, strict=True):
            used = state[0].scale
            update, state = optimiser.update(jnp.float32([np.inf if step == "x" else 1.0]), state)
            self.assertEqual((state[0].scale, update[0]), (scale, 0 if step == "x" else -1 / used))
