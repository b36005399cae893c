import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax

import tessella as ts
from tessella.testing import assert_placement, assert_same_bits

from support import (
    FAMILIES,
    assert_close,
    jit_pulled_back,
    mesh_of,
    normal,
    only_op,
    pulled_back,
    shaped,
)

pytestmark = pytest.mark.unoptimised

TILES = (3, 1, 7)
X, Y = normal(3, 4, 8), normal(3, 4, 8, seed=1)
INTEGERS = np.arange(96, dtype=np.int32).reshape(3, 4, 8) % 7
ROWS = np.array([[[2], [0]]] * 3, np.uint32)
GATHER = lax.GatherDimensionNumbers((1,), (0,), (0,))
SCATTER = lax.ScatterDimensionNumbers((), (0,), (0,))

PRIMITIVES = [
    *(
        (name, (abs(X) / 5,), {})
        for name in (
            *(
                "abs",
                "asin",
                "cbrt",
                "ceil",
                "cos",
                "erf",
                "exp",
                "expm1",
                "floor",
                "is_finite",
                "log",
            ),
            *("log1p", "neg", "round", "rsqrt", "sign", "sin", "sqrt", "tan", "tanh"),
        )
    ),
    *(
        (name, (abs(X), Y), {})
        for name in (
            "add",
            "sub",
            "mul",
            "div",
            "rem",
            "pow",
            "max",
            "min",
            "atan2",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
        )
    ),
    *(
        (f"shift_{how}", (INTEGERS, INTEGERS), {})
        for how in ("left", "right_logical", "right_arithmetic")
    ),
    *((f"reduce_{how}", (X,), {"axes": (1,)}) for how in ("sum", "max", "min", "prod")),
    *((f"reduce_{how}", (X > 0,), {"axes": (0, 1)}) for how in ("or", "and")),
    *(
        (f"cum{how}", (X[:, 0],), {"axis": 0, "reverse": False})
        for how in ("sum", "prod", "max", "min")
    ),
    *(
        (f"scatter{how}", (X[:, 0], ROWS, Y[:, 0, :2]), {"dimension_numbers": SCATTER})
        for how in ("", "_add", "_mul", "_min", "_max")
    ),
    ("population_count", (INTEGERS,), {}),
    ("convert_element_type", (X,), {"new_dtype": np.int32}),
    ("integer_pow", (X,), {"y": -1}),
    ("clamp", (-abs(X), Y, abs(X)), {}),
    ("select_n", (X > 0, X, Y), {}),
    ("dot_general", (X, Y), {"dimension_numbers": (([1], [1]), ([], []))}),
    ("gather", (X, ROWS), {"dimension_numbers": GATHER, "slice_sizes": (1, 8)}),
]


def put(x, device="bow", tiles=TILES):
    return ts.tile_put_sharded(x, tiles, device)


def layer(x, w):
    return jnp.tanh(x @ w) * jax.nn.softmax(x) + x.sum()


def cycles(f, *shapes, dtype="float32", device="bow"):
    args = (put(shaped(3, *shape, dtype=dtype), device) for shape in shapes)
    return only_op(ts.tile_map, f, *args).cycles


class ValueTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name, *rest) for name, *rest in PRIMITIVES)
    @pytest.mark.both_jax
    @pytest.mark.unoptimised(False)
    def test_primitive(self, name, args, params):
        mapped = functools.partial(ts.tile_map, getattr(lax, f"{name}_p"), **params)
        expected = jax.vmap(functools.partial(getattr(lax, name), **params))(*args)
        assert_same_bits(mapped(*map(put, args)), put(expected))
        for device in FAMILIES:
            op = only_op(mapped, *(put(each, device) for each in args))
            self.assertEqual(list(op.tile_cycles), [1, 3, 7])
            self.assertGreater(op.critical_path["compute"], 0)

    def test_without_operands(self):
        counted = ts.tile_map(lax.iota_p, dtype=np.int32, shape=(5,), dimension=0, tiles=TILES)
        np.testing.assert_array_equal(counted, [range(5)] * 3)
        assert_placement(counted, tiles=TILES)

    def test_pytrees_scalars_and_shared_arrays(self):
        def f(pair, scale, w, *, power):
            return {"y": (pair["a"] @ w * scale) ** power, "total": pair["b"].sum()}

        w, pair = normal(8, 2), {"a": X, "b": Y[:, 0, 0]}
        result = jax.jit(lambda pair, w: ts.tile_map(f, pair, 0.5, w, power=2))(
            jax.tree.map(put, pair), w
        )
        expected = jax.vmap(lambda pair: f(pair, 0.5, w, power=2))(pair)
        assert_close(result, jax.tree.map(put, expected))
        half = put(X.astype(np.float16))
        scaled = functools.partial(ts.tile_map, lax.mul_p)
        for run in (scaled, jax.jit(scaled)):
            assert_same_bits(run(half, 2), put(half.array * 2))

    @parameterized.product(device=FAMILIES, closes_over=(False, True))
    @pytest.mark.extended
    def test_gradient(self, device, closes_over):
        def mapped(x, w):
            args = (
                (lambda x: layer(x, w), put(x, device))
                if closes_over
                else (layer, put(x, device), w)
            )
            return ts.tile_map(*args).array

        w = normal(8, 8, seed=2)
        assert_close(
            jax.jit(functools.partial(pulled_back, mapped))(X, w),
            jit_pulled_back(jax.vmap(layer, (0, None)), X, w),
        )
        report = ts.profile(functools.partial(pulled_back, mapped))(X, w)
        self.assertEqual([op.name.endswith("_backward") for op in report.ops], [False, True])

    @pytest.mark.extended
    def test_custom_and_second_derivatives(self):
        clipped = jax.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
        gradient = jax.grad(lambda x: 5 * ts.tile_map(clipped, x).array.sum())(put(X))
        assert_same_bits(gradient, put(np.ones_like(X)))
        total = lambda x: ts.tile_map(lambda x: (jnp.sin(x).sum(), x.argmax()), put(x))[
            0
        ].array.sum()
        assert_close(
            jax.hessian(total)(X[:, 0]), jax.jit(jax.hessian(lambda x: jnp.sin(x).sum()))(X[:, 0])
        )

    @pytest.mark.both_jax
    def test_vmap_is_one_launch_and_leaves_batch_axes(self):
        batch, w = normal(5, 3, 4, 8), normal(5, 8, 8, seed=1)
        mapped = jax.vmap(lambda x, w: ts.tile_map(layer, put(x), w))
        result = mapped(batch, w)
        assert_close(result.array, jax.jit(jax.vmap(jax.vmap(layer, (0, None))))(batch, w))
        self.assertEqual(only_op(mapped, batch, w).shape, (5, 8, 8))
        assert_same_bits(ts.tile_map(lax.add_p, result, put(X)).array, result.array + X[None])

    @pytest.mark.both_jax
    def test_scan_and_shard_map(self):
        def scanned(x):
            return lax.scan(lambda x, _: (ts.tile_map(lax.sin_p, x), None), put(x), length=4)[
                0
            ].array

        mapped = jax.shard_map(
            scanned, mesh=mesh_of(d=2), in_specs=jax.P("d"), out_specs=jax.P("d")
        )
        for fn, x in ((scanned, X), (mapped, np.concatenate([X, Y]))):
            assert_close(
                pulled_back(fn, x),
                jit_pulled_back(lambda x: jnp.sin(jnp.sin(jnp.sin(jnp.sin(x)))), x),
            )
            self.assertEqual(ts.profile(fn)(x).cycles, 4 * cycles(lax.sin_p, (4, 8)))

    @parameterized.parameters(
        (
            (lax.add_p, put(X), put(X, tiles=(0, 1, 2))),
            ts.PlacementError,
            r"\(3, 1, 7\).*\(0, 1, 2\)",
        ),
        ((lax.add_p, put(X), put(X, "gc2")), ts.PlacementError, "bow.*gc2"),
        ((jnp.sin, X), ts.PlacementError, "pass tiles="),
        ((put(X), jnp.sin), ValueError, "function or a primitive first"),
        ((jnp.sin, put(X.astype(jnp.bfloat16))), ts.UnsupportedError, "bfloat16.*bow"),
    )
    def test_refused(self, args, error, message):
        with self.assertRaisesRegex(error, message):
            ts.tile_map(*args)


