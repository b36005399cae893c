import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.core import _tags
from tessella.core._timing import timing
from tessella.testing import assert_same_bits

from support import normal, only_op, shaped, sharded

pytestmark = pytest.mark.both_jax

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

        with ts.cpu_backend("xla"):
            self.assertNotIn("custom_call", text())
        with ts.cpu_backend("native"):
            self.assertEqual(re.findall(r"custom_call @(\w+)", text()), ["tessella_rows"] * 2)
        self.assertIn("callback", text(interpret=True))

    def test_a_dead_kernel_is_removed(self):
        self.assertNotIn("tessella", jax.jit(lambda x: (ts.layer_norm(x), x)[1]).lower(X).as_text())

    def test_program_size_follows_neither_rows_nor_columns(self):
        def lines(*shape):
            return jax.jit(ts.layer_norm).lower(shaped(*shape)).as_text().count("\n")

        with ts.cpu_backend("xla"):
            self.assertLen({lines(128, 4096), lines(65536, 4096), lines(32, 65536)}, 1)
            self.assertEqual(lines(32, 4096), lines(2, 65536))  # which are summed on one thread
        with ts.cpu_backend("native"):
            self.assertLen({lines(4096, 4096), lines(65536, 4096), lines(256, 65536)}, 1)
            self.assertEqual(lines(32, 4096), lines(2, 65536))  # which are dispatched in line

    def test_works_with_jit_disabled(self):
        with jax.disable_jit():
            y, t = ts.measure(ts.layer_norm)(X)
            assert_same_bits(ts.layer_norm(X), y)
        self.assertEqual(ts.elapsed(t).max(), only_op(ts.layer_norm, X).cycles)

    def test_export_keeps_bits_and_cycles(self):
        exported = jax.export.export(jax.jit(ts.layer_norm))(X)
        assert_same_bits(exported.call(X), ts.layer_norm(X))
        self.assertEqual(only_op(exported.call, X), only_op(ts.layer_norm, X))

    @pytest.mark.extended
    def test_export_with_a_symbolic_batch(self):
        fn = jax.jit(gradients(ts.layer_norm))
        rows = jax.export.symbolic_shape("rows, 72")
        exported = jax.export.export(fn)(shaped(*rows), GAMMA)
        assert_same_bits(exported.call(X[:50], GAMMA), fn(X[:50], GAMMA))
        with self.assertRaisesRegex(ts.ClockError, "symbolic"):
            ts.profile(exported.call)(X, GAMMA)

    def test_export_keeps_layouts_and_options(self):
        def fn(x):
            placed = ts.grid_put(
                ts.grid_put(x, ts.L1_MEMORY_CONFIG), sharded(X.shape, "block", 3, 2)
            )
            return ts.rms_norm(placed, transpose_out=True, lean=False).array

        exported = jax.export.export(jax.jit(fn))(shaped(*X.shape))
        self.assertEqual(ts.profile(exported.call)(X).ops, ts.profile(fn)(X).ops)

    def test_a_description_in_format_1_is_read(self):
        stored = (
            '["norm",{"mode":"forward","results":[["y","float32"]],"group_axes":0,"tiles":null,'
            '"tile_axis":0,"eps":1e-05,"strategy":"rows","device":["p150",[11,10]],'
            '"operands":[["x","float32"]],"shape":[256,72]}]'
        )
        cycles = only_op(ts.layer_norm, X, strategy="rows").cycles
        self.assertEqual(timing(_tags.decode(stored, 1)).cycles, cycles)
        with self.assertRaisesRegex(ts.ClockError, f"format {_tags.VERSION + 1}.*upgrade"):
            _tags.decode(stored, _tags.VERSION + 1)

    def test_no_private_jax_module_is_used(self):
        sources = list(pathlib.Path(ts.__file__).parent.rglob("*.py"))
        self.assertNotEmpty(sources)
        self.assertEmpty([path for path in sources if "jax._src" in path.read_text()])

    def test_the_reference_counter_reads_zero(self):
        x, t = ts.reference.cycle_count(ts.tile_put_sharded(X[:2], (3, 4)))
        ts.testing.assert_placement((x, t), (3, 4))
        np.testing.assert_array_equal(ts.elapsed(t), [0, 0])
