"""Counts under JAX's transformations. Each expected count is built from single kernels' counts."""

import concurrent.futures
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from flax import nnx
from jax import P, lax
from jax.experimental import io_callback

import tessella as ts
from tessella.clock._timeline import _iterate

from support import FAMILIES, normal, only_op, shaped, slow_except

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

X = normal(2, 128, 32)
ROWS = P(None, "d")


def ln(a, tiles=(0, 1)):
    return ts.layer_norm(ts.tile_put_sharded(a, tiles), strategy="rows").array


def other(a):
    return ln(a, (2, 3))


def side_by_side(pair):
    return pair[0] + other(pair[1])


def loop(a, n=5):
    return lax.scan(lambda c, _: (ln(c), None), a, length=n)[0]


def loss(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def smap(f, out=ROWS):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=ROWS, out_specs=out)


def window(f):
    def timed(a, *rest):
        x, t0 = ts.cycle_count(ts.tile_put_sharded(a, (0, 1)))
        y, t1 = ts.cycle_count(ts.tile_put_sharded(f(x.array, *rest), (0, 1)))
        return y.array, (t0, t1)

    return timed


def with_aux(f):
    def total(a):
        y, t = f(a)
        return jnp.sin(y).sum(), t

    return jax.grad(total, has_aux=True)


def uneven(a):
    return lax.fori_loop(0, lax.axis_index("d"), lambda i, c: ln(c), a)


def until_ten(a):
    body = lambda s: (ln(s[0]), s[1] + 1 + (s[0].std() > 0).astype(int))
    return lax.while_loop(lambda s: s[1] < 10, body, (a, 0))[0]


@jax.custom_vjp
def custom(a):
    return ln(a)


custom.defvjp(lambda a: (ln(a), None), lambda _, g: (ln(ln(g)),))
inner = jax.jit(ln)
tripled = lambda a: jnp.stack([a] * 3)

# F is a forward kernel, T a tangent, B a backward; f and b are a quarter of the rows; 3 is a batch.
PROGRAMS = {
    "nothing": (lambda a: a + 1, ""),
    "one": (ln, "F"),
    "same_tiles_add": (lambda a: ln(a) + ln(a + 1), "FF"),
    "disjoint_tiles_overlap": (lambda a: ln(a) + other(a), "F"),
    "dependent_tiles_do_not": (lambda a: ln(jnp.tanh(other(a))), "FF"),
    "producer_on_other_tiles": (other, "F"),
    "jit_adds_no_dependency": (
        lambda a: side_by_side(jax.jit(lambda u, v: (u, v + 1))(ln(a), a)),
        "F",
    ),
    "host_loop_adds_no_dependency": (
        lambda a: side_by_side(lax.fori_loop(0, 2, lambda i, c: (c[0] * 2, c[1] * 2), (ln(a), a))),
        "F",
    ),
    "host_loop_passes_one_on": (
        lambda a: side_by_side(lax.fori_loop(0, 2, lambda i, c: (c[1], c[0] + c[1]), (ln(a), a))),
        "FF",
    ),
    "host_cond_adds_no_dependency": (
        lambda a: side_by_side(lax.cond(a.sum() > 0, lambda u: (-u, a), lambda u: (u, -a), ln(a))),
        "F",
    ),
    "host_cond_waits_for_its_predicate": (
        lambda a: other(lax.cond(ln(a).sum() > 0, jnp.sin, jnp.cos, a)),
        "FF",
    ),
    "dead": (lambda a: (ln(a + 1), ln(a))[1], "F"),
    "cached_jit": (lambda a: inner(inner(a)), "FF"),
    "foreign_composite": (lax.composite(ln, "someone.else"), "F"),
    "scan": (loop, "F" * 5),
    "empty_scan": (functools.partial(loop, n=0), ""),
    "unrolled_scan": (
        lambda a: lax.scan(lambda c, _: (inner(c), None), a, length=5, unroll=2)[0],
        "F" * 5,
    ),
    "two_chains_in_a_scan": (
        lambda a: sum(lax.fori_loop(0, 9, lambda i, c: (ln(c[0]), other(c[1])), (a, a))),
        "F" * 9,
    ),
    "while": (until_ten, "F" * 5),
    "static_after_dynamic": (lambda a: inner(loop(until_ten(a))), "F" * 11),
    "cond_in_loop": (
        jax.jit(lambda a: lax.fori_loop(0, 3, lambda i, c: lax.cond(i == 1, loop, ln, c), a)),
        "F" * 7,
    ),
    "branch_waits_for_its_predicate": (
        lambda a: lax.cond(other(a).std() > 0, ln, jnp.sin, a),
        "FF",
    ),
    "vmap": (lambda a: jax.vmap(ln)(tripled(a))[0], "3"),
    "jvp": (lambda a: sum(jax.jvp(ln, (a,), (a,))), "FT"),
    "grad": (jax.grad(loss(ln)), "FB"),
    "grad_of_scan": (jax.grad(loss(loop)), "FB" * 5),
    "remat": (jax.grad(loss(jax.checkpoint(lambda a: ln(ln(a))))), "FFFBB"),
    "custom_vjp": (jax.grad(loss(custom)), "FFF"),
    "shard_map": (lambda a: smap(loop)(a), "f" * 5),
    "grad_of_shard_map": (lambda a: jax.grad(loss(smap(ln)))(a), "fb"),
    "slowest_device": (lambda a: smap(uneven)(a), "fff"),
    "psum_in_loop": (
        lambda a: smap(lambda a: lax.fori_loop(0, 2, lambda i, c: ln(c) + lax.psum(c, "d"), a))(a),
        "fafa",
    ),
    "measure_inside": (lambda a: ts.measure(until_ten)(ln(a))[0], "F" * 6),
    "exported": (lambda a: jax.export.export(jax.jit(loop))(shaped(*X.shape)).call(a), "F" * 5),
}

