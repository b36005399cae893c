"""Programs as TessellateIPU's users write them."""

import functools
import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from absl.testing import parameterized
from jax import lax

import tessella as ts
from tessella.compat import tessellate_ipu as ipu

from support import assert_close, normal, slow_except

pytestmark = pytest.mark.unoptimised

TILES, X, Y = (3, 4, 5), normal(3, 8), normal(3, 8, seed=1)
DOT = {
    "dimension_numbers": (([1], [1]), ([], [])),
    "precision": None,
    "preferred_element_type": None,
}


def put(x):
    return ipu.tile_put_sharded(x, TILES)


def on_ipu(fn):
    return jax.jit(fn, backend="ipu")


class Installed(parameterized.TestCase):
    def setUp(self):
        self.enterContext(ts.compat.install())


class InstallTest(parameterized.TestCase):
    @pytest.mark.extended
    def test_importing_patches_nothing(self):
        code = (
            "import jax, sys; before = dict(vars(jax)); import tessella.compat.tessellate_ipu.lax; "
            "assert all(getattr(jax, n) is v for n, v in before.items()); "
            "assert 'tessellate_ipu' not in sys.modules"
        )
        subprocess.run([sys.executable, "-c", code], check=True)

    @pytest.mark.both_jax
    def test_it_can_be_undone(self):
        before = dict(vars(jax))
        ts.compat.install("bow")
        with ts.compat.install():
            self.assertIs(importlib.import_module("tessellate_ipu"), ipu)
            (device,) = jax.devices("ipu")
            self.assertEqual((device.num_tiles, device.tile_clock_frequency), (1472, 1.33e9))
            self.assertEqual((device.platform, device.num_worker_contexts), ("ipu", 6))
            self.assertFalse(ipu.is_ipu_model(device) or device.is_ipu_model)
            self.assertEqual(
                jax.jit(jnp.sin, device=device)(jax.device_put(X, device)).device(), device
            )
        self.assertEqual({name: getattr(jax, name) for name in before}, before)
        self.assertFalse([name for name in sys.modules if name.startswith("tessellate_ipu")])
        self.assertFalse(callable(jax.devices()[0]))
        with self.assertRaisesRegex(ts.UnsupportedError, "not an IPU"):
            ts.compat.install("p150")


@pytest.mark.both_jax
class NamesTest(Installed):
    @parameterized.parameters(
        ("core", "tile_barrier ipu_hw_cycle_count hw_cycle_count_p tile_gather"),
        ("core.tile_array", "check_tile_array_multi_slice"),
        ("core.tile_array_primitives", "tile_put_replicated_prim tile_put_sharded_prim"),
        ("core.tile_interpreter_primitives", "IpuType primitive_has_batching primitive_has_impl"),
        ("lax", "cummax_p fill scatter_mul_p sqrt_inplace_p atan2_inplace_p tile_sharded_identity"),
        ("lax.tile_lax_binary", "scaled_add_p scaled_sub_p"),
        ("lax.tile_lax_dot", "IpuConvVertexType"),
        ("lax.tile_lax_small_dot", "rotation2d_p"),
        ("lax.tile_lax_unary", "tile_copy"),
        ("linalg.tile_linalg_qr", "ipu_qr ipu_qr_iterations ipu_qr_shard_inputs"),
        ("utils", "DTypeLike IpuTargetType is_ipu_model"),
    )
    def test_implemented(self, path, names):
        module = importlib.import_module(f"tessellate_ipu.{path}")
        for name in names.split():
            self.assertNotIn("C++", repr(getattr(module, name)))

    def test_what_needs_vertices_imports_and_then_raises(self):
        from tessellate_ipu import declare_ipu_tile_primitive
        from tessellate_ipu.lib.pytessellate_ipu_core import IpuVertexIOInfo
        from tessellate_ipu.linalg.tile_linalg_qr import dot_product1d_p

        for use in (
            declare_ipu_tile_primitive,
            IpuVertexIOInfo.from_json_str,
            lambda: ipu.tile_map(dot_product1d_p, put(X)),
        ):
            with self.assertRaisesRegex(ts.UnsupportedError, "tile_map"):
                use()

    def test_plain_helpers(self):
        core = ipu.core
        self.assertEqual(
            core.from_ipu_type_to_numpy_dtype(core.from_numpy_dtype_to_ipu_type(np.float16)),
            np.float16,
        )
        self.assertEqual(core.make_num_elements_per_worker(8, 6).tolist(), [2, 2, 1, 1, 1, 1])
        self.assertEqual(core.make_ipu_vector1d_worker_offsets(14).tolist(), [0, 2, 4, 6, 7, 7, 7])
        custom = jax.core.Primitive("custom")
        for has in (core.primitive_has_impl, core.primitive_has_batching):
            self.assertEqual((has(lax.add_p), has(custom)), (True, False))


