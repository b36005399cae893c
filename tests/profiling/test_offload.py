import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from flax import linen
from jax import lax

import tessella as ts
from tessella.sim._workload import peaks
from tessella.testing import assert_same_bits

from support import FAMILIES, assert_close, mesh_of, normal, only_op, shaped, sharded, slow_except

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

X, W, GAMMA, BETA = (
    normal(64, 64),
    normal(64, 64, seed=1) / 8,
    normal(64, seed=2),
    normal(64, seed=3),
)


def names(fn, *args, device=None):
    return [op.name for op in ts.profile(fn, device)(*args).ops]


def mlp(x, w):
    return jax.nn.relu(x @ w) + x


def textbook(x, gamma, beta):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(
        x.var(-1, keepdims=True) + 1e-3
    ) * gamma + beta


def llama(x, gamma, beta):
    return gamma * (x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-3))


def of_flax(layer):
    return lambda x, gamma, beta: layer.apply({"params": {"scale": gamma, "bias": beta}}, x)


def of_equinox(x, gamma, beta):
    layer = eqx.tree_at(lambda m: (m.weight, m.bias), eqx.nn.LayerNorm(64, 1e-3), (gamma, beta))
    return jax.vmap(layer)(x)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = x + linen.SelfAttention(2)(linen.LayerNorm()(x))
        return x + linen.Dense(64)(linen.gelu(linen.Dense(128)(linen.RMSNorm()(x))))


class OffloadTestCase(parameterized.TestCase):
    def setUp(self):
        # Users' models promote freely.
        self.enterContext(jax.numpy_dtype_promotion("standard"))
        self.enterContext(jax.numpy_rank_promotion("allow"))


