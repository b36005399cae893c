import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AxisType

import tessella as ts
from tessella.testing import assert_same_bits

from support import (
    FAMILIES,
    STRATEGIES,
    assert_close,
    float64_norm,
    jit_pulled_back,
    mesh_of,
    normal,
    only_op,
    pulled_back,
    shaped,
    sharded,
    slow_except,
)

X, GAMMA = normal(256, 72), normal(72, seed=1)
KINDS = (AxisType.Auto, AxisType.Explicit)
COLUMNS = P(None, "d")


def gradients(norm):
    return jax.grad(lambda x, gamma: jnp.sin(norm(x, gamma)).sum(), (0, 1))


def collectives(fn, *args):
    text = jax.jit(fn).lower(*args).compile().as_text()
    return set(re.findall("all-gather|all-reduce|all-to-all|collective-permute", text))


def names(fn, *args, device=None):
    return [op.name for op in ts.profile(fn, device)(*args).ops]


def over_columns(fn, *in_specs, out_specs=COLUMNS, chips=4):
    return jax.shard_map(
        fn, mesh=mesh_of(d=chips), in_specs=in_specs or COLUMNS, out_specs=out_specs
    )


@pytest.mark.extended
class ShardedJitTest(parameterized.TestCase):
    @pytest.mark.unoptimised
    def test_shard_map_sums_gammas_gradient_over_devices(self):
        norm = over_columns(ts.layer_norm, P("d"), P(), out_specs=P("d"))
        got, wanted = (jax.jit(gradients(f))(X, GAMMA) for f in (norm, ts.reference.layer_norm))
        assert_close(got, wanted)
        self.assertEqual(
            names(gradients(norm), X, GAMMA), ["layer_norm", "layer_norm_backward", "all_reduce"]
        )

    @slow_except(
        {"kind": AxisType.Auto, "spec": ("d",)}, {"kind": AxisType.Explicit, "spec": (None, "d")}
    )
    @parameterized.product(kind=KINDS, spec=(("d",), (None, "d")))
    def test_sharded_jit_has_the_same_bits(self, kind, spec):
        y, (dx, dgamma) = ts.layer_norm(X, GAMMA), jax.jit(gradients(ts.layer_norm))(X, GAMMA)
        with jax.set_mesh(mesh_of(kind, d=4)):
            x, gamma = jax.device_put((X, GAMMA), (P(*spec), P()))
            got = ts.layer_norm(x, gamma), jax.vmap(ts.layer_norm, (0, None))(x, gamma)
            got_dx, got_dgamma = jax.jit(gradients(ts.layer_norm))(x, gamma)
        assert_same_bits((*got, got_dx), (y, y, dx))
        assert_close(got_dgamma, dgamma, 1e-5)  # its sum over chips has the collective's order
        if (kind, spec) == (AxisType.Explicit, (None, "d")):
            assert_same_bits(got_dgamma, dgamma)

    @pytest.mark.unoptimised
    def test_explicit_axes_add_up_each_chips_own_gradient(self):
        halves = [jax.jit(gradients(ts.layer_norm))(half, GAMMA)[1] for half in np.split(X, 2)]
        with jax.set_mesh(mesh_of(AxisType.Explicit, d=2)):
            got = jax.jit(gradients(ts.layer_norm))(jax.device_put(X, P("d")), GAMMA)[1]
        assert_same_bits(got, halves[0] + halves[1])

    @slow_except({"op": ts.layer_norm, "kind": AxisType.Auto})
    @parameterized.product(kind=KINDS, op=(ts.layer_norm, ts.rms_norm))
    @pytest.mark.unoptimised
    def test_sharded_rows_are_never_gathered(self, kind, op):
        with jax.set_mesh(mesh_of(kind, d=4)):
            x = jax.device_put(X, P("d"))
            self.assertEqual(collectives(op, x, GAMMA), set())
            self.assertEqual(collectives(gradients(op), x, GAMMA), {"all-reduce"})

    @slow_except({"kind": AxisType.Explicit, "spec": ("a", "b")})
    @parameterized.product(kind=KINDS, spec=(("a",), ("a", "b"), (None, "a", "b")))
    @pytest.mark.unoptimised
    def test_options_on_sharded_arrays(self, kind, spec):
        x, residual, gamma = normal(2, 8, 40), normal(2, 40, 8, seed=2), normal(40)

        def both(x, residual, gamma):
            options = {"transpose_residual": True, "zero_centered_gamma": True}
            h, y = ts.residual_rms_norm(x, residual, gamma, transpose_out=True, **options)
            return y, ts.layer_norm(h, gamma, kcat_pages=7)

        def total(*args):
            return sum(jnp.sin(each).sum() for each in both(*args))

        expected = both(x, residual, gamma), jax.grad(total, (0, 1, 2))(x, residual, gamma)
        with jax.set_mesh(mesh_of(kind, a=2, b=2)):
            args = jax.device_put((x, residual, gamma), (P(*spec), P("a"), P()))
            assert_same_bits(jax.jit(both)(*args), expected[0])
            assert_close(jax.jit(jax.grad(total, (0, 1, 2)))(*args), expected[1])

    @pytest.mark.both_jax
    @pytest.mark.unoptimised
    def test_explicit_axes_price_the_shard_and_its_collectives(self):
        expected = only_op(ts.layer_norm, X[:64])
        with jax.set_mesh(mesh_of(AxisType.Explicit, d=4)):
            rows, columns = jax.device_put(X, P("d")), jax.device_put(X, COLUMNS)
            self.assertEqual(only_op(ts.layer_norm, rows), expected)
            self.assertEqual(ts.elapsed(ts.measure(ts.layer_norm)(rows)[1]).max(), expected.cycles)
            step = gradients(ts.layer_norm)
            self.assertEqual(
                names(step, rows, GAMMA), ["layer_norm", "layer_norm_backward", "all_reduce"]
            )
            report = ts.profile(ts.layer_norm)(columns)
            self.assertEqual(
                [(op.name, op.shape) for op in report.ops],
                [("all_gather", (256, 18)), ("layer_norm", (256, 72))],
            )
            self.assertEqual(ts.elapsed(ts.measure(ts.layer_norm)(columns)[1]).max(), report.cycles)

    @slow_except({"residual": P()})
    @parameterized.parameters(
        {"x": P("d"), "residual": P("d"), "gamma": P(), "gathered": []},
        {"x": P("d"), "residual": P(), "gamma": P(), "gathered": []},
        {"x": P("d"), "residual": COLUMNS, "gamma": P(), "gathered": [(256, 18)]},
        {"x": P(), "residual": P("d"), "gamma": P(), "gathered": [(64, 72)]},
        {"x": P("d"), "residual": P("d"), "gamma": P("d"), "gathered": [(18,)]},
    )
    @pytest.mark.unoptimised
    def test_an_operand_that_is_sharded_unlike_x_is_gathered(self, x, residual, gamma, gathered):
        args = X, X[::-1], GAMMA
        step = jax.jit(jax.grad(lambda *a: jnp.sin(ts.residual_rms_norm(*a)[1]).sum(), (0, 1, 2)))
        expected = ts.residual_rms_norm(*args), step(*args)
        with jax.set_mesh(mesh_of(AxisType.Explicit, d=4)):
            args = jax.device_put(args, (x, residual, gamma))
            assert_same_bits(ts.residual_rms_norm(*args), expected[0])
            assert_close(step(*args), expected[1])
            batch = jax.tree.map(lambda a: jnp.stack([a, a]), args)
            assert_same_bits(jax.vmap(ts.residual_rms_norm)(*batch)[1][1], expected[0][1])
            ops = ts.profile(ts.residual_rms_norm)(*args).ops
            self.assertEqual([op.shape for op in ops if op.name == "all_gather"], gathered)
            if (x, residual) == (P("d"), P()):  # the residual's gradient must be whole again
                self.assertIn("all_gather", names(step, *args))

    @pytest.mark.both_jax
    def test_an_array_from_outside_an_explicit_mesh_is_replicated(self):
        expected = only_op(ts.layer_norm, X, GAMMA)
        with jax.set_mesh(mesh_of(AxisType.Explicit, d=4)):
            self.assertEqual(only_op(ts.layer_norm, shaped(*X.shape), GAMMA), expected)
            ops = ts.profile(ts.layer_norm)(X, jax.device_put(GAMMA, P("d"))).ops
        self.assertEqual([ops[0].name, ops[1]], ["all_gather", expected])

    def test_refused_under_explicit_axes(self):
        with jax.set_mesh(mesh_of(AxisType.Explicit, d=4)):
            gamma = ts.grid_put(jax.device_put(GAMMA, P("d")), sharded((1, 18), "width", 1))
            with self.assertRaisesRegex(ts.PlacementError, "gamma is in L1.*before grid_put"):
                ts.layer_norm(X, gamma)
            with self.assertRaisesRegex(ts.UnsupportedError, "gamma is sharded as.*reduced"):
                ts.layer_norm(X, jax.sharding.reshard(GAMMA, P(reduced={"d"})))

    @slow_except("d")
    @parameterized.parameters(("d", None), (None, "d"))
    @pytest.mark.unoptimised
    def test_kcat_weights_of_sharded_weights(self, *spec):
        expected = ts.kcat_weights(X)
        with jax.set_mesh(mesh_of(AxisType.Explicit, d=4)):
            assert_same_bits(ts.kcat_weights(jax.device_put(X, P(*spec))), expected)

    def test_under_auto_axes_one_shard_has_to_fit(self):
        def norm(rows):
            sharding = jax.NamedSharding(mesh_of(d=4), P("d"))
            x = jax.ShapeDtypeStruct((rows, 1024), "float32", sharding=sharding)
            return jax.eval_shape(functools.partial(ts.layer_norm, device="gc2"), x)

        self.assertEqual(norm(2**16).shape, (2**16, 1024))
        self.assertRaises(ts.TileMemoryError, norm, 2**18)

    @pytest.mark.both_jax
    def test_an_exported_kernel_is_counted_only_where_its_shard_is_known(self):
        exported = jax.export.export(jax.jit(ts.layer_norm))(shaped(64, 72))
        x = jax.device_put(X[:64], jax.NamedSharding(mesh_of(d=4), P("d")))
        for count in (ts.measure, ts.profile):
            with self.assertRaisesRegex(ts.ClockError, "exported kernel.*4 devices"):
                count(exported.call)(x)
        mapped = jax.shard_map(
            exported.call, mesh=mesh_of(d=4), in_specs=P("d"), out_specs=P("d"), check_vma=False
        )
        self.assertEqual(only_op(mapped, X), only_op(ts.layer_norm, X[:64]))

    @pytest.mark.unoptimised
    def test_a_cut_row_needs_no_mesh_context(self):
        x = jax.device_put(X, jax.NamedSharding(mesh_of(AxisType.Explicit, d=4), COLUMNS))
        assert_same_bits(ts.layer_norm(x, GAMMA), ts.layer_norm(X, GAMMA))
        assert_same_bits(jax.jit(ts.layer_norm)(x), ts.layer_norm(X))

    @pytest.mark.both_jax
    def test_auto_axes_have_no_count(self):
        x = jax.device_put(X, jax.NamedSharding(mesh_of(d=4), P("d")))
        for count in (ts.measure, ts.profile):
            with self.assertRaisesRegex(ts.ClockError, "shard_map or explicit"):
                count(ts.layer_norm)(x)