@pytest.mark.both_jax
class ArrayTest(Installed):
    def test_it_keeps_what_it_is_given(self):
        placed = ipu.TileShardedArray(X, np.array([9999, 0, 0]))
        self.assertIs(placed.array, X)
        self.assertEqual(
            (placed.tiles, len(placed), placed.tile_aval.shape), ((9999, 0, 0), 3, (8,))
        )
        self.assertIsInstance(
            on_ipu(lambda x: put(x)[1:].reshape((-1, 2, 4)))(X), ipu.TileShardedArray
        )
        self.assertIsInstance(ipu.tile_constant_replicated(X, [1, 2]).array, np.ndarray)
        with self.assertRaises(AttributeError):
            placed.tiles = ()

    @jax.enable_x64(False)
    def test_numpys_wide_types_are_sized_as_jax_will_hold_them(self):
        wide = ipu.tile_constant_replicated(np.ones(100_000), TILES)
        self.assertEqual(
            on_ipu(lambda x: ipu.tile_data_barrier(put(x), wide))(X)[1].dtype, np.float32
        )

    def test_placement(self):
        replicated = jax.jit(ipu.tile_put_replicated, static_argnums=1)(2.0, TILES)
        np.testing.assert_array_equal(replicated, [2, 2, 2])
        gathered = on_ipu(lambda x: ipu.tile_gather(put(x), [2, 2], [0, 5]))(X)
        np.testing.assert_array_equal(gathered, X[[2, 2]])
        single = put(X)
        self.assertIs(ipu.tile_data_barrier(single), single)
        np.testing.assert_array_equal(ipu.lax.tile_sharded_identity(np.float32, TILES), np.eye(3))
        np.testing.assert_array_equal(
            ipu.lax.tile_fill((2,), 3, np.int32, TILES), np.full((3, 2), 3)
        )

    @parameterized.parameters(
        (ValueError, lambda: ipu.TileShardedArray(X, (0, 1))),
        (AssertionError, lambda: ipu.tile_put_sharded(X, (0, 1))),
        (AssertionError, lambda: ipu.tile_gather(X, [-1], [0])),
        (TypeError, lambda: on_ipu(ipu.tile_data_barrier)(put(X), put(X.astype(np.float16)))),
        (KeyError, lambda: ipu.tile_map(lax.cosh_p, put(X))),
        (AssertionError, lambda: ipu.tile_map(lax.add_p, put(X), X)),
        (ValueError, lambda: ipu.tile_map(lax.add_p, put(X), ipu.tile_put_sharded(X, (0, 1, 2)))),
        (ValueError, lambda: ipu.tile_map(lax.integer_pow_p, put(X), y=3)),
        (
            NotImplementedError,
            lambda: ipu.tile_map(lax.reduce_sum_p, put(normal(3, 2, 4)), axes=(0,)),
        ),
        (
            AssertionError,
            lambda: ipu.tile_map(lax.dot_general_p, *[put(normal(3, 8, 4))] * 2, **DOT),
        ),
    )
    def test_upstreams_errors(self, error, call):
        with self.assertRaises(error):
            call()


