"""Compiled, interpreted and ttsim's results agree in every bit."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.testing import assert_close_to_reference, assert_same_bits

from support import (
    DATA,
    FAMILIES,
    HALF,
    STRATEGIES,
    assert_strategies_share_a_program,
    normal,
    slow_except,
)

pytestmark = pytest.mark.both_backends

GOLDENS = ("32x256", "32x256_offset100", "32x72", "8x1024")


def golden(name):
    file = np.load(DATA / f"ttsim_layer_norm_{name}.npz")
    return (file["x"], file["gamma"], file["beta"]), file["eps"], file["y"]


@pytest.mark.both_jax
class GoldenTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @slow_except({"interpret": True}, {"strategy": "auto"})
    @parameterized.product(name=GOLDENS, strategy=("auto", *STRATEGIES), interpret=(False, True))
    def test_same_bits_as_ttsim(self, name, strategy, interpret):
        args, eps, y = golden(name)
        norm = functools.partial(ts.layer_norm, eps=eps, strategy=strategy, interpret=interpret)
        assert_same_bits(self.variant(norm)(*args), y)

    @slow_except("32x72")
    @parameterized.parameters(*GOLDENS)
    def test_the_strategies_compile_to_one_program(self, name):
        assert_strategies_share_a_program(ts.layer_norm, *golden(name)[0])

    @slow_except({"interpret": True}, {"name": "32x72"})
    @parameterized.product(name=GOLDENS, interpret=(False, True))
    def test_under_vmap(self, name, interpret):
        (x, gamma, beta), _, y = golden(name)
        norm = functools.partial(ts.layer_norm, interpret=interpret)
        assert_same_bits(jax.vmap(norm, (1, None, None))(x.T, gamma[0], beta[0]), y)
        each = jax.vmap(norm, (None, 0, None))(x, np.stack([gamma] * 2), beta)
        assert_same_bits(each, np.stack([y] * 2))

    @parameterized.parameters(*GOLDENS)
    @pytest.mark.extended
    def test_as_compile_time_constants(self, name):
        args, _, y = golden(name)
        assert_same_bits(jax.jit(lambda: ts.layer_norm(*args))(), y)

    def test_with_x64(self):
        args, _, y = golden("32x72")
        with jax.enable_x64():
            assert_same_bits(ts.layer_norm(*args), y)

    @pytest.mark.extended
    def test_on_a_backend_that_does_not_flush(self):
        args, _, y = golden("8x1024")
        anywhere = jax.export.export(jax.jit(ts.layer_norm), platforms=("cpu", "cuda", "tpu"))
        assert_same_bits(anywhere(*args).call(*args), y)


BEFORE = {
    "multiply": lambda a, b: a * b,
    "add_constant": lambda a, b: a + 0.3,
    "times_constant": lambda a, b: a * 1.7,
    "matmul": lambda a, b: a @ jnp.full((a.shape[-1],) * 2, 0.125, a.dtype).at[0].set(1),
}
AFTER = {
    "add": lambda y, other: y + other,
    "add_constant": lambda y, other: y + 0.7,
    "times_constant": lambda y, other: y * 1.3,
    "widen": lambda y, other: y.astype(np.float32) * 3,
}


@pytest.mark.extended
@pytest.mark.both_jax
class NeighbourTest(parameterized.TestCase):
    """XLA would like to contract and reassociate across the kernel's boundary."""

    @slow_except(
        {"device": "p150", "dtype": "float32", "before": "multiply", "width": 600},
        {"device": "bow", "dtype": "float32", "before": "add_constant", "width": 72},
        {"device": "bow", "dtype": "float16", "before": "times_constant", "width": 72},
        {"device": "bow", "dtype": "float32", "before": "matmul", "width": 72},
    )
    @parameterized.product(
        [{"before": b, "after": a} for b, a in zip(BEFORE, AFTER, strict=True)],
        [{"device": d, "dtype": t} for d in FAMILIES for t in ("float32", HALF[d])],
        width=(72, 600),
    )
    def test_a_users_arithmetic_changes_no_bit(self, before, after, device, dtype, width):
        a, b = normal(2, 16, width, dtype=dtype)
        fixed = normal(width, seed=1, dtype=dtype)

        def prepare(a, b):
            return BEFORE[before](a, b), BEFORE[before](b, a), BEFORE[before](a[:1], b[:1])

        def kernels(x, residual, row):
            return (
                ts.layer_norm(x, device=device),
                ts.layer_norm(x, row, row, device=device),
                ts.layer_norm(x, fixed, fixed, device=device),
                ts.layer_norm(x, np.full_like(fixed, 1.1), device=device),
                *ts.residual_layer_norm(x, residual, row, device=device),
                *ts.residual_layer_norm(x, residual, gate=0.3, device=device),
            )

        finish = lambda ys, b: [AFTER[after](y, b) for y in ys]
        together = jax.jit(lambda a, b: finish(kernels(*prepare(a, b)), b))(a, b)
        apart = jax.jit(finish)(kernels(*jax.jit(prepare)(a, b)), b)
        assert_same_bits(together, apart)

    @slow_except({"device": "p150", "shape": (1, 48)}, {"device": "bow", "shape": (130, 300)})
    @parameterized.product(device=FAMILIES, shape=((1, 2), (1, 48), (2, 64), (130, 300)))
    def test_inside_a_users_loop(self, device, shape):
        """XLA compiles a small loop as one function, which LLVM then optimises as a whole."""
        a, b = normal(2, 20, *shape)

        def kernels(x, row):
            return ts.layer_norm(x, row, row, device=device), *ts.residual_layer_norm(
                x, x[::-1], device=device
            )

        together = jax.lax.map(lambda p: kernels(p[0] * p[1], p[0][0] * p[1][0]), (a, b))
        assert_same_bits(together, jax.vmap(kernels)(a * b, (a * b)[:, 0]))