@pytest.mark.extended
class DistributedNormTest(parameterized.TestCase):
    @slow_except({"device": "bow", "op": "residual_layer_norm", "chips": 3})
    @parameterized.product(
        device=FAMILIES, op=("residual_layer_norm", "residual_rms_norm"), chips=(2, 3)
    )
    @pytest.mark.unoptimised
    def test_values_and_gradients_are_those_of_the_whole_row(self, device, op, chips):
        args = X[:5] + np.arange(72, dtype="float32") / 9, normal(5, 72, seed=3), GAMMA, GAMMA[::-1]

        def whole(x, residual, gamma, gate, ops=ts.reference, **options):
            return getattr(ops, op)(x, residual, gamma, gate=gate, device=device, **options)

        for ops in (ts, ts.reference):
            part = functools.partial(whole, ops=ops, axis_name="d")
            spread = over_columns(part, COLUMNS, COLUMNS, P("d"), P("d"), chips=chips)
            assert_close(jit_pulled_back(spread, *args), jit_pulled_back(whole, *args))
            assert_close(
                *(jax.jit(lambda *a, f=f: jax.jvp(f, a, a))(*args) for f in (spread, whole))
            )

    @slow_except("bow")
    @parameterized.parameters(*FAMILIES)
    def test_every_strategy_has_the_same_bits(self, device):
        def run(**options):
            norm = functools.partial(ts.layer_norm, axis_name="d", device=device, **options)
            spread = over_columns(norm, COLUMNS, P("d"), chips=2)
            return jax.jit(functools.partial(pulled_back, spread))(normal(3, 140), normal(140))

        assert_same_bits(run(), *(run(strategy=each, interpret=True) for each in STRATEGIES))

    def test_a_large_mean_does_not_cancel(self):
        x = normal(8, 256) + np.float32(40_000)
        one_pass = (x * x).mean(-1) - x.mean(-1) ** 2
        self.assertGreater(np.abs(one_pass - 1).min(), 0.9)
        y = jax.jit(over_columns(functools.partial(ts.layer_norm, axis_name="d")))(x)
        np.testing.assert_allclose(y, float64_norm(x), atol=1e-2)

    @pytest.mark.both_jax
    def test_two_kernels_around_one_all_gather(self):
        spread = over_columns(functools.partial(ts.rms_norm, axis_name="d"), chips=2)
        report = ts.profile(spread, "n300")(shaped(64, 4096))
        self.assertEqual(
            [op.name for op in report.ops], ["rms_norm_statistics", "all_gather", "rms_norm_merge"]
        )
        self.assertEqual(report.ops[0].shape, (64, 2048))
        self.assertEqual(report.cycles, sum(op.cycles for op in report.ops) + 2 * 625)

    @pytest.mark.unoptimised
    def test_over_two_axes_with_a_batch_and_a_second_derivative(self):
        def total(ops, x, **options):
            return jnp.sin(jax.vmap(functools.partial(ops.layer_norm, **options))(x)).sum()

        spec = P(None, None, ("a", "b"))
        part = lambda x: lax.psum(total(ts, x, axis_name=("a", "b")), ("a", "b"))
        spread = jax.shard_map(part, mesh=mesh_of(a=2, b=2), in_specs=spec, out_specs=P())
        second = lambda f: jax.jit(jax.value_and_grad(lambda x: (jax.grad(f)(x) ** 2).sum()))
        x = normal(2, 3, 40)
        assert_close(second(spread)(x), second(functools.partial(total, ts.reference))(x))

    @pytest.mark.unoptimised
    def test_with_the_rows_on_an_explicit_axis(self):
        x, gamma, spec = normal(2, 40, 64), normal(64), P(None, None, "d")
        norm = functools.partial(ts.layer_norm, axis_name="d")
        expected = jax.jit(gradients(ts.reference.layer_norm))(x, gamma)
        with jax.set_mesh(mesh_of(AxisType.Explicit, r=2, d=2)):
            args = jax.device_put((x, gamma), (P(None, "r", "d"), P("d")))
            spread = jax.shard_map(norm, in_specs=(spec, P("d")), out_specs=spec, axis_names={"d"})
            assert_close(jax.jit(gradients(spread))(*args), expected)
            shapes = [op.shape for op in ts.profile(spread)(*args).ops]
        self.assertEqual(shapes, [(2, 20, 32), (2, 64, 1), (2, 20, 32)])

    def test_placed_parts(self):
        def part(x, place):
            return ts.layer_norm(place(x), axis_name="d", interpret=True).array

        x = normal(2, 3, 256)
        expected = jax.jit(
            over_columns(
                lambda x: ts.layer_norm(x, axis_name="d"),
                P(None, None, "d"),
                out_specs=P(None, None, "d"),
            )
        )(x)
        on_grid = lambda x: ts.grid_put(x, sharded(x.shape, "width", 2))
        for place in (on_grid, lambda x: ts.tile_put_sharded(x, (5, 2))):
            spec = P(None, None, "d")
            assert_same_bits(
                jax.jit(over_columns(functools.partial(part, place=place), spec, out_specs=spec))(
                    x
                ),
                expected,
            )

    @pytest.mark.unoptimised
    def test_eagerly_and_under_vmap(self):
        norm = functools.partial(ts.layer_norm, axis_name="d")
        assert_close(over_columns(norm)(X), jax.jit(ts.reference.layer_norm)(X))
        mapped = jax.vmap(norm, (1, 0), 1, axis_name="d")(
            X.reshape(256, 3, 24), GAMMA.reshape(3, 24)
        )
        assert_same_bits(mapped.reshape(X.shape), ts.layer_norm(X, GAMMA))

    def test_errors(self):
        with self.assertRaisesRegex(ValueError, "axis_name='d' is not bound.*shard_map"):
            ts.layer_norm(X, axis_name="d")
        mixed = jax.vmap(functools.partial(ts.layer_norm, axis_name=("v", "d")), axis_name="v")
        with self.assertRaisesRegex(ts.UnsupportedError, "no mesh axis beside"):
            jax.eval_shape(over_columns(mixed), X)
        with self.assertRaisesRegex(ts.UnsupportedError, "p100 has no links"):
            jax.eval_shape(over_columns(lambda x: ts.rms_norm(x, axis_name="d", device="p100")), X)


