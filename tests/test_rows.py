import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella import rows
from tessella.testing import assert_same_bits

from support import (
    FAMILIES,
    HALF,
    STRATEGIES,
    assert_close,
    jit_pulled_back,
    mesh_of,
    normal,
    only_op,
    pulled_back,
    shaped,
    sharded,
    slow_except,
)

pytestmark = pytest.mark.both_backends


@rows.kernel
def softmax(x, bias=0.0, *, scale=1.0):
    x = x * scale + bias
    e = rows.exp(x - rows.stop_gradient(rows.max(x)))
    return e / rows.sum(e)


def jax_softmax(x, bias=0.0, *, scale=1.0):
    return jax.nn.softmax(x * scale + jnp.broadcast_to(bias, x.shape))


def mixed(ops, x, y, gamma):
    """Every operation, with a result for each row too."""
    largest = ops.max(ops.maximum(x, y * gamma))
    total = ops.log(ops.sum(ops.exp(x - largest))) + largest
    z = ops.where(x > y, abs(x) ** 3, ops.minimum(-y, 0.5) / (2 + gamma * gamma))
    return z * ops.rsqrt(ops.mean(z * z) + 1), total


class Jnp:
    max, sum, mean = (
        staticmethod(functools.partial(f, axis=-1, keepdims=True))
        for f in (jnp.max, jnp.sum, jnp.mean)
    )
    maximum, minimum, where, exp, log, rsqrt = map(
        staticmethod, (jnp.maximum, jnp.minimum, jnp.where, jnp.exp, jnp.log, jax.lax.rsqrt)
    )


mixed_kernel = rows.kernel(lambda x, y, gamma: mixed(rows, x, y, gamma))
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: a - 0.1 + 0.3,
    lambda a, b: rows.exp(a),
    lambda a, b: rows.log(a),
    lambda a, b: rows.rsqrt(a),
    lambda a, b: rows.where(a >= b, b, 2),
    lambda a, b: rows.maximum(a, b),
    lambda a, b: rows.sum(a),
    lambda a, b: rows.max(a) - b,
    lambda a, b: rows.mean(a) * b,
    lambda a, b: rows.sum(2.0),
    lambda a, b: rows.stop_gradient(a),
    lambda a, b: rows.sqrt(a),
    lambda a, b: rows.sigmoid(a) + rows.tanh(b),
    lambda a, b: rows.silu(a) - b,
    lambda a, b: rows.gelu(a) + rows.gelu(b, approximate=False),
]


@pytest.mark.extended
@pytest.mark.parametrize("count", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_any_formula_has_the_same_bits_compiled_and_interpreted(count):
    @hypothesis.settings(max_examples=count, derandomize=True, deadline=None, database=None)
    @hypothesis.example([(lambda a, b: rows.rsqrt(a), 2, 0)], "p150", "rows", (3, 33))
    @hypothesis.given(
        st.lists(
            st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 20)] * 2),
            min_size=1,
            max_size=7,
        ),
        st.sampled_from(FAMILIES),
        st.sampled_from(STRATEGIES),
        st.sampled_from([(1, 1), (3, 33), (34, 100)]),
    )
    def check(steps, device, strategy, shape):
        @rows.kernel
        def formula(x, y, gamma):
            values = [x, y, gamma]
            for operation, i, j in steps:
                values.append(operation(values[-1 - i % len(values)], values[j % len(values)]))
            return values[-2:]

        args = normal(*shape), normal(*shape, seed=1, dtype=HALF[device]), normal(shape[1], seed=2)
        args[0][0, -1], args[0][-1, 0] = 1e-40, -0.0
        run = functools.partial(formula, device=device, strategy=strategy)
        assert_same_bits(
            pulled_back(functools.partial(run, interpret=True), *args), pulled_back(run, *args)
        )

    check()


