import jax
import numpy as np
from absl.testing import parameterized

import tessella as ts
from tessella.core.programs._layout import SOURCE, TARGET
from tessella.ops.move._op import Move
from tessella.sim._engine import execute_program
from tessella.sim._storage import Storage

from support import FAMILIES, STRATEGIES, normal, only_op, shaped

PAGE_BYTES = 4096


class TensixTest(parameterized.TestCase):
    def test_split_uses_88_cores_where_rows_uses_11_and_the_report_says_what_that_buys(self):
        args = shaped(352, 256), shaped(256), shaped(256)
        reports = [ts.profile(ts.layer_norm)(*args, strategy=s) for s in ("split", "rows")]
        split, rows = (report.ops[0] for report in reports)
        self.assertEqual((split.num_tiles, rows.num_tiles), (88, 11))
        self.assertLess(split.cycles, rows.cycles)
        self.assertLess(split.critical_path["compute"], rows.critical_path["compute"] / 2)
        self.assertEqual(set(split.critical_path) - set(rows.critical_path), {"noc", "sync"})
        self.assertRegex(str(reports[0]), r"noc \d+%, compute \d+%")

    def test_team_g_takes_every_gth_band(self):
        done = only_op(ts.layer_norm, shaped(32 * 14, 256), strategy="split").tile_cycles
        self.assertLen(done, 13 * 8)
        self.assertEqual([tile for tile in done if done[tile] > 1.5 * done[103]], [*range(8)])

    @parameterized.parameters((4096, 64), (8192, 86), (2**16, 108))
    def test_one_decode_row_spreads_over_the_grid(self, width, cores):
        args = shaped(1, width), shaped(width)
        op = only_op(ts.rms_norm, *args)
        self.assertEqual((op.strategy, op.num_tiles), ("split", cores))
        self.assertLess(op.cycles, only_op(ts.rms_norm, *args, strategy="stream").cycles / 2)

    def test_first_cores_take_the_extra_page_rows(self):
        self.assertEqual(only_op(ts.layer_norm, shaped(352, 256), strategy="rows").num_tiles, 11)
        done = only_op(ts.layer_norm, shaped(32 * 113, 64), strategy="rows").tile_cycles
        self.assertEqual([tile for tile in done if done[tile] > done[109]], [0, 1, 2])

    def test_stream_needs_no_more_memory_for_a_wider_row(self):
        narrow, wide = (
            only_op(ts.layer_norm, shaped(32, w), strategy="stream") for w in (512, 2**16)
        )
        self.assertEqual(narrow.peak_tile_bytes, wide.peak_tile_bytes)

    def test_unfused_takes_seven_to_eleven_launches(self):
        costs, x, row = ts.device("p150")._costs, shaped(32, 64), shaped(64)

        def launches(op, *args, **kwargs):
            cycles = only_op(op, *args, strategy="unfused", **kwargs).critical_path["launch"]
            count, spread = divmod(cycles + costs.launch_gap, costs.launch + costs.launch_gap)
            self.assertLessEqual(spread, 2 * count * costs.launch_spread)  # of its two cores
            return count

        self.assertEqual(launches(ts.layer_norm, x), 7)
        self.assertEqual(launches(ts.layer_norm, x, row, row), 9)
        self.assertEqual(launches(ts.residual_layer_norm, x, x, row, row, gate=row), 11)