class TileMapTest(Installed):
    @parameterized.parameters(
        ("sqrt_inplace", (abs(X),), {}, np.sqrt(abs(X))),
        ("copy", (X,), {}, X),
        ("scaled_sub", (X, Y, X[:, :1]), {}, X - X[:, :1] * Y),
        (
            "convert_element_type",
            (X,),
            {"new_dtype": np.float16, "weak_type": False},
            X.astype(np.float16),
        ),
        ("bitcast_convert_type", (X,), {"new_dtype": np.int32}, X.view(np.int32)),
        ("reshape", (X,), {"new_sizes": (2, 4), "dimensions": None}, X.reshape(3, 2, 4)),
        (
            "fill",
            (),
            {"shape": (2,), "fill_value": 1, "dtype": np.int32, "tiles": TILES},
            np.ones((3, 2)),
        ),
        (
            "dot_general",
            (X[:, None], np.stack([np.eye(8, dtype="f")] * 3)),
            DOT | {"ipu_vertex_type": 1},
            X[:, None],
        ),
        (
            "scatter_add",
            (X, np.zeros((3, 2, 1), np.uint32), Y[:, :2]),
            {
                "dimension_numbers": lax.ScatterDimensionNumbers((), (0,), (0,)),
                "mode": lax.GatherScatterMode.PROMISE_IN_BOUNDS,
                **dict.fromkeys(("update_jaxpr", "update_consts")),
            },
            X + np.pad(Y[:, :2].sum(1, keepdims=True), ((0, 0), (0, 7))),
        ),
    )
    @pytest.mark.both_jax
    def test_primitive(self, name, args, params, expected):
        def program(*args):
            return ipu.tile_map(getattr(ipu.lax, f"{name}_p"), *map(put, args), **params)

        for run in (program, on_ipu(program), jax.jit(program, backend="cpu")):
            self.assertIsInstance(result := run(*args), ipu.TileShardedArray)
            assert_close(result.array, expected)
        self.assertLen(ts.profile(program)(*args).ops, 1)

    def test_several_results(self):
        first, second = ipu.tile_map(
            ipu.lax.rotation2d_p, put(np.float32([[0, 1]] * 3)), put(X), put(Y)
        )
        assert_close((first.array, second.array), (-Y, X))
        assert_close(ipu.lax.scaled_add_p.impl(X, Y, np.float32([2])), X + 2 * Y)

    @pytest.mark.both_jax
    def test_select_is_reversed_only_on_the_ipu(self):
        select = lambda *args: ipu.tile_map(lax.select_n_p, *map(put, args))
        np.testing.assert_array_equal(on_ipu(select)(X > 0, X, Y), np.where(X > 0, X, Y))
        np.testing.assert_array_equal(
            jax.jit(select, backend="cpu")(X > 0, X, Y), np.where(X > 0, Y, X)
        )

    @pytest.mark.extended
    def test_random_numbers_have_hidden_ordered_state(self):
        random, seeds = ipu.lax.tile_random, np.arange(72, dtype=np.uint32).reshape(3, 6, 4)

        @on_ipu
        def reseed(seeds):
            random.tile_set_hw_seeds(put(seeds))
            return random.tile_get_hw_seeds(TILES)

        draw = on_ipu(lambda: random.tile_random_uniform(TILES, 4000, np.float32, 3.0, 2.0).array)
        np.testing.assert_array_equal(reseed(seeds), seeds)
        first, second = draw(), draw()
        reseed(seeds)
        np.testing.assert_array_equal(draw(), first)
        self.assertLen(np.unique(np.concatenate([first, second])[:, 0]), 6)
        assert_close((first.min(), first.mean(), first.max()), (2, 3, 4), 0.02)
        self.assertEqual(
            set(np.ravel(random.tile_random_uniform(TILES, 99, np.int32, 5, 3))), {5, 6, 7}
        )
        drawn = np.float32(random.tile_random_normal((1, 1), 9999, np.float16, 1.0, 2.0))
        assert_close((drawn.mean(), drawn.std(), np.corrcoef(drawn)[0, 1]), (1, 2, 0), 0.03)