class RowKernelTest(parameterized.TestCase):
    @slow_except({"device": "p150", "strategy": "split"}, {"device": "p150", "strategy": "unfused"})
    @parameterized.product(device=FAMILIES, strategy=STRATEGIES)
    @pytest.mark.extended
    def test_values_and_gradients_on_every_road(self, device, strategy):
        args = normal(35, 70), normal(35, 70, seed=1), normal(70, seed=2)
        kernel = functools.partial(mixed_kernel, device=device)
        interpreted = pulled_back(
            functools.partial(kernel, strategy=strategy, interpret=True), *args
        )
        assert_same_bits(interpreted, pulled_back(kernel, *args))
        assert_close(interpreted, jit_pulled_back(lambda x, y, g: mixed(Jnp, x, y, g[None]), *args))

    @parameterized.parameters(*FAMILIES)
    @pytest.mark.extended
    def test_a_sum_of_what_is_the_same_along_a_row(self, device):
        kernel = rows.kernel(lambda x, g: rows.sum(rows.sum(x * g) * 2) + rows.sum(1.0))
        args = normal(3, 40), normal(40, seed=1)
        expected = jit_pulled_back(
            lambda x, g: 80 * (x * g[None]).sum(-1, keepdims=True) + 40, *args
        )
        for interpret in (False, True):
            run = functools.partial(kernel, device=device, interpret=interpret)
            assert_close(pulled_back(run, *args), expected, 1e-3)

    def test_exp_and_log_are_within_two_ulps(self):
        x = np.linspace(-87, 88.7, 20_001, dtype=np.float32)
        e, back = rows.kernel(lambda x, y: (rows.exp(x), rows.log(y)))(x, np.exp(x))
        np.testing.assert_array_max_ulp(e, np.exp(np.float64(x)).astype(np.float32), 2)
        np.testing.assert_array_max_ulp(back, np.log(np.float64(np.exp(x))).astype(np.float32), 2)
        special = np.float32([-np.inf, -200, 0, 200, np.inf, np.nan, -1])
        e, back = rows.kernel(lambda x: (rows.exp(x), rows.log(x)))(special)
        np.testing.assert_array_equal(e[:6], [0, 0, 1, np.inf, np.inf, np.nan])
        np.testing.assert_array_equal(
            back[np.r_[0, 2, 4:7]], [np.nan, -np.inf, np.inf, np.nan, np.nan]
        )

    def test_a_layer_norm_written_so_is_the_built_in_one(self):
        @rows.kernel
        def layer_norm(x, gamma, beta):
            centred = x - rows.mean(x)
            return centred * rows.rsqrt(rows.mean(centred * centred) + 1e-5) * gamma + beta

        args = normal(352, 256), normal(256, seed=1), normal(256, seed=2)
        assert_same_bits(layer_norm(*args), ts.layer_norm(*args))
        self.assertEqual(only_op(layer_norm, *args), only_op(ts.layer_norm, *args))

    def test_it_is_one_primitive_with_a_fused_gradient(self):
        x = shaped(352, 256)
        self.assertEqual(
            [e.primitive.name for e in jax.make_jaxpr(softmax)(x).eqns], ["row_kernel"]
        )
        step = jax.value_and_grad(lambda x: (softmax(x) ** 2).sum())
        self.assertEqual(
            [op.name for op in ts.profile(step)(x).ops], ["softmax", "softmax_backward"]
        )
        self.assertLess(only_op(softmax, x).cycles, only_op(softmax, x, strategy="unfused").cycles)
        self.assertEqual(
            ts.elapsed(ts.measure(step)(normal(352, 256))[1]).max(), ts.profile(step)(x).cycles
        )

    @slow_except((), (3, 1))
    @parameterized.parameters(((),), ((9,),), ((3, 1),), ((1, 3, 9),), ((2, 3, 9),))
    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_operands_broadcast(self, shape):
        args = normal(2, 3, 9), jnp.asarray(normal(*shape, seed=1) if shape else 0.5, jnp.float32)
        assert_close(
            *(
                jit_pulled_back(functools.partial(f, scale=0.5), *args)
                for f in (softmax, jax_softmax)
            )
        )

    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_transformations(self):
        x, bias = normal(4, 3, 9), normal(4, 9, seed=1)
        assert_close(*(jit_pulled_back(jax.vmap(f), x, bias) for f in (softmax, jax_softmax)))
        assert_close(
            *(jax.jit(jax.hessian(lambda x, f=f: f(x)[0]))(x[0, 0]) for f in (softmax, jax_softmax))
        )
        mapped = jax.shard_map(
            softmax, mesh=mesh_of(d=2), in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")
        )
        assert_close(*(jit_pulled_back(f, x, bias[0]) for f in (mapped, jax_softmax)))

    @slow_except("bow")
    @parameterized.parameters(*FAMILIES)
    @pytest.mark.extended
    @pytest.mark.unoptimised
    def test_on_tiles(self, device):
        x, y, gamma = (
            ts.tile_put_sharded(normal(3, *shape, seed=i), (5, 2, 5), device)
            for i, shape in enumerate([(4, 40), (4, 40), (40,)])
        )
        results, gradients = pulled_back(
            functools.partial(mixed_kernel, interpret=True), x, y, gamma
        )
        ts.testing.assert_placement(results[1], tiles=x.tiles, device=device)
        expected = pulled_back(jax.vmap(mixed_kernel), x.array, y.array, gamma.array)
        assert_close(jax.tree.leaves((results, gradients)), jax.tree.leaves(expected))
        self.assertEqual(list(only_op(mixed_kernel, x, y, gamma).tile_cycles), [2, 5])

    def test_on_a_grid(self):
        x = ts.grid_put(normal(32, 256), config := sharded((32, 256), "width", 8))
        y = softmax(x, interpret=True)
        assert_same_bits(y, ts.grid_put(softmax(x.array), config))
        self.assertEqual((only_op(softmax, x).num_tiles, only_op(softmax, x).bytes_moved), (8, 0))

    def test_dtypes(self):
        half, single = rows.kernel(lambda x: (x * 2, (x * 2).astype(jnp.float32)))(
            normal(4, dtype="bfloat16")
        )
        self.assertEqual((half.dtype, single.dtype), (jnp.bfloat16, jnp.float32))

    @parameterized.parameters(
        (lambda x: x if x > 0 else -x, (normal(4),), "rows.where"),
        (lambda x: x + np.ones(4), (normal(4),), "an argument of its own"),
        (lambda x: x.astype(jnp.float16), (normal(4),), "rounds to float16"),
        (lambda x: None, (normal(4),), "returned nothing"),
        (lambda x: x, (3.0,), "got no array"),
        (lambda x: x, (np.arange(4, dtype=np.int32),), "x is int32"),
        (lambda x, y: x + y, (normal(4), normal(2, 4)), r"y has shape \(2, 4\)"),
    )
    def test_refused(self, fn, args, message):
        with self.assertRaisesRegex(ValueError, message):
            rows.kernel(fn)(*args)

    def test_a_row_that_does_not_fit_is_streamed(self):
        self.assertEqual(only_op(softmax, shaped(3520, 32768)).strategy, "stream")
        with self.assertRaisesRegex(ts.TileMemoryError, "softmax.*strategy='stream'"):
            only_op(softmax, shaped(3520, 32768), strategy="rows")