class FusionTest(OffloadTestCase):
    @parameterized.parameters(
        (textbook, True),
        (llama, False),
        (of_flax(linen.LayerNorm(1e-3)), True),
        (of_flax(linen.LayerNorm(1e-3, use_fast_variance=False)), True),
        (of_flax(linen.RMSNorm(1e-3)), False),
        (of_equinox, True),
    )
    def test_a_norm_becomes_the_primitive(self, norm, centres):
        op, args = (ts.layer_norm, (GAMMA, BETA)) if centres else (ts.rms_norm, (GAMMA,))
        assert_same_bits(ts.offload(norm)(X, GAMMA, BETA), op(X, *args, eps=1e-3))
        self.assertEqual(names(ts.offload(norm), X, GAMMA, BETA), [op.__name__])
        self.assertGreater(len(names(ts.offload(norm, fuse=False), X, GAMMA, BETA)), 4)

    @pytest.mark.extended
    def test_in_bfloat16(self):
        norm, x = of_flax(linen.LayerNorm(1e-3, dtype=jnp.bfloat16)), X.astype(jnp.bfloat16)
        assert_same_bits(ts.offload(norm)(x, GAMMA, BETA), ts.layer_norm(x, GAMMA, BETA, eps=1e-3))

    @pytest.mark.unoptimised(False)
    @pytest.mark.extended
    def test_a_narrow_result_does_not_round_x(self):
        norm, x = of_flax(linen.LayerNorm(1e-3, dtype=jnp.bfloat16)), X + 1000
        expected = ts.layer_norm(x, GAMMA, BETA, eps=1e-3).astype(jnp.bfloat16)
        assert_same_bits(ts.offload(norm)(x, GAMMA, BETA), expected)

    @slow_except(
        {"dtype": jnp.bfloat16, "rounded": "x"},
        {"dtype": jnp.float8_e5m2, "rounded": "gamma"},
        {"dtype": jnp.bfloat16, "rounded": "y"},
    )
    @parameterized.product(dtype=(jnp.float8_e5m2, jnp.bfloat16), rounded=("x", "gamma", "y"))
    @pytest.mark.unoptimised(False)
    @pytest.mark.extended
    def test_deliberate_rounding_is_kept(self, dtype, rounded):
        def fn(norm, x, gamma):
            cut = lambda name, a: a.astype(dtype).astype(a.dtype) if name == rounded else a
            return cut("y", norm(cut("x", x), cut("gamma", gamma), None))

        primitive = lambda x, gamma, _: ts.rms_norm(x, gamma, eps=1e-3)
        assert_same_bits(
            ts.offload(fn)(llama, X, GAMMA), jax.jit(fn, static_argnums=0)(primitive, X, GAMMA)
        )

    @parameterized.parameters(
        (lambda x: x * 8.0, ["mul"]),
        (jax.nn.gelu, ["gelu_tanh"]),
        (lambda x: textbook(x, GAMMA, BETA), ["layer_norm"]),
        (lambda x: llama(x, GAMMA, None), ["rms_norm"]),
    )
    @pytest.mark.extended
    def test_whatever_comes_before(self, before, launches):
        for norm, name in ((llama, "rms_norm"), (of_flax(linen.LayerNorm(1e-3)), "layer_norm")):
            fn = lambda x, norm=norm: norm(before(x), GAMMA, BETA)
            assert_close(ts.offload(fn)(X), jax.jit(fn)(X))
            self.assertEqual(names(ts.offload(fn), X), [*launches, name])

    @parameterized.parameters(True, False)
    @pytest.mark.extended
    def test_the_residual_add_goes_with_it(self, keeps_h):
        def fn(x, r):
            h = x + r
            return (h, textbook(h, GAMMA, BETA))[not keeps_h :]

        expected = functools.partial(
            ts.residual_layer_norm, gamma=GAMMA, beta=BETA, eps=1e-3, write_h=keeps_h
        )
        assert_same_bits(jax.tree.leaves(ts.offload(fn)(X, W)), jax.tree.leaves(expected(X, W)))
        self.assertEqual(only_op(ts.offload(fn), X, W), only_op(expected, X, W))

    @parameterized.named_parameters(
        ("over_rows", lambda x: x * lax.rsqrt((x * x).mean(0, keepdims=True) + 1e-3)),
        ("no_keepdims", lambda x: x * lax.rsqrt((x * x).mean(-1) + 1e-3)),
        ("a_sum", lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-3)),
        (
            "unbiased",
            lambda x: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, ddof=1, keepdims=True)),
        ),
        ("eps_outside", lambda x: x / (jnp.sqrt((x * x).mean(-1, keepdims=True)) + 0.1)),
        ("uncentred", lambda x: x * lax.rsqrt(x.var(-1, keepdims=True) + 1e-3)),
        ("other_array", lambda x: x.T * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3)),
        ("stopped", lambda x: x * lax.stop_gradient(lax.rsqrt((x * x).mean(-1, keepdims=True)))),
    )
    def test_what_only_looks_like_a_norm_is_left(self, fn):
        assert_same_bits(ts.offload(fn)(X), jax.jit(fn)(X))
        self.assertFalse([name for name in names(ts.offload(fn), X) if "norm" in name])

    def test_a_scale_for_each_row_is_no_gamma(self):
        fn = lambda x, g: llama(x, g[:, None], None)
        assert_close(ts.offload(fn)(X, GAMMA), fn(X, GAMMA))

    @pytest.mark.extended
    def test_inside_control_flow_and_shard_map(self):
        def fn(x):
            body = jax.checkpoint(lambda x, _: (jax.jit(llama)(x, GAMMA, None), None))
            return lax.scan(body, x, length=3)[0]

        mapped = jax.shard_map(fn, mesh=mesh_of(d=2), in_specs=jax.P("d"), out_specs=jax.P("d"))
        for each in (fn, mapped):
            assert_close(ts.offload(each)(X), fn(X))
            self.assertEqual(names(ts.offload(each), X), ["rms_norm"] * 3)

    @slow_except("p150")
    @parameterized.parameters(*FAMILIES)
    @pytest.mark.extended
    def test_an_unmodified_flax_model(self, device):
        x = normal(2, 32, 64)
        parameters = jax.jit(Block().init)(jax.random.key(0), x)
        step = lambda apply: jax.jit(jax.value_and_grad(lambda p: (apply(p, x) ** 2).mean()))
        model = ts.offload(Block().apply, device)
        assert_close(step(model)(parameters), step(Block().apply)(parameters))
        forward, both = (
            ts.profile(fn, device)(parameters, *a) for fn, a in ((model, [x]), (step(model), []))
        )
        self.assertContainsSubset(
            {"layer_norm", "residual_rms_norm", "matmul", "attention"},
            {op.name for op in forward.ops},
        )
        self.assertContainsSubset(
            {"attention_backward", "gelu_tanh_backward"}, {op.name for op in both.ops}
        )
        self.assertEqual(forward.host_ops, ())
        self.assertIn("Block/Dense_0", forward.by_scope())
        self.assertEqual({op.source.rpartition(":")[0] for op in forward.ops}, {__file__})
        matmuls = [sum(op.name == "matmul" for op in report.ops) for report in (forward, both)]
        # On Tensix, inference has one wide matmul for q, k and v.
        self.assertEqual(matmuls, [4 if ts.device(device).family == "tensix" else 6, 18])
        self.assertEqual(
            ts.elapsed(ts.measure(step(model), device)(parameters)[1]).max(), both.cycles
        )
        for op in both.ops:
            self.assertLessEqual(op.operations / op.cycles, peaks(both.device)[0])
            self.assertLessEqual(op.bytes_moved / op.cycles, peaks(both.device)[1])


