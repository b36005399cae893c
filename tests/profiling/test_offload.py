import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from absl.testing import parameterized
from flax import linen
from jax import lax

import tessella as ts
from tessella.sim._workload import peaks
from tessella.testing import assert_same_bits

from support import FAMILIES, assert_close, mesh_of, normal, only_op, shaped, sharded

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

    def test_in_bfloat16(self):
        norm, x = of_flax(linen.LayerNorm(1e-3, dtype=jnp.bfloat16)), X.astype(jnp.bfloat16)
        assert_same_bits(ts.offload(norm)(x, GAMMA, BETA), ts.layer_norm(x, GAMMA, BETA, eps=1e-3))

    @parameterized.parameters(True, False)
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

    def test_inside_control_flow_and_shard_map(self):
        def fn(x):
            body = jax.checkpoint(lambda x, _: (jax.jit(llama)(x, GAMMA, None), None))
            return lax.scan(body, x, length=3)[0]

        mapped = jax.shard_map(fn, mesh=mesh_of(d=2), in_specs=jax.P("d"), out_specs=jax.P("d"))
        for each in (fn, mapped):
            assert_close(ts.offload(each)(X), fn(X))
            self.assertEqual(names(ts.offload(each), X), ["rms_norm"] * 3)

    @parameterized.parameters(*FAMILIES)
    def test_an_unmodified_flax_model(self, device):
        x = normal(2, 32, 64)
        parameters = Block().init(jax.random.key(0), x)
        step = lambda apply: jax.jit(jax.value_and_grad(lambda p: (apply(p, x) ** 2).mean()))
        model = ts.offload(Block().apply, device)
        assert_close(step(model)(parameters), step(Block().apply)(parameters))
        forward, both = (
            ts.profile(fn, device)(parameters, *a) for fn, a in ((model, [x]), (step(model), []))
        )
        self.assertContainsSubset(
            {"layer_norm", "residual_rms_norm", "matmul", "softmax", "gelu_tanh"},
            {op.name for op in forward.ops},
        )
        self.assertEqual(forward.host_ops, ())
        self.assertIn("Block/Dense_0", forward.by_scope())
        self.assertEqual({op.source.rpartition(":")[0] for op in forward.ops}, {__file__})
        matmuls = [sum(op.name == "matmul" for op in report.ops) for report in (forward, both)]
        self.assertEqual(matmuls, [8, 24])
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
            lambda x: x.at[jnp.array([1, 5, 7])].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            ),
            "gather",
        ),
    )
    def test_one_kernel(self, fn, name):
        assert_same_bits(ts.offload(fn)(X), jax.jit(fn)(X))
        for device in FAMILIES:
            self.assertEqual(names(ts.offload(fn), X, device=device), [name])

    def test_only_what_is_offloaded_is_priced_and_the_rest_is_named(self):
        report = ts.profile(lambda x: jnp.tanh(ts.offload(lambda x: jnp.sort(mlp(x, W)))(x)))(X)
        self.assertEqual([op.name for op in report.ops][:3], ["matmul", "relu", "add"])
        self.assertContainsSubset({"sort", "tanh"}, report.host_ops)

    def test_a_batch_is_priced_whole(self):
        batched = ts.profile(jax.vmap(ts.offload(mlp), (0, None)))(shaped(50, 64, 64), W)
        self.assertEqual(batched.cycles, ts.profile(ts.offload(mlp))(shaped(3200, 64), W).cycles)

    @parameterized.product(device=FAMILIES, offloads_loop=(False, True))
    def test_every_clock_agrees_where_data_decides(self, device, offloads_loop):
        def loop(step, x, count):
            return lax.fori_loop(0, count, lambda _, x: step(x, W), x)

        fn = (
            ts.offload(functools.partial(loop, mlp))
            if offloads_loop
            else functools.partial(loop, ts.offload(mlp))
        )
        fixed, count = ts.profile(fn, device)(X, 3), jnp.int32(3)
        self.assertLen(fixed.ops, 9)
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