@pytest.mark.unoptimised
class CollectiveTest(parameterized.TestCase):
    @parameterized.product(
        [
            {"ours": ts.all_gather, "theirs": lambda x: lax.all_gather(x, "d", axis=1, tiled=True)},
            {
                "ours": ts.reduce_scatter,
                "theirs": lambda x: lax.psum_scatter(x, "d", scatter_dimension=1, tiled=True),
            },
        ],
        device=("n300", "bow"),
    )
    @pytest.mark.both_jax
    def test_ours_and_jaxs_have_the_same_values_gradients_and_cycles(self, ours, theirs, device):
        x = normal(64, 256)
        steps = [
            functools.partial(pulled_back, over_columns(f, chips=2))
            for f in (lambda x: ours(x, "d", device=device), theirs)
        ]
        assert_same_bits(*(jax.jit(step)(x) for step in steps))
        first, second = (ts.profile(step, device)(x) for step in steps)
        self.assertEqual(first.ops, second.ops)
        self.assertCountEqual([op.name for op in first.ops], ["all_gather", "reduce_scatter"])
        self.assertEqual(ts.elapsed(ts.measure(steps[1], device)(x)[1]).max(), first.cycles)

    @pytest.mark.both_jax
    def test_a_batch_is_one_collective(self):
        spec, x = P(None, None, "d"), normal(3, 4, 16)
        gather = over_columns(jax.vmap(lambda x: ts.all_gather(x, "d")), spec, out_specs=spec)
        np.testing.assert_array_equal(jax.jit(gather)(x), np.tile(x, 4))
        self.assertEqual(only_op(gather, x).shape, (3, 4, 4))

    def test_it_lands_in_the_memory_config(self):
        config, x = sharded((32, 64), "width", 2), normal(32, 1024)
        scatter = over_columns(lambda x: ts.reduce_scatter(x, "d", memory_config=config))
        y = jax.jit(scatter)(x)
        self.assertEqual(y.memory_config, config)
        assert_close(y.array, x.reshape(32, 4, 256).sum(1))
        in_dram = only_op(over_columns(lambda x: ts.reduce_scatter(x, "d")), x)
        self.assertEqual(only_op(scatter, x).peak_tile_bytes, in_dram.peak_tile_bytes + 4096)
        with self.assertRaisesRegex(ts.PlacementError, "width 128.*holds 32 of width 64"):
            jax.eval_shape(scatter, shaped(32, 2048))

    @pytest.mark.extended
    def test_every_chip_waits_for_the_slowest_at_a_collective(self):
        """Each chip works on only one side of the psum, so without waiting they would overlap."""

        def work(x, chip):
            return lax.cond(lax.axis_index("d") == chip, ts.layer_norm, lambda x: x, x)

        def step(exchange, x):
            return work(work(x, 0) + exchange(work(x, 0)), 1)

        for exchange in (lambda x: lax.psum(x, "d"), lambda x: lax.ppermute(x, "d", [(0, 1)])):
            fn = over_columns(functools.partial(step, exchange), chips=2)
            report = ts.profile(fn)(X)
            norm, collective = only_op(ts.layer_norm, X[:, :36]), report.ops[-1]
            self.assertIn(collective.name, ("all_reduce", "permute"))
            expected = 3 * (norm.cycles + 710) + collective.cycles
            self.assertEqual(
                (report.cycles, ts.elapsed(ts.measure(fn)(X)[1]).max()), (expected,) * 2
            )

    @pytest.mark.both_jax
    def test_a_distributed_norm_in_a_loop_that_data_ends(self):
        def loop(x, count):
            return lax.fori_loop(0, count, lambda _, x: ts.rms_norm(x, axis_name="d"), x)

        fn = over_columns(loop, COLUMNS, P())
        once = ts.profile(over_columns(lambda x: loop(x, 1)))(X).cycles
        self.assertEqual(ts.elapsed(ts.measure(fn)(X, jnp.int32(3))[1]).max(), 3 * once + 2 * 710)

    @pytest.mark.both_jax
    def test_an_axis_of_one_chip_costs_nothing(self):
        fn = lambda x: ts.all_gather(lax.psum(x, "d") * x, "d")
        self.assertEqual(ts.profile(over_columns(fn, chips=1))(X).ops, ())

    @parameterized.parameters("p150x4", "bow")
    @pytest.mark.both_jax
    def test_an_all_to_all_has_a_price(self, device):
        fn = over_columns(lambda x: lax.all_to_all(x, "d", 0, 1, tiled=True))
        x = normal(128, 128)
        (op,) = ts.profile(fn, device)(x).ops
        self.assertEqual((op.name, op.shape), ("all_to_all", (128, 32)))
        self.assertEqual(ts.elapsed(ts.measure(fn, device)(x)[1]).max(), op.cycles)

    @parameterized.parameters("int8", "bool", "complex64", "float8_e4m3fn")
    @pytest.mark.both_jax
    def test_jaxs_collectives_take_any_dtype(self, dtype):
        gather = over_columns(lambda x: lax.all_gather(x, "d", axis=1, tiled=True))
        got, single = (
            only_op(gather, shaped(1024, 4096, dtype=t)).cycles for t in (dtype, "float32")
        )
        self.assertEqual(got > single, dtype == "complex64")

    @parameterized.named_parameters(
        ("too_few_chips", lambda x: lax.psum(x, "d"), "p300", "p300 has 2 chips"),
        ("no_links", lambda x: lax.psum(x, "d"), "p100", "p100 has no links"),
    )
    @pytest.mark.both_jax
    def test_no_count(self, fn, device, message):
        for count in (ts.measure, ts.profile):
            with self.assertRaisesRegex(ts.ClockError, message):
                count(over_columns(fn), device)(X)

    @pytest.mark.both_jax
    def test_no_count_where_the_compiler_decides_the_size(self):
        def partly(fn):
            specs = {"in_specs": P("a"), "out_specs": P("a"), "axis_names": {"a"}}
            return jax.jit(jax.shard_map(fn, mesh=mesh_of(a=2, b=2), **specs))

        with self.assertRaisesRegex(ts.ClockError, "only some mesh axes"):
            ts.profile(partly(lambda x: lax.psum(x, "a")))(X)
        with self.assertRaisesRegex(ts.ClockError, "only some mesh axes"):
            partly(ts.measure(lambda x: lax.psum(x, "a")))(X)

    @parameterized.named_parameters(
        ("axis", lambda x: ts.all_gather(x, "d", axis=2), "has no axis 2"),
        ("uneven", lambda x: ts.reduce_scatter(x, "d"), r"\(256, 18\).*multiple of 4"),
        ("name", lambda x: ts.all_gather(x, "e"), "'e' is not bound"),
        ("tiles", lambda x: ts.all_gather(ts.tile_put_sharded(x[:1], [0]), "d"), "x.array"),
    )
    def test_bad_arguments(self, fn, message):
        with self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(over_columns(fn), X)