@pytest.mark.both_jax
class EdgeTest(parameterized.TestCase):
    @parameterized.product(device=FAMILIES, shape=((4, 40), (130, 260)))
    @pytest.mark.extended
    def test_special_values(self, device, shape):
        x = np.array(normal(*shape))
        x[0, :4], x[1, 0] = (1e-40, -1e-40, 0.0, -0.0), np.nan
        kernel = rows.kernel(lambda x: (rows.max(x), abs(x), -x, x * 1, x - 0, rows.rsqrt(x * 1)))
        largest, magnitude, *_ = compiled = kernel(x, device=device)
        assert_same_bits(compiled, kernel(x, device=device, interpret=True))
        self.assertTrue(np.isnan(largest[1, 0]))
        assert_same_bits(magnitude[0, :4], np.zeros(4, np.float32))

    def test_a_constant_result(self):
        assert_same_bits(rows.kernel(lambda x: 1.0)(normal(4, 40)), np.ones((4, 40), np.float32))

    def test_export_with_a_symbolic_width(self):
        x, any_width = normal(4, 40), shaped(*jax.export.symbolic_shape("4, width"))
        kernel = rows.kernel(lambda x: x - rows.sum(x))
        assert_same_bits(jax.export.export(jax.jit(kernel))(any_width).call(x), kernel(x))
        with self.assertRaisesRegex(ts.UnsupportedError, "symbol width; export with a fixed"):
            jax.export.export(jax.jit(ts.layer_norm))(any_width)
