import functools

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella import testing

from support import normal

pytestmark = pytest.mark.unoptimised

X = normal(2, 4, 64)


class AssertionTest(parameterized.TestCase):
    def test_close_to_reference(self):
        testing.assert_close_to_reference(jax.jit(ts.layer_norm), X)
        testing.assert_close_to_reference(ts.residual_layer_norm, X, X, write_h=False)
        off = functools.partial(ts.layer_norm, eps=1e-3)
        with self.assertRaisesRegex(AssertionError, "differs from the reference"):
            testing.assert_close_to_reference(off, X, reference=ts.reference.layer_norm)
        with self.assertRaisesRegex(ValueError, "reference="):
            testing.assert_close_to_reference(off, X)

    def test_pcc_is_pearsons_for_each_array(self):
        noisy = X + normal(2, 4, 64, seed=1) / 8
        pcc = np.corrcoef(X.ravel(), noisy.ravel())[0, 1]
        testing.assert_pcc(ts.grid_put(noisy, ts.DRAM_MEMORY_CONFIG), X, pcc - 1e-6)
        with self.assertRaisesRegex(AssertionError, rf"\['y'\] has a PCC of {pcc:.6f}"):
            testing.assert_pcc({"x": X * 1e6, "y": noisy}, {"x": X * 1e6, "y": X}, pcc + 1e-6)

    def test_pcc_fails_where_there_is_nothing_to_correlate(self):
        holed, ones = np.float32([1, 2, np.nan]), np.ones(3)
        for same in (holed, ones, np.float32(2)):
            testing.assert_pcc(same, same, 1)
        for pair in ((holed, np.arange(3.0)), (ones, 2 * ones), (ones, ones[:, None]), ((), ())):
            with self.assertRaises(AssertionError):
                testing.assert_pcc(*pair)

    def test_same_bits_tells_zeros_apart_and_accepts_nan(self):
        testing.assert_same_bits(np.float32([np.nan]), np.float32([np.nan]))
        with self.assertRaisesRegex(AssertionError, r"1 of 2.*\['y'\].*\(1,\).*0x80000000"):
            testing.assert_same_bits({"y": np.float32([1, 0])}, {"y": np.float32([1, -0.0])})

    @parameterized.named_parameters(
        ("one_ulp", lambda: np.nextafter(X, np.float32(9))),
        ("dtype", lambda: X.view(np.int32)),
        ("shape", lambda: X.ravel()),
        ("placement", lambda: ts.tile_put_sharded(X, (0, 1))),
    )
    def test_same_bits_fails(self, other):
        with self.assertRaises(AssertionError):
            testing.assert_same_bits(X, X, other())

    def test_placement(self):
        placed = ts.tile_put_sharded(X, (3, 1), "bow")
        testing.assert_placement([placed], [3, 1], "BOW")
        for tree, tiles, device in (
            (placed, (1, 3), None),
            (placed, (3, 1), "p150"),
            ([placed, X], (3, 1), None),
            (None, (3, 1), None),
        ):
            with self.assertRaises(AssertionError):
                testing.assert_placement(tree, tiles, device)

    def test_cycle_budget_reads_the_high_word(self):
        with self.assertRaisesRegex(AssertionError, "4,294,967,301"):
            testing.assert_cycle_budget(np.uint32([[5, 1]]), 10)

    def test_cycle_budget(self):
        report, t = ts.profile(ts.layer_norm)(X), ts.measure(ts.layer_norm)(X)[1]
        for count in (report, report.ops[0], t, ts.elapsed(t)):
            testing.assert_cycle_budget(count, report.cycles)
            with self.assertRaisesRegex(AssertionError, f"{report.cycles:,} cycles is over"):
                testing.assert_cycle_budget(count, report.cycles - 1)

    def test_cycle_budget_fails_if_no_kernel_ran(self):
        for count in (ts.profile(jax.nn.softmax)(X), ts.measure(jax.nn.softmax)(X)[1]):
            with self.assertRaisesRegex(AssertionError, "no kernel ran.*offload"):
                testing.assert_cycle_budget(count, max_cycles=1)
