import functools

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from jax import lax

import tessella as ts

from support import normal, only_op, shaped

pytestmark = [pytest.mark.both_jax, pytest.mark.unoptimised]

X = normal(64, 64)


def repeated(x, n):
    return lax.fori_loop(0, n, lambda i, c: ts.layer_norm(c), x)


class ProfileTest(parameterized.TestCase):
    def test_report_and_table(self):
        def model(x):
            return ts.residual_layer_norm(x, repeated(x, 3) @ x)

        report = ts.profile(model, "n150")(shaped(64, 64))
        self.assertEqual(
            [op.name for op in report.ops], ["layer_norm"] * 3 + ["residual_layer_norm"]
        )
        self.assertEqual(report.cycles, sum(op.cycles for op in report.ops) + 3 * 625)
        self.assertAlmostEqual(report.seconds * 1e9, report.cycles)
        self.assertIn("dot_general", report.host_ops)
        first = report.ops[0]
        self.assertRegex(
            str(report),
            rf"layer_norm +64x64 +float32 +{first.strategy} +3 +2 +{first.cycles:,} +"
            rf"{first.peak_tile_bytes:,} +{first.bound} +extrapolated",
        )

    def test_shapes_alone_allocate_nothing(self):
        op = only_op(ts.layer_norm, shaped(2**20, 2048))
        self.assertEqual((op.num_tiles, op.bound), (110, "dram"))

    def test_no_kernels(self):
        report = ts.profile(jnp.tanh)(X)
        self.assertEqual((report.cycles, report.ops, report.host_ops), (0, (), ("tanh",)))

    def test_python_numbers_are_static(self):
        self.assertLen(ts.profile(repeated)(shaped(64, 64), 4).ops, 4)
        branch = lambda x, flag: lax.cond(flag, ts.layer_norm, jnp.sin, x)
        counts = [len(ts.profile(branch)(shaped(64, 64), flag).ops) for flag in (False, True)]
        self.assertEqual(counts, [0, 1])

    def test_fixed_control_flow_under_explicit_mesh_axes(self):
        def model(x):
            x = lax.map(ts.layer_norm, jnp.stack([repeated(x, 3)] * 2))[0]
            return lax.switch(7, [jnp.sin, ts.layer_norm], x)

        with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)):
            x = jax.ShapeDtypeStruct((64, 64), jnp.float32, sharding=jax.P("a"))
            self.assertEqual([op.shape for op in ts.profile(model)(x).ops], [(32, 64)] * 6)

    def test_data_dependent_flow_needs_real_arrays(self):
        fixed = ts.profile(repeated)(X, 4)
        run = ts.profile(repeated)(X, jnp.int32(4))
        self.assertEqual((run.cycles, run.ops), (fixed.cycles, fixed.ops))
        with self.assertRaisesRegex(ts.ClockError, "from shapes alone"):
            ts.profile(repeated)(X, shaped(dtype="int32"))

    def test_leaves_out_counter_reads(self):
        reading = lambda x: ts.cycle_count(ts.layer_norm(ts.cycle_count(x, sync=True)[0]))
        for fn in (reading, jax.jit(reading)):
            self.assertEqual(ts.profile(fn)(X).cycles, only_op(ts.layer_norm, X).cycles)

    def test_counter_reads_around_data_dependent_flow(self):
        reading = jax.jit(lambda x, n: ts.cycle_count(repeated(ts.cycle_count(x)[0], n)))
        self.assertEqual(
            ts.profile(reading)(X, jnp.int32(2)).cycles, ts.profile(repeated)(X, 2).cycles
        )

    def test_device_comes_from_the_kernels_unless_given(self):
        on_bow = functools.partial(ts.layer_norm, device="bow")
        self.assertEqual(ts.profile(on_bow)(X).device.name, "bow")
        with self.assertRaisesRegex(ts.ClockError, "bow.*p150"):
            ts.profile(on_bow, "p150")(X)
        with self.assertRaisesRegex(ts.ClockError, "p150.*bow"):
            ts.profile(lambda x: ts.layer_norm(on_bow(x)))(X)

    def test_refuses_more_launches_than_it_can_list(self):
        with self.assertRaisesRegex(ts.ClockError, "there are 2,000,000,000; profile a loop's"):
            ts.profile(repeated)(X, 2 * 10**9)

    def test_takes_a_function(self):
        with self.assertRaisesRegex(ValueError, r"profile\(fn\)"):
            ts.profile(X)