# To count these, profile has to compile them.
DATA_DECIDES = (
    "while",
    "static_after_dynamic",
    "cond_in_loop",
    "branch_waits_for_its_predicate",
    "slowest_device",
    "measure_inside",
)
# One of each kind, for the counter and measure. They share their walker with profile.
KINDS = (
    "disjoint_tiles_overlap",
    "host_cond_adds_no_dependency",
    "dead",
    "cached_jit",
    "two_chains_in_a_scan",
    "cond_in_loop",
    "vmap",
    "jvp",
    "remat",
    "slowest_device",
    "measure_inside",
    "exported",
)


@functools.cache
def kernel_cycles(device):
    def last(fn, x):
        return ts.profile(fn, device)(x).ops[-1].cycles

    quarter, tangent = X[:, :32], lambda a: jax.jvp(ln, (a,), (a,))[1]
    return {
        "F": last(ln, X),
        "T": last(tangent, X),
        "B": last(jax.grad(loss(ln)), X),
        "f": last(ln, quarter),
        "b": last(jax.grad(loss(ln)), quarter),
        "a": last(smap(lambda a: lax.psum(a, "d")), X),
        "3": last(ln, np.tile(X, (1, 3, 1))),
    }


def in_a_row(kernels):
    device = ts.device()
    gaps = device._costs.launch_gap * max(len(kernels) - 1, 0)
    return sum(kernel_cycles(device)[kernel] for kernel in kernels) + gaps


class ClockTestCase(chex.TestCase):
    def assert_window(self, reads, kernels):
        expected = in_a_row(kernels) + ts.device()._costs.counter_read
        np.testing.assert_array_equal(ts.elapsed(*reads), expected)


class OneClockTest(ClockTestCase):
    @slow_except({"device": "bow"}, *({"name": n} for n in PROGRAMS if n not in DATA_DECIDES))
    @parameterized.product(name=list(PROGRAMS), device=FAMILIES)
    def test_profile(self, name, device):
        fn, kernels = PROGRAMS[name]
        with ts.default_device(device):
            self.assertEqual(ts.profile(fn)(X).cycles, in_a_row(kernels))

    @slow_except(*({"name": name, "device": "p150"} for name in KINDS))
    @parameterized.product(name=list(PROGRAMS), device=FAMILIES)
    @pytest.mark.extended
    def test_the_counts_alone(self, name, device):
        """Without the values, XLA drops all arithmetic that decides no branch."""
        fn, kernels = PROGRAMS[name]
        with ts.default_device(device):
            self.assert_window(jax.jit(lambda a: window(fn)(a)[1])(X), kernels)
            total = jax.jit(lambda a: ts.measure(fn)(a)[1])(X)
            self.assertEqual(ts.elapsed(total).max(), in_a_row(kernels))

    @slow_except(
        {"name": "one", "device": "p150"},
        {"name": "static_after_dynamic", "device": "bow"},
        {"name": "grad_of_scan", "device": "bow"},
        {"name": "psum_in_loop", "device": "bow"},
    )
    @parameterized.product(name=list(PROGRAMS), device=FAMILIES)
    @pytest.mark.extended
    def test_counter_measure_and_profile_agree(self, name, device):
        fn, kernels = PROGRAMS[name]
        with ts.default_device(device):
            self.assert_window(jax.jit(window(fn))(X)[1], kernels)
            self.assertEqual(ts.elapsed(ts.measure(fn)(X)[1]).max(), in_a_row(kernels))
            self.assertEqual(ts.profile(fn)(X).cycles, in_a_row(kernels))