def everything(x, residual, gamma, beta, gate, *, tiles=None, **options):
    """Forward, tangent and backward results. Each array serves as its own tangent."""

    def norm(x, residual, gamma, beta, gate):
        if tiles is not None:
            x, residual = (ts.tile_put_sharded(a, tiles, options["device"]) for a in (x, residual))
        if gamma.ndim == 2:
            gamma = ts.tile_put_sharded(gamma, tiles, options["device"])
        return jax.tree.leaves(
            ts.residual_layer_norm(x, residual, gamma, beta, gate=gate, **options)
        )

    args = (x, residual, gamma, beta, gate)
    results, pull_back = jax.vjp(norm, *args)
    return results, jax.jvp(norm, args, args)[1], pull_back([residual, x])


def operands(shape, dtype="float32"):
    return (*normal(2, *shape, dtype=dtype), *normal(3, shape[-1], seed=1, dtype=dtype))


@pytest.mark.extended
class InterpreterTest(parameterized.TestCase):
    def assert_all_roads_agree(self, args, fn=everything, **options):
        compiled = jax.jit(functools.partial(fn, **options))(*args)
        splits = options.get("tiles") is None  # a row on a tile stays there
        for strategy in (each for each in STRATEGIES if splits or each != "split"):
            run = jax.jit(functools.partial(fn, strategy=strategy, interpret=True, **options))
            assert_same_bits(run(*args), compiled)
        return compiled

    @slow_except(
        {"device": "p150", "dtype": "bfloat16", "shape": (37, 650)},
        {"device": "bow", "dtype": "float32", "shape": (2, 3, 33)},
    )
    @parameterized.product(
        [{"device": d, "dtype": t} for d in FAMILIES for t in ("float32", HALF[d])],
        shape=((1,), (2, 3, 33), (37, 650)),
    )
    def test_forward_tangent_and_backward(self, device, dtype, shape):
        self.assert_all_roads_agree(operands(shape, dtype), device=device)

    @slow_except(ts.device("p150", grid=(1, 1)))
    @parameterized.parameters(
        (ts.device("n150", grid=(2, 1)), (550, 40)),
        (ts.device("p150", grid=(1, 1)), (70, 170)),
        ("bow", (2, 7000)),
    )
    def test_several_rows_or_chunks_on_a_tile(self, device, shape):
        self.assert_all_roads_agree(operands(shape), device=device)

    def test_more_rows_than_ipu_tiles(self):
        def pulled_back(x, gamma, **options):
            y, pull_back = jax.vjp(functools.partial(ts.layer_norm, **options), x, gamma)
            return y, pull_back(x)

        self.assert_all_roads_agree((normal(1300, 3), normal(3)), pulled_back, device="gc2")

    @slow_except("p150")
    @parameterized.parameters(*FAMILIES)
    def test_placement_changes_no_bit(self, device):
        args = operands((4, 37, 50))
        placed = self.assert_all_roads_agree(args, device=device, tiles=(6, 2, 6, 0))
        assert_same_bits(placed, jax.jit(functools.partial(everything, device=device))(*args))

    @slow_except("p150")
    @parameterized.parameters(*FAMILIES)
    def test_a_gamma_on_each_tile(self, device):
        x, residual, _, beta, gate = operands((3, 35, 50))
        args = x, residual, normal(3, 50, seed=2), beta, gate
        self.assert_all_roads_agree(args, device=device, tiles=(6, 2, 6))

    @slow_except({"device": "p150", "tiles": (3, 1, 3), "axis": 0})
    @parameterized.product(device=FAMILIES, tiles=(None, (3, 1, 3)), axis=(0, None))
    def test_under_vmap(self, device, tiles, axis):
        x, residual, gamma, beta, gate = operands((2, 3, 5, 40))
        args = x, residual, gamma if axis is None else normal(2, 40), beta, gate

        def batched(*args, **options):
            return jax.vmap(functools.partial(everything, **options), (0, 0, axis, None, None))(
                *args
            )

        self.assert_all_roads_agree(args, batched, device=device, tiles=tiles)

    @slow_except("bow")
    @parameterized.parameters(*FAMILIES)
    def test_gamma_gradient_over_a_batch_of_placed_arrays(self, device):
        def gradient(x, gamma, tiles, **options):
            put = lambda a: a if tiles is None else ts.tile_put_sharded(a, tiles, device)
            norm = lambda gamma: jax.vmap(lambda a: ts.layer_norm(put(a), gamma, **options))(x)
            return jax.grad(lambda gamma: (jax.tree.leaves(norm(gamma))[0] * x).sum())(gamma)

        args = normal(5, 3, 7, 40), normal(40)
        placed = self.assert_all_roads_agree(args, gradient, tiles=(4, 0, 4), device=device)
        assert_same_bits(placed, gradient(*args, None, device=device))

    @slow_except(
        {"device": "p150", "eps": 0.0, "width": 40}, {"device": "bow", "eps": 1e-05, "width": 768}
    )
    @parameterized.product(device=FAMILIES, eps=(1e-5, 0.0), width=(1, 40, 768))
    @pytest.mark.both_jax
    def test_special_values(self, device, eps, width):
        scales = [0.0, 1e-45, 1e-38, 3e-20, 1e-19, 1e19, 3e37, np.inf, np.nan]
        x = np.stack([normal(width, seed=i) * np.float32(s) for i, s in enumerate(scales)])
        x = np.concatenate([x, np.full((1, width), -0.0, np.float32), normal(1, width)])
        gamma = np.resize(np.float32([1, -0.0, 1e-40, 2e-38, np.inf, -np.nan, 3e38]), width)

        def norms(x, gamma, **options):
            pair = ts.residual_layer_norm(x, x, gamma, gamma[::-1], gate=gamma, **options)
            return ts.layer_norm(x, **options), ts.layer_norm(x, gamma, gamma, **options), pair

        self.assert_all_roads_agree((x, gamma), norms, device=device, eps=eps)

    @slow_except({"device": "p150", "shape": (70, 25)}, {"device": "bow", "shape": (3, 200)})
    @parameterized.product(device=FAMILIES, shape=((200, 3), (3, 200), (70, 25), (25, 70)))
    def test_signs_of_zero(self, device, shape):
        tiny = np.float32([0.0, -0.0, 1.5e-38, -1.6e-38, -1e-40])
        x = np.random.default_rng(0).choice(tiny, shape, p=[0.1, 0.7, 0.07, 0.07, 0.06])

        def with_dbeta(x, **options):
            _, pull_back = jax.vjp(lambda beta: ts.layer_norm(x, None, beta, **options), x[0])
            return ts.layer_norm(x, **options), pull_back(x)

        self.assert_all_roads_agree((x,), with_dbeta, device=device)