class PricingTest(OffloadTestCase):
    @parameterized.parameters(
        (jax.nn.relu, "relu"),
        (jax.nn.silu, "silu"),
        (jax.nn.gelu, "gelu_tanh"),
        (functools.partial(jax.nn.gelu, approximate=False), "gelu"),
        (jax.nn.softmax, "softmax"),
        (jnp.transpose, "transpose"),
        (lambda x: x.astype(jnp.bfloat16), "cast"),
        (lambda x: x.sum(0), "reduce"),
        (lambda x: x + GAMMA, "add"),
        (lambda x: x[3:40], "copy"),
        (
            lambda x: x.at[jnp.int32([1, 5, 7])].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            ),
            "gather",
        ),
    )
    def test_one_kernel(self, fn, name):
        assert_same_bits(ts.offload(fn)(X), jax.jit(fn)(X))
        for device in FAMILIES:
            self.assertEqual(names(ts.offload(fn), X, device=device), [name])

    @parameterized.parameters(
        (lambda x: 1 / (x + 1e-5), ["add", "reciprocal"]),
        (lambda x: jax.nn.relu(x) + 1e-6, ["relu", "add"]),
        (lambda x: jax.nn.gelu(x) + 1e-6, ["gelu_tanh", "add"]),
        (lambda x: jnp.minimum(jax.nn.sigmoid(x), 0.99), ["sigmoid", "minimum"]),
        (lambda x: x * jax.nn.sigmoid(1.001 * x), ["mul", "mul"]),
    )
    def test_an_activation_hides_no_op_beside_it(self, fn, wanted):
        self.assertEqual(names(ts.offload(fn), X), wanted)

    @parameterized.product(dtype=("float32", "bfloat16"), approximate=(False, True))
    def test_a_gelu_with_rounded_constants(self, dtype, approximate):
        gelu = ts.offload(functools.partial(jax.nn.gelu, approximate=approximate))
        self.assertEqual(names(gelu, shaped(64, 64, dtype=dtype)), ["gelu" + "_tanh" * approximate])

    def test_only_what_is_offloaded_is_priced_and_the_rest_is_named(self):
        report = ts.profile(lambda x: jnp.tanh(ts.offload(lambda x: jnp.sort(mlp(x, W)))(x)))(X)
        self.assertEqual([op.name for op in report.ops], ["matmul", "add", "sort"])
        self.assertEqual(report.host_ops, ("tanh",))

    def test_a_batch_is_priced_whole(self):
        batched = ts.profile(jax.vmap(ts.offload(mlp), (0, None)))(shaped(50, 64, 64), W)
        self.assertEqual(batched.cycles, ts.profile(ts.offload(mlp))(shaped(3200, 64), W).cycles)

    @parameterized.product(device=FAMILIES, offloads_loop=(False, True))
    @pytest.mark.extended
    def test_every_clock_agrees_where_data_decides(self, device, offloads_loop):
        def loop(step, x, count):
            return lax.fori_loop(0, count, lambda _, x: step(x, W), x)

        fn = (
            ts.offload(functools.partial(loop, mlp))
            if offloads_loop
            else functools.partial(loop, ts.offload(mlp))
        )
        fixed, count = ts.profile(fn, device)(X, 3), jnp.int32(3)
        self.assertEqual([op.name for op in fixed.ops], ["matmul", "add"] * 3)
        self.assertEqual(ts.profile(fn, device)(X, count).cycles, fixed.cycles)
        nested = ts.measure(lambda *args: ts.measure(fn)(*args), device)(X, count)
        self.assertEqual(
            [ts.elapsed(t).max() for t in (nested[0][1], nested[1])], [fixed.cycles] * 2
        )

    def test_placed_arguments_and_results(self):
        config = sharded((640, 64), "height", 10, 2)
        x = ts.grid_put(normal(640, 64), config)
        in_place = ts.offload(jnp.add, memory_config=config)
        assert_same_bits(in_place(x, x), ts.grid_put(x.array * 2, config))
        self.assertEqual(
            (only_op(in_place, x, x).num_tiles, only_op(in_place, x, x).bytes_moved), (20, 0)
        )
        weights = [
            ts.grid_put(shaped(4096, 4096), ts.DRAM_MEMORY_CONFIG, f) for f in (None, ts.bfloat8_b)
        ]
        wide, narrow = (
            only_op(ts.offload(jnp.matmul), shaped(32, 4096), w).cycles for w in weights
        )
        self.assertLess(narrow, wide / 2)
        rounded = ts.offload(jnp.exp, data_format=ts.bfloat4_b)(X)
        assert_same_bits(
            rounded,
            ts.grid_put(
                ts.grid_put(jnp.exp(X), ts.DRAM_MEMORY_CONFIG), ts.DRAM_MEMORY_CONFIG, ts.bfloat4_b
            ),
        )

    def test_what_a_function_closes_over_is_priced(self):
        x, w = jnp.asarray(X), jnp.asarray(W)
        self.assertEqual(
            ts.profile(ts.offload(lambda: mlp(x, w)))().ops, ts.profile(ts.offload(mlp))(x, w).ops
        )

    def test_weights_keep_their_format_in_a_scan_over_layers(self):
        x, layer = shaped(32, 1024), lambda x, w: (x @ w, None)
        one, stack = (
            ts.grid_put(shaped(*s, 1024, 1024), ts.DRAM_MEMORY_CONFIG, ts.bfloat4_b)
            for s in ((), (4,))
        )
        scanned = ts.profile(ts.offload(lambda x, ws: lax.scan(layer, x, ws)[0]))(x, stack)
        self.assertEqual(scanned.ops, (only_op(ts.offload(jnp.matmul), x, one),) * 4)

    @parameterized.parameters(
        lambda x: jnp.repeat(x, 8, 0), lambda x: jnp.broadcast_to(x, (8, *x.shape))
    )
    def test_a_broadcast_that_is_stored_is_priced(self, fn):
        self.assertGreaterEqual(only_op(ts.offload(fn), X).bytes_moved, 8 * X.nbytes)

    def test_a_result_that_no_stock_kernel_makes_is_copied(self):
        to_l1 = functools.partial(ts.offload, memory_config=ts.L1_MEMORY_CONFIG)
        report = ts.profile(to_l1(lambda x: (x, x + 1)))(X)
        self.assertEqual(
            {op.name: op.bytes_moved for op in report.ops}, dict.fromkeys(("add", "copy"), X.nbytes)
        )
        self.assertEqual(names(to_l1(llama), X, GAMMA, None), ["rms_norm"])

    def test_a_format_is_for_floats(self):
        fn = ts.offload(lambda ids, x: (ids + 1, -x), data_format=ts.bfloat8_b)
        ids = jnp.arange(1000, 1032)
        assert_same_bits(fn(ids, X)[0].array, ids + 1)
        self.assertEqual(ts.profile(fn)(ids, X).host_ops, ())

    @parameterized.parameters(
        lambda x: x.reshape(256, 4, 64).transpose(1, 0, 2),
        lambda x: x.reshape(-1, 32) + 1,
        lambda x: jnp.concatenate([x, x]),
    )
    def test_a_sharded_array_in_another_shape_is_read_over_the_noc(self, fn):
        x = ts.grid_put(shaped(256, 256), sharded((256, 256), "height", 8))
        op = only_op(ts.offload(fn), x)
        self.assertEqual(op.bytes_moved, jax.eval_shape(fn, x.array).size * 4)

    def test_an_ipu_works_on_shards_where_they_lie(self):
        x = ts.tile_put_sharded(normal(3, 8, 64), (4, 9, 4), "bow")
        report = ts.profile(ts.offload(lambda x: jnp.exp(x).sum(-1)))(x)
        self.assertEqual(
            [(list(op.tile_cycles), op.bytes_moved) for op in report.ops], [([4, 9], 0)] * 2
        )

    def test_no_count(self):
        spread = jax.device_put(X, jax.NamedSharding(mesh_of(d=2), jax.P("d")))
        for count in (ts.profile, ts.measure):
            with self.assertRaisesRegex(ts.ClockError, "offloaded op.*shard_map"):
                count(ts.offload(jnp.exp))(spread)
            with self.assertRaisesRegex(ts.ClockError, "bow.*p150"):
                count(ts.offload(jnp.exp, "bow"), "p150")(X)
        with self.assertRaisesRegex(ts.ClockError, r"measure\(offload"):
            ts.offload(ts.measure(jnp.exp))(X)
