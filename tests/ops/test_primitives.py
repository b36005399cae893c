import functools
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType

import tessella as ts
from tessella.testing import assert_same_bits

from support import normal, only_op, shaped

X, GAMMA = normal(256, 72), normal(72, seed=1)


def gradients(norm):
    return jax.grad(lambda x, gamma: jnp.sin(norm(x, gamma)).sum(), (0, 1))


class PrimitiveTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda x, g: ts.layer_norm(x, g, g), ts.layer_norm_p),
        (lambda x, g: ts.residual_layer_norm(x, x, g, g, gate=g), ts.residual_layer_norm_p),
        (lambda x, g: ts.cycle_count(x, g), ts.cycle_count_p),
    )
    def test_is_one_pure_equation(self, fn, primitive):
        jaxpr = jax.make_jaxpr(fn)(X, GAMMA)
        self.assertEqual([eqn.primitive for eqn in jaxpr.eqns], [primitive])
        self.assertEmpty(jaxpr.effects)

    def test_only_the_interpreter_calls_the_host(self):
        def text(**options):
            norm = functools.partial(ts.layer_norm, **options)
            return jax.jit(ts.measure(gradients(norm))).lower(X, GAMMA).as_text()

        self.assertNotIn("custom_call", text())
        self.assertIn("callback", text(interpret=True))

    def test_a_dead_kernel_is_removed(self):
        self.assertNotIn("tessella", jax.jit(lambda x: (ts.layer_norm(x), x)[1]).lower(X).as_text())

    def test_program_size_follows_neither_rows_nor_columns(self):
        def lines(*shape):
            return jax.jit(ts.layer_norm).lower(shaped(*shape)).as_text().count("\n")

        self.assertLen({lines(32, 4096), lines(65536, 4096), lines(32, 65536)}, 1)

    def test_works_with_jit_disabled(self):
        with jax.disable_jit():
            y, t = ts.measure(ts.layer_norm)(X)
            assert_same_bits(ts.layer_norm(X), y)
        self.assertEqual(ts.elapsed(t).max(), only_op(ts.layer_norm, X).cycles)

    def test_export_keeps_bits_and_cycles(self):
        exported = jax.export.export(jax.jit(ts.layer_norm))(X)
        assert_same_bits(exported.call(X), ts.layer_norm(X))
        self.assertEqual(only_op(exported.call, X), only_op(ts.layer_norm, X))

    def test_export_with_a_symbolic_batch(self):
        fn = jax.jit(gradients(ts.layer_norm))
        rows = jax.export.symbolic_shape("rows, 72")
        exported = jax.export.export(fn)(shaped(*rows), GAMMA)
        assert_same_bits(exported.call(X[:50], GAMMA), fn(X[:50], GAMMA))
        with self.assertRaisesRegex(ts.ClockError, "symbolic"):
            ts.profile(exported.call)(X, GAMMA)

    def test_no_private_jax_module_is_used(self):
        sources = list(pathlib.Path(ts.__file__).parent.rglob("*.py"))
        self.assertNotEmpty(sources)
        self.assertEmpty([path for path in sources if "jax._src" in path.read_text()])


class MeshTest(parameterized.TestCase):
    def mesh(self, kind=AxisType.Auto):
        return jax.make_mesh((4,), ("d",), axis_types=(kind,))

    def test_shard_map_sums_gammas_gradient_over_devices(self):
        specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
        norm = jax.shard_map(ts.layer_norm, mesh=self.mesh(), **specs)
        got, wanted = (jax.jit(gradients(f))(X, GAMMA) for f in (norm, ts.reference.layer_norm))
        chex.assert_trees_all_close(got, wanted, atol=1e-4)

    @parameterized.product(kind=(AxisType.Auto, AxisType.Explicit), spec=(("d",), (None, "d")))
    def test_sharded_jit_has_the_same_bits(self, kind, spec):
        expected = ts.layer_norm(X, GAMMA), jax.jit(gradients(ts.layer_norm))(X, GAMMA)
        with jax.set_mesh(self.mesh(kind)):
            x, gamma = jax.device_put((X, GAMMA), (jax.P(*spec), jax.P()))
            got = ts.layer_norm(x, gamma), jax.jit(gradients(ts.layer_norm))(x, gamma)
            mapped = jax.vmap(ts.layer_norm, (0, None))(x, gamma)
        assert_same_bits(got, expected)
        assert_same_bits(mapped, expected[0])

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_sharded_rows_need_no_collective(self, kind):
        x = jax.device_put(normal(256, 1024), jax.NamedSharding(self.mesh(kind), jax.P("d")))
        text = jax.jit(ts.layer_norm).lower(x).compile().as_text()
        self.assertNotRegex(text, "all-gather|all-reduce|collective-permute")

    def test_explicit_axes_price_the_shard(self):
        expected = only_op(ts.layer_norm, X[:64])
        with jax.set_mesh(self.mesh(AxisType.Explicit)):
            x = jax.device_put(X, jax.P("d"))
            self.assertEqual(only_op(ts.layer_norm, x), expected)
            self.assertEqual(ts.elapsed(ts.measure(ts.layer_norm)(x)[1]).max(), expected.cycles)

    @parameterized.parameters(
        (AxisType.Auto, ("d",), "shard_map or explicit"),
        (AxisType.Explicit, (None, "d"), "collective"),
    )
    def test_an_unknown_shard_has_no_count(self, kind, spec, message):
        x = jax.device_put(X, jax.NamedSharding(self.mesh(kind), jax.P(*spec)))
        for count in (ts.measure, ts.profile):
            with self.assertRaisesRegex(ts.ClockError, message):
                count(ts.layer_norm)(x)

    def test_the_reference_counter_reads_zero(self):
        x, t = ts.reference.cycle_count(ts.tile_put_sharded(X[:2], (3, 4)))
        ts.testing.assert_placement((x, t), (3, 4))
        np.testing.assert_array_equal(ts.elapsed(t), [0, 0])