@pytest.mark.both_jax
class CounterTest(Installed):
    @parameterized.product(sync=(False, True), dtype=(np.float32, np.float16, np.int8, np.bool_))
    def test_two_reads(self, sync, dtype):
        tiles = (1, 2, jax.devices("ipu")[0].num_tiles - 1)

        def program(value):
            value, start = ipu.ipu_cycle_count(ipu.tile_put_replicated(value, tiles), sync=sync)
            return start, ipu.ipu_cycle_count(value)[1]

        start, end = on_ipu(program)(np.ones(2, dtype))
        self.assertIsInstance(start, ipu.TileShardedArray)
        self.assertEqual((start.tiles, start.shape, start.dtype), (tiles, (3, 2), np.uint32))
        self.assertEqual(ts.elapsed(start, end).tolist(), [ipu.core.ipu_cycle_count_overhead()] * 3)
        self.assertFalse(np.any(jax.jit(program, backend="cpu")(np.ones(2, dtype))))

    def counted(self, fn, *args):
        def program(x, *rest):
            x, start = ipu.ipu_cycle_count(put(x))
            return start, ipu.ipu_cycle_count(fn(x, *rest))[1]

        return (ts.elapsed(*on_ipu(program)(X, *args)) - 45).tolist()

    def test_around_a_loop_with_a_traced_bound(self):
        step = lambda _, x: ipu.tile_map(lax.add_p, x, x)
        for count in (0, 1, 7):
            self.assertEqual(
                self.counted(lambda x, n: lax.fori_loop(0, n, step, x), count), [285 * count] * 3
            )

    def test_placing_what_a_tile_made_is_an_exchange(self):
        self.assertGreater(
            min(self.counted(lambda x: ipu.tile_put_replicated(x.array[0], TILES))), 200
        )
        self.assertEqual(ts.profile(lambda x: put(x.T.T))(X).cycles, 0)
        self.assertEqual(self.counted(lambda x: put(x.array)), [0] * 3)
        step = lambda _, x: ipu.tile_map(lax.sin_p, put(x)).array[::-1]
        looped = self.counted(lambda x: put(lax.fori_loop(0, 2, step, x.array[::-1])))
        self.assertEqual(looped, self.counted(lambda x: put(step(0, step(0, x.array[::-1])))))


@pytest.mark.extended
class LinalgTest(Installed):
    @slow_except(1, 3, 6)
    @parameterized.parameters(1, 2, 3, 6, 32)
    def test_eigh(self, size):
        x = normal(size, size) + normal(size, size).T
        vectors, values = on_ipu(functools.partial(ipu.linalg.ipu_eigh, num_iters=8))(np.tril(x))
        assert_close(
            (values, x @ vectors, vectors.T @ vectors),
            (np.linalg.eigvalsh(x), vectors * values[None], np.eye(size)),
        )

    def test_a_converged_eigenvalue_has_a_gradient(self):
        x = normal(8, 8) + normal(8, 8).T
        ours = jax.grad(lambda x: ipu.linalg.ipu_eigh(x, num_iters=8, symmetrize_input=True)[1][0])
        assert_close(ours(x), jax.jit(jax.grad(lambda x: jnp.linalg.eigvalsh(x)[0]))(x))

    def test_a_sweep_meets_every_pair(self):
        pairs, met = ipu.linalg.jacobi_initial_rotation_set(8), set()
        for _ in range(7):
            met |= set(map(frozenset, pairs.tolist()))
            pairs = ipu.linalg.jacobi_next_rotation_set(pairs)
        self.assertLen(met, 28)
        np.testing.assert_array_equal(pairs.ravel(), range(8))

    @parameterized.parameters(
        (normal(1, 1),),
        (normal(5, 5),),
        (normal(32, 32) * 1e-25,),
        (np.eye(4, dtype="f"),),
        (np.zeros((3, 3), "f"),),
    )
    def test_qr(self, x):
        size, scale = len(x), abs(x).max() or 1
        q, rt = on_ipu(ipu.linalg.ipu_qr)(x, np.sign(np.diag(x)))
        self.assertEqual(q.tiles + rt.tiles, tuple(range(2 * size)))
        q, r = np.asarray(q), np.asarray(rt).T / scale
        assert_close((q @ r, q.T @ q, np.tril(r, -1)), (x / scale, np.eye(size), 0 * r))
        self.assertTrue((np.diag(r) * np.sign(np.diag(x)) >= 0)[:-1].all())

    @parameterized.parameters(1, 2, 5, 32)
    def test_hessenberg(self, size):
        x = normal(size, size)
        q, h = map(np.asarray, on_ipu(ipu.linalg.ipu_hessenberg)(x))
        assert_close((q @ h @ q.T, q.T @ q), (x, np.eye(size)))
        assert_close(abs(h), abs(scipy.linalg.hessenberg(x)), 1e-3)

    def test_they_are_tile_programs(self):
        x = normal(16, 16)
        for solve in (
            ipu.linalg.ipu_eigh,
            ipu.linalg.ipu_hessenberg,
            lambda x: ipu.linalg.ipu_qr(x, x[0]),
        ):
            report = ts.profile(solve)(x)
            self.assertEqual({op.strategy == "tile_map" for op in report.ops}, {False, True})
            self.assertEqual(ts.elapsed(ts.measure(solve, "gc200")(x)[1]).max(), report.cycles)