class LargeArrayTest(parameterized.TestCase):
    """Past these sizes the compiled kernel drops seals and uses threads."""

    @slow_except({"device": "p150", "shape": (130, 300)}, {"device": "bow", "shape": (140, 2000)})
    @parameterized.product(device=FAMILIES, shape=((130, 300), (140, 2000)))
    @pytest.mark.extended
    def test_special_values_beside_a_users_product(self, device, shape):
        a, b = np.array(normal(2, *shape))
        payload = np.uint32(0xFFC01234).view(np.float32)
        a[0, 5], a[1, 7], a[2], a[3], a[4, -1] = payload, np.inf, 1e-25, 0, 1e30
        b[2], gamma = 1e-15, np.array(normal(shape[1], seed=1))
        gamma[3] = payload

        def run(a, b, interpret):
            options = {"device": device, "interpret": interpret}
            y, pull_back = jax.vjp(lambda *xs: ts.layer_norm(*xs, **options), a * b, gamma, -gamma)
            return y, pull_back(b), ts.residual_layer_norm(a * b, b, **options)

        compiled, interpreted = (jax.jit(run, static_argnums=2)(a, b, i) for i in (False, True))
        assert_same_bits(compiled, interpreted)

    @slow_except({"device": "p150", "shape": (900, 300)}, {"device": "bow", "shape": (140, 2000)})
    @parameterized.product(device=FAMILIES, shape=((900, 300), (140, 2000)))
    @pytest.mark.extended
    @pytest.mark.both_jax
    def test_a_summed_product_rounds_on_its_own(self, device, shape):
        @ts.rows.kernel
        def sums(x, per_row, per_column):
            return [ts.rows.sum(x * factor) for factor in (x, per_row, per_column, 1.7)]

        def run(*args, interpret):
            kernel = functools.partial(sums, device=device, interpret=interpret)
            results, pull_back = jax.vjp(kernel, *args)
            return results, pull_back(results)

        args = normal(*shape), normal(shape[0], 1, seed=1), normal(shape[1], seed=2)
        assert_same_bits(
            *(jax.jit(functools.partial(run, interpret=i))(*args) for i in (False, True))
        )

    @slow_except(
        {"device": "p150", "dtype": "float32", "shape": (24576, 1)},
        {"device": "bow", "dtype": "float16", "shape": (294912, 1)},
    )
    @parameterized.product(
        [{"device": d, "dtype": t} for d in FAMILIES for t in ("float32", HALF[d])],
        shape=((24576, 1), (294912, 1)),
    )
    @pytest.mark.extended
    def test_a_long_narrow_sum_inside_a_users_loop(self, device, dtype, shape):
        """One trip of the sum reads so little that XLA may take the user's loop for a small one."""
        x, dy = normal(2, *shape, dtype=dtype)
        scale = functools.partial(ts.rows.kernel(lambda x, g: x * g * g), device=device)
        gamma = normal(shape[1], seed=1)

        def gradient(gamma, x, dy, **options):
            return jax.vjp(functools.partial(scale, x, **options), gamma)[1](dy)[0]

        def looped(gamma, x, dy, trips):
            return jax.lax.fori_loop(0, trips, lambda _, g: gradient(g, x, dy), gamma)

        assert_same_bits(jax.jit(looped)(gamma, x, dy, 1), gradient(gamma, x, dy, interpret=True))