class LibraryDesignTest(parameterized.TestCase):
    @parameterized.parameters(1, 4, 5, 8, 33)
    def test_rows_has_the_buffers_of_the_blackhole_kernel(self, wt):
        x, row = shaped(64, 32 * wt), shaped(32 * wt)
        plain = 2 * wt + 1 + 2 + 2 + wt + (2 * wt if wt <= 4 else wt)

        def pages(op, *args, **kwargs):
            found = only_op(op, *args, strategy="rows", lean=False, **kwargs)
            return found.peak_tile_bytes / PAGE_BYTES

        self.assertEqual(pages(ts.layer_norm, x), plain)
        self.assertEqual(pages(ts.layer_norm, x, row, row), plain + 2 * wt)
        self.assertEqual(pages(ts.residual_layer_norm, x, x, write_h=False), plain + 2 * wt)
        self.assertEqual(pages(ts.residual_layer_norm, x, x, gate=row), plain + 3 * wt + 2)

    @parameterized.parameters(1, 4, 8, 33)
    def test_split_has_the_buffers_of_the_blackhole_kernel(self, wt):
        x, row = shaped(64, 32 * wt), shaped(32 * wt)
        plain = 2 + (1 + 2 + 2) + 2 + 2 + (wt + 2 + 1)

        def pages(op, *args, **kwargs):
            found = only_op(op, *args, strategy="split", lean=False, **kwargs)
            return found.peak_tile_bytes / PAGE_BYTES

        self.assertEqual(pages(ts.layer_norm, x), plain)
        self.assertEqual(pages(ts.layer_norm, x, row, row), plain + 2)
        self.assertEqual(pages(ts.residual_layer_norm, x, x, gate=row), plain + 4 + 1 + 2)

    @parameterized.parameters(*STRATEGIES)
    def test_lean_and_sfpu_broadcast_change_only_their_own_part(self, strategy):
        def path(lean, sfpu_broadcast):
            options = {"strategy": strategy, "lean": lean, "sfpu_broadcast": sfpu_broadcast}
            return only_op(ts.layer_norm, shaped(352, 256), **options).critical_path

        wasteful, vector, best = path(False, False), path(False, True), path(True, True)
        self.assertGreater(vector["compute"], best["compute"])
        self.assertEqual(vector["broadcast"], best["broadcast"])
        self.assertLess(vector["broadcast"], wasteful["broadcast"] / 5)
        self.assertLess(sum(vector.values()), sum(wasteful.values()))
        self.assertLess(sum(path(True, False).values()), sum(best.values()))


class BothFamiliesTest(parameterized.TestCase):
    @parameterized.parameters(*FAMILIES)
    def test_leaving_h_unwritten_saves_memory_and_time(self, device):
        x = shaped(7040, 256)
        written, skipped = (
            only_op(ts.residual_layer_norm, x, x, write_h=flag, strategy="rows", device=device)
            for flag in (True, False)
        )
        self.assertLess(skipped.cycles, written.cycles)
        self.assertLess(skipped.peak_tile_bytes, written.peak_tile_bytes)

    @parameterized.parameters(*FAMILIES)
    def test_backward_computes_only_the_gradients_asked_for(self, device):
        def cycles(argnums):
            gradient = jax.grad(lambda *args: ts.layer_norm(*args).sum(), argnums)
            return only_op(
                gradient, shaped(64, 256), shaped(256), shaped(256), device=device
            ).cycles

        self.assertLess(cycles(2), cycles(0))
        self.assertLess(cycles(0), cycles((0, 1, 2)))

    def test_an_ipu_splits_a_row_through_the_exchange(self):
        split, rows = (
            only_op(ts.layer_norm, shaped(1, 8192), strategy=s, device="bow")
            for s in ("split", "rows")
        )
        self.assertEqual((split.num_tiles, rows.num_tiles), (171, 1))
        self.assertLess(split.cycles, rows.cycles)
        self.assertGreaterEqual(split.critical_path["exchange"], 2 * 8192)  # two sums of words

    @parameterized.parameters(*FAMILIES)
    def test_rms_norm_saves_a_pass(self, device):
        rms, layer = (
            only_op(op, shaped(352, 256), device=device) for op in (ts.rms_norm, ts.layer_norm)
        )
        self.assertLess(rms.cycles, 0.8 * layer.cycles)

    @parameterized.product(device=FAMILIES, pattern=("shards", "broadcast", "gather"))
    def test_a_move_delivers_its_bytes(self, device, pattern):
        sources, targets = (4, 0, 4), ((9, 4, 9) if pattern == "shards" else (7, 4))
        request = Move(
            pattern=pattern,
            shape=(5, 40),
            dtype="float32",
            element_bytes=4,
            sources=sources,
            targets=targets,
            device=ts.device(device),
        )
        pieces = len(targets) if pattern == "gather" else 1
        sent = normal(len(sources), pieces, 5, 40).view(np.uint32)
        storage = Storage({SOURCE: sent.reshape(-1, 40)})
        execute_program(request.programs()[0], request.device, storage)
        expected = {
            "shards": sent,
            "broadcast": np.stack([sent] * 2),
            "gather": sent.swapaxes(0, 1),
        }
        np.testing.assert_array_equal(storage.result(TARGET), expected[pattern].reshape(-1, 40))