class CycleCountTest(ClockTestCase):
    @parameterized.product(
        dtype=(
            "bool",
            "int8",
            "uint8",
            "int16",
            "uint16",
            "int32",
            "float16",
            "bfloat16",
            "float32",
        ),
        sync=(False, True),
    )
    def test_two_reads_differ_by_45_on_an_ipu(self, dtype, sync):
        @jax.jit
        def twice(a, b):
            x = ts.tile_put_replicated(a, (1, 2, 1471), "gc200")
            x, b, t0 = ts.ipu_cycle_count(x, b, sync=sync)
            return *ts.cycle_count(x, b), t0

        a = np.arange(3).astype(jnp.dtype(dtype))
        x, b, t1, t0 = twice(a, {"any": X, "key": jax.random.key(0)})
        ts.testing.assert_placement((x, t0, t1), (1, 2, 1471), "gc200")
        ts.testing.assert_same_bits((x.array[2], b["any"]), (a, X))
        self.assertEqual((t0.shape, t0.dtype), ((3, 2), np.uint32))
        ts.testing.assert_same_bits(ts.elapsed(t0, t1), np.uint64([45] * 3))
        self.assertFalse(ts.is_ipu_model())

    @parameterized.parameters(*FAMILIES)
    def test_sync_waits_for_every_tile(self, device):
        def after_unrelated_work(sync):
            fn = lambda a: (other(a), ts.cycle_count(ts.tile_put_sharded(a, (0, 1)), sync=sync)[1])
            return ts.elapsed(jax.jit(fn)(X)[1])

        with ts.default_device(device):
            np.testing.assert_array_equal(after_unrelated_work(False), 0)
            expected = in_a_row("F") + ts.device()._costs.sync
            np.testing.assert_array_equal(after_unrelated_work(True), expected)

    @parameterized.parameters(*FAMILIES)
    def test_a_kernel_on_a_plain_array_synchronises_the_chip(self, device):
        plain = lambda a: ts.layer_norm(a[0, :1])
        with ts.default_device(device):
            t = jax.jit(lambda a: ts.cycle_count(ln(a, (8, 9)), plain(a))[-1])(X)
            expected = in_a_row("F") + ts.device()._costs.launch_gap + only_op(plain, X).cycles
            self.assertLen(t.tiles, ts.device().num_tiles)
        np.testing.assert_array_equal(ts.elapsed(t), expected)

    @parameterized.parameters(("p150", False), ("bow", True))
    def test_only_an_exchange_holds_up_other_tiles(self, device, holds_up):
        move = lambda a: ts.tile_put_sharded(ts.tile_put_sharded(a, (4, 5)), (6, 7))
        t = ts.measure(lambda a: (move(a), ln(a)), device)(X)[1]
        with ts.default_device(device):
            self.assertEqual(ts.elapsed(t)[0], in_a_row("F") + holds_up * only_op(move, X).cycles)

    def test_each_tile_has_its_own_count(self):
        x = ts.tile_put_sharded(normal(3, 32, 32), (7, 2, 7))
        t = jax.jit(lambda x: ts.cycle_count(ts.layer_norm(x))[1])(x)
        done = only_op(ts.layer_norm, x).tile_cycles
        self.assertEqual(ts.elapsed(t).tolist(), [done[7], done[2], done[7]])

    @parameterized.parameters(0, 7)
    def test_traced_trip_count(self, n):
        fn = lambda a, n: lax.fori_loop(0, n, lambda i, c: ln(c), a)
        self.assert_window(jax.jit(window(fn))(X, n)[1], "F" * n)

    def test_three_reads_around_data_dependent_work(self):
        @jax.jit
        def timed(a):
            y, (t0, t1) = window(until_ten)(a)
            return t0, t1, ts.cycle_count(ts.tile_put_sharded(until_ten(y), (0, 1)))[1]

        with ts.default_device("bow"):
            t0, t1, t2 = timed(X)
            self.assert_window((t0, t1), "F" * 5)
            self.assert_window((t1, t2), "F" * 5)

    @pytest.mark.extended
    def test_transformations_around_the_reads(self):
        self.assert_window(jax.vmap(jax.jit(window(ln)))(tripled(X))[1], "3")
        self.assert_window(jax.jit(with_aux(window(ln)))(X)[1], "F")
        self.assert_window(with_aux(jax.jit(window(ln)))(X)[1], "F")

    def test_exporting_the_reads(self):
        exported = jax.export.export(jax.jit(lambda a: jax.tree.leaves(window(loop)(a)[1])))(X)
        self.assert_window(exported.call(X), "F" * 5)

    def test_high_word(self):
        t = jax.jit(lambda a: ts.cycle_count(ts.tile_put_sharded(loop(a, 10**6), (0, 1)))[1])(X)
        expected = (in_a_row("FF") - in_a_row("F")) * (10**6 - 1) + in_a_row("F")
        self.assertEqual(t.array.tolist(), [[expected % 2**32, expected >> 32]] * 2)
        self.assertGreater(expected >> 32, 0)
        self.assertEqual(ts.elapsed(t).tolist(), [expected] * 2)

    @pytest.mark.extended
    def test_high_word_when_data_decides(self):
        fn = lambda a, n: lax.fori_loop(0, n, lambda i, c: loop(c, 1000), a)
        x = X[:, :1, :2]
        each = only_op(ln, x).cycles + ts.device()._costs.launch_gap
        t = ts.measure(fn)(x, np.int32(1600))[1]
        self.assertEqual(ts.elapsed(t)[0], 1_600_000 * each - ts.device()._costs.launch_gap)
        self.assertGreater(t.array[0, 1], 0)

    @parameterized.product(ordered=(False, True), trips=(3, np.int32(3)))
    @pytest.mark.extended
    def test_a_debug_callback_runs_once(self, ordered, trips):
        seen = []
        note = jax.jit(lambda: jax.debug.callback(lambda: seen.append(1), ordered=ordered))
        noisy = lambda a, n: lax.fori_loop(0, n, lambda i, c: (note(), inner(c))[1], a)
        static = (1,) if isinstance(trips, int) else ()
        self.assert_window(jax.jit(window(noisy), static_argnums=static)(X, trips)[1], "FFF")
        jax.effects_barrier()
        self.assertLen(seen, 3)

    def test_nnx(self):
        class Stack(nnx.Module):
            def __init__(self):
                self.scale = nnx.Param(jnp.ones(3, np.float32))

        layer = lambda a, m: ln(a * m.scale[...])
        layers = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        self.assert_window(nnx.jit(window(layers))(X, Stack())[1], "FFF")

    @pytest.mark.extended
    def test_threads_do_not_share_a_clock(self):
        count = lambda n: jax.jit(window(functools.partial(loop, n=n)))(X)[1]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            for n, reads in enumerate(pool.map(count, range(4))):
                self.assert_window(reads, "F" * n)

    def test_interpreted_kernels_count_the_same(self):
        put = lambda a: ts.tile_put_sharded(a, (0, 1))
        norm = lambda i, a: ts.layer_norm(put(a), strategy="rows", interpret=True).array
        self.assert_window(
            jax.jit(window(lambda a, n: lax.fori_loop(0, n, norm, a)))(X, 2)[1], "FF"
        )