@pytest.mark.extended
class ReferenceTest(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    @slow_except("n150")
    @parameterized.parameters((d.name, dtype) for d in ts.devices() for dtype in d.dtypes[:2])
    @pytest.mark.unoptimised
    def test_every_chip_is_close_to_the_reference(self, device, dtype):
        x, residual, gamma, beta, gate = operands((2, 5, 100), dtype)
        with ts.default_device(device):
            assert_close_to_reference(
                self.variant(ts.layer_norm), x, gamma, beta, reference=ts.reference.layer_norm
            )
            assert_close_to_reference(ts.residual_layer_norm, x, residual, gamma, beta, gate=gate)

    @slow_except("p150")
    @parameterized.parameters(*FAMILIES)
    def test_h_is_rounded_before_it_is_normalised(self, device):
        x, residual, gamma, _, gate = operands((8, 100), HALF[device])
        wide = lambda a: a.astype(np.float32)
        h, y = ts.residual_layer_norm(x, residual, wide(gamma), gate=gate, device=device)
        assert_same_bits(h, (wide(x) + wide(residual) * wide(gate)).astype(x.dtype))
        assert_same_bits(y, ts.layer_norm(h, gamma, device=device))
        unwritten = ts.residual_layer_norm(
            x, residual, gamma, gate=gate, write_h=False, device=device
        )
        assert_same_bits(unwritten, (None, y))

    @pytest.mark.unoptimised
    def test_parameters_on_each_tile_match_the_reference(self):
        x = ts.tile_put_sharded(normal(3, 3, 40), (4, 0, 1))
        gamma = ts.tile_put_sharded(normal(3, 40, seed=1), x.tiles)
        assert_close_to_reference(ts.layer_norm, x, gamma, normal(40))
        assert_same_bits(
            ts.layer_norm(x, gamma).array[1], ts.layer_norm(x.array[1], gamma.array[1])
        )