@pytest.mark.both_jax
class CostTest(parameterized.TestCase):
    """The published counts are from graphcore-research/tessellate-ipu, as in benchmarks/data."""

    def test_add_on_bow(self):
        self.assertAlmostEqual(cycles(lax.add_p, (5, 2), (5, 2)) / 285, 1, delta=0.05)

    @parameterized.parameters((64, 330), (128, 422), (256, 620), (512, 998))
    def test_scaled_add_on_gc200(self, size, published):
        for scalar in ((), (1,)):
            count = cycles(lambda a, b, s: a + s * b, (size,), (size,), scalar, device="gc200")
            self.assertAlmostEqual(count / published, 1, delta=0.05)

    @parameterized.parameters((32, 461.3), (48, 524), (256, 1352), (2048, 8525.3))
    def test_dot_on_bow(self, rows, published):
        dot = functools.partial(lax.dot_general, dimension_numbers=(([1], [1]), ([], [])))
        self.assertAlmostEqual(
            cycles(dot, (rows, 16), (16, 16), dtype="float16") / published, 1, delta=0.05
        )

    @parameterized.parameters(*FAMILIES)
    def test_only_live_work_counts_and_a_loop_multiplies_it(self, device):
        count = functools.partial(cycles, device=device)
        once = count(jnp.exp, (64, 64))
        self.assertEqual(count(lambda x: (jnp.sort(x), jax.jit(jnp.exp)(x))[1], (64, 64)), once)
        looped = lambda n: lambda x: lax.scan(lambda x, _: (jnp.exp(x), None), x, length=n)[0]
        twice, nine_times = (count(looped(n), (64, 64)) for n in (2, 9))
        self.assertGreater(twice, 1.8 * once)
        self.assertEqual(nine_times - once, 8 * (twice - once))
        unused = lambda x: ts.tile_map(lambda x: (jnp.exp(x), jnp.sort(x)), x)[0]
        self.assertEqual(only_op(unused, put(shaped(3, 64, 64), device)).cycles, once)

    def test_a_reshape_that_transposes_is_not_free(self):
        self.assertEqual(
            cycles(lambda x: x.ravel(order="F"), (64, 64)), cycles(jnp.transpose, (64, 64))
        )

    def test_a_function_must_fit_whatever_its_name(self):
        def hyperbolic_tangent(x):
            return jnp.tanh(jnp.outer(x, x)).sum(0)

        with self.assertRaises(ts.TileMemoryError):
            ts.tile_map(hyperbolic_tangent, put(normal(3, 1024)))

    def test_a_branch_must_fit(self):
        large = lambda x: jnp.outer(x, x).sum()
        with self.assertRaisesRegex(ts.TileMemoryError, r"a temporary.*\(4096, 4096\)"):
            ts.tile_map(lambda x: lax.cond(x[0] > 0, large, jnp.sum, x), put(normal(3, 4096)))

    def test_a_tile_works_through_its_shards_and_others_go_on(self):
        x, idle = put(normal(3, 600), tiles=(0, 2, 2)), put(normal(1, 600), tiles=(5,))
        op = only_op(ts.tile_map, lax.exp_p, x)
        self.assertEqual(op.tile_cycles[2] - op.tile_cycles[0], op.tile_busy_cycles[0])
        both = lambda sync: (
            ts.profile(lambda *xs: [ts.tile_map(lax.exp_p, x, sync=sync) for x in xs])(
                x, idle
            ).cycles
        )
        self.assertEqual(both(False), op.cycles)
        self.assertGreater(both(True), op.cycles + op.tile_cycles[0])

    def test_memory_is_that_of_the_live_arrays(self):
        op = only_op(
            ts.tile_map, lambda x: jnp.exp(jnp.sin(jnp.cos(jnp.tan(x)))).sum(), put(shaped(3, 1000))
        )
        self.assertEqual(op.peak_tile_bytes, 3 * 4000 + 8)

    def test_what_overflows_a_tile_is_named(self):
        table, message = np.ones(170_000, np.float32), r"float32 of shape \(.*170000,?\).*680,000"
        with self.assertRaisesRegex(ts.TileMemoryError, f"{message} bytes on tile 3"):
            ts.tile_constant_replicated(table, TILES, "bow")
        with self.assertRaisesRegex(ts.TileMemoryError, f"on tile 3.*a constant, {message}"):
            jax.eval_shape(lambda x: ts.tile_map(lambda i: jnp.asarray(table)[i], x), put(INTEGERS))

    @parameterized.parameters(
        (
            lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x),
            "data decides a while",
        ),
        (lambda x: jnp.fft.fft(x).real, "no price for fft"),
    )
    def test_values_without_a_count(self, f, message):
        assert_close(jax.jit(ts.tile_map, static_argnums=0)(f, put(X)).array, jax.vmap(f)(X))
        with self.assertRaisesRegex(ts.ClockError, message):
            ts.measure(ts.tile_map)(f, put(X))

    def test_an_exported_function_is_counted(self):
        fn = jax.jit(lambda x: ts.tile_gather(ts.tile_map(jnp.exp, put(x)), (0, 0), (4, 5)).array)
        exported = jax.export.export(fn)(X)
        self.assertEqual(ts.profile(exported.call)(X).ops, ts.profile(fn)(X).ops)


@pytest.mark.both_jax
def test_an_integers_gradient_is_read_as_no_number():
    gradients = jax.jit(jax.grad(lambda s, i: (s * i).sum(), (0, 1), allow_int=True))
    fn, x = lambda s: gradients(s, 2)[0], jnp.ones((2, 64), "float32")
    np.testing.assert_array_equal(ts.tile_map(fn, ts.tile_put_sharded(x, (0, 1))).array, 2 * x)
    with pytest.warns(UserWarning, match="takes a gradient itself"):
        np.testing.assert_array_equal(ts.offload(fn)(x), 2 * x)