def measured(f):
    def timed(a):
        y, t = ts.measure(f)(a)
        return y, t.array[0]

    return timed


def in_scan(a):
    return lax.scan(lambda c, _: measured(ln)(c), a, length=3)


class MeasureTest(chex.TestCase):
    @parameterized.named_parameters(
        ("eager", measured(lambda a: ln(inner(a))), "FF"),
        ("in_scan", jax.jit(in_scan), "F"),
        ("in_grad_of_scan", jax.jit(with_aux(in_scan)), "F"),
        ("in_remat", jax.jit(with_aux(jax.checkpoint(measured(ln)))), "F"),
        ("in_vmap", lambda a: jax.vmap(measured(ln))(tripled(a)), "3"),
        ("in_pmap", lambda a: jax.pmap(measured(ln))(jnp.stack([a] * 4)), "F"),
        ("after_other_work", jax.jit(lambda a: measured(ln)(ln(a))), "F"),
        ("around_reads", measured(window(ln)), "F"),
    )
    @pytest.mark.extended
    def test_counts_its_own_function(self, fn, kernels):
        np.testing.assert_array_equal(ts.elapsed(fn(X)[1]), in_a_row(kernels))

    @chex.variants(with_jit=True, without_jit=True)
    @pytest.mark.extended
    def test_counts_each_device(self):
        words = self.variant(smap(measured(uneven), (ROWS, P("d"))))(X)[1]
        expected = [in_a_row("f" * n) for n in range(4)]
        self.assertEqual(ts.elapsed(np.asarray(words).reshape(4, 2)).tolist(), expected)

    def test_passes_options_on_and_traces_once(self):
        chex.clear_trace_counter()
        timed = ts.measure(chex.assert_max_traces(ts.layer_norm, n=1), "bow")
        for _ in range(2):
            _, t = timed(X, strategy="stream")
        expected = only_op(ts.layer_norm, X, strategy="stream", device="bow")
        self.assertEqual((t.device.name, ts.elapsed(t).max()), ("bow", expected.cycles))

    def test_python_numbers_are_static(self):
        (h, y), _ = ts.measure(ts.residual_layer_norm)(X, X, write_h=False, eps=0.5, interpret=True)
        ts.testing.assert_same_bits((h, y), (None, ts.layer_norm(X + X, eps=0.5)))
        as_array = ts.measure(jnp.asarray)
        self.assertEqual(
            [as_array(n)[0].dtype for n in (1, 1.0, True)],
            [jnp.result_type(t) for t in (int, float, bool)],
        )


class RefusalTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("eager", window(ln), "needs jax.jit"),
        ("inner_jit", jax.jit(jax.jit(window(ln))), "outermost"),
        ("scan", lambda a: lax.scan(lambda c, _: window(ln)(c), a, length=2), "measure"),
        ("remat", jax.jit(jax.checkpoint(window(ln))), "outermost"),
        ("shard_map", lambda a: smap(window(ln), (ROWS, P("d")))(a), "measure"),
        ("second_order", ts.measure(jax.grad(loss(jax.grad(loss(ln))))), "second derivative"),
        ("other_device", ts.measure(lambda a: ts.layer_norm(a, device="bow")), "bow.*p150"),
        ("pure_callback", ts.measure(lambda a: jax.pure_callback(ln, a, a)), "may hide kernels"),
        (
            "io_callback",
            ts.measure(lambda a: lax.fori_loop(0, 2, lambda i, c: ln(io_callback(abs, c, c)), a)),
            "may hide kernels",
        ),
        (
            "while_condition",
            ts.measure(lambda a: lax.while_loop(lambda c: ln(c).sum() > 1, jnp.sin, a)),
            "condition of a while_loop",
        ),
    )
    def test_raises_in_place_of_a_wrong_number(self, fn, message):
        with self.assertRaisesRegex(ts.ClockError, message):
            fn(X)

    def test_elapsed_checks_its_reads(self):
        t0, t1 = jax.jit(window(ln))(X)[1]
        with self.assertRaisesRegex(ts.ClockError, "earlier"):
            ts.elapsed(t1, t0)
        with self.assertRaisesRegex(ts.PlacementError, "same tiles"):
            ts.elapsed(t0, ts.TileShardedArray(t1.array, (4, 5)))
        with self.assertRaisesRegex(ValueError, "uint32"):
            ts.elapsed(X)
        with self.assertRaisesRegex(ts.ClockError, "on the host"):
            jax.jit(ts.elapsed)(t0)


class ExtrapolationTest(parameterized.TestCase):
    @parameterized.parameters(0, 1, 2, 3, 50, 400)
    def test_equals_stepping_when_a_faster_chain_overtakes(self, count):
        def step(state):
            return np.array([state[0] + 7, max(state[1] + 2, state[0])])

        expected = start = np.array([0, 1000])
        for _ in range(count):
            expected = step(expected)
        np.testing.assert_array_equal(_iterate(step, start, count, None), expected)
