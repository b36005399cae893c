import dataclasses

import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.core._timing import programs_of
from tessella.ops.norm._op import Norm
from tessella.sim import _program as ir
from tessella.sim._engine import time_program

from support import FAMILIES, STRATEGIES, only_op, shaped, slow_except


def request(shape, device, mode, strategy):
    names = {
        "forward": ("x residual gate gamma beta", "h y"),
        "backward": ("x residual gate gamma dy", "dx dgate dgamma dbeta"),
    }
    operands, results = (tuple((n, "float32") for n in each.split()) for each in names[mode])
    return Norm(
        mode=mode,
        inputs=operands,
        outputs=results,
        shape=shape,
        group_axes=0,
        tiles=None,
        tile_axis=0,
        eps=1e-5,
        strategy=strategy,
        device=device,
    )


FEW_CORES = ts.device("p150", grid=(3, 2))
FEW_TILES = dataclasses.replace(ts.device("gc2"), num_tiles=12)


class ShortcutTest(parameterized.TestCase):
    @slow_except({"mode": "backward"}, {"strategy": "split"})
    @parameterized.product(
        [
            {"device": FEW_CORES, "shape": (32 * 87, 100)},
            {"device": FEW_CORES, "shape": (32 * 8, 4000)},
            {"device": ts.device("n150"), "shape": (32 * 70, 200)},
            {"device": ts.device("p100", grid=(6, 4)), "shape": (32 * 250, 40)},
            {"device": FEW_TILES, "shape": (500, 100)},
            {"device": FEW_TILES, "shape": (15, 9000)},
        ],
        strategy=STRATEGIES,
        mode=("forward", "backward"),
    )
    @pytest.mark.extended
    def test_shortcuts_give_the_full_runs_counts(self, device, shape, strategy, mode):
        for program in programs_of(request(shape, device, mode, strategy)).launches:
            quick = time_program(program, device)
            self.assertEqual(quick.finish, time_program(program, device, shortcuts=False).finish)
            self.assertEqual(sum(quick.path), quick.cycles)

    @parameterized.product(
        [
            {"small": (32 * 6 * 100, 256), "large": (32 * 6 * 10_000, 256), "strategy": "rows"},
            {"small": (32 * 6, 2**15), "large": (32 * 6, 2**21), "strategy": "stream"},
        ],
        mode=("forward", "backward"),
    )
    def test_effort_does_not_follow_size(self, small, large, strategy, mode):
        runs = [
            time_program(
                programs_of(request(shape, FEW_CORES, mode, strategy)).launches[0], FEW_CORES
            )
            for shape in (small, large)
        ]
        self.assertGreater(runs[1].cycles, 50 * runs[0].cycles)
        self.assertLess(runs[1].events, 2 * runs[0].events)

    @slow_except({"strategy": "stream"})
    @parameterized.product(strategy=STRATEGIES, mode=("forward", "backward"))
    @pytest.mark.extended
    def test_no_width_deadlocks_and_a_wider_row_takes_longer(self, strategy, mode):
        def cycles(pages):
            launches = programs_of(
                request((32 * 20, 32 * pages), FEW_CORES, mode, strategy)
            ).launches
            return sum(time_program(program, FEW_CORES).cycles for program in launches)

        counts = [cycles(pages) for pages in range(1, 20)]
        self.assertEqual(counts, sorted(set(counts)))


class CostTest(parameterized.TestCase):
    def dram_cycles(self, cores, pages, *, writes=False):
        buffer, tensor = (
            ir.Buffer("in", "float32", pages),
            ir.PagedArray("x", "float32", 1, 32, 2**20),
        )
        ends = ir.Window(tensor, 0, 0, 1, pages), ir.Span(buffer, 0, pages)
        threads = {"reader": [ir.Transfer(*ends), ir.Barrier()]}
        threads |= {"writer": [ir.Transfer(*ends[::-1]), ir.Barrier()]} if writes else {}
        cohort = ir.Cohort({n: {} for n in range(cores)}, [buffer], threads)
        device = ts.device("p150")
        return time_program(ir.Program((32, 32), [cohort]), device).cycles - device._costs.launch

    def test_one_core_is_held_to_its_link_and_many_to_the_banks(self):
        self.assertBetween(300 * 4096 / self.dram_cycles(1, 300), 55, 60.9)
        # The published range is for streams that read and write.
        gigabytes_a_second = 2 * 110 * 300 * 4096 / self.dram_cycles(110, 300, writes=True) * 1.35
        self.assertBetween(gigabytes_a_second, 340, 410)

    @parameterized.parameters(*FAMILIES)
    def test_fusion_wins(self, device):
        args = shaped(352, 256), shaped(256), shaped(256)
        rows, unfused = (
            only_op(ts.layer_norm, *args, strategy=s, device=device) for s in ("rows", "unfused")
        )
        self.assertGreater(unfused.cycles, 1.3 * rows.cycles)
        self.assertEqual(sum(unfused.critical_path.values()), unfused.cycles)
        if device == "p150":
            self.assertEqual((rows.bound, unfused.bound), ("compute", "dram"))

    @parameterized.parameters((1, 144, 2196), (1, 576, 4140), (1, 1152, 6732), (3, 1152, 19938))
    def test_ipu_rows_is_near_a_c600_kernel_with_the_same_passes(self, rows, width, published):
        """From osmarks/ipu-stack@2de6a24. The fixed cost of a row was fitted to these."""
        x, row = shaped(1, rows, width, dtype="float16"), shaped(width, dtype="float16")
        op = only_op(ts.layer_norm, ts.tile_put_sharded(x, (0,), "c600"), row, row, strategy="rows")
        self.assertAlmostEqual(op.cycles / published, 1, delta=0.02)

    def test_faster_dram_helps_only_what_dram_bounds(self):
        def cycles(shape, strategy, device):
            return only_op(ts.layer_norm, shaped(*shape), strategy=strategy, device=device).cycles

        seven_banks, eight = (cycles((7040, 512), "unfused", card) for card in ("p100", "p150"))
        self.assertAlmostEqual(seven_banks / eight, 8 / 7, delta=0.03)
        self.assertEqual(cycles((32, 128), "rows", "p100"), cycles((32, 128), "rows", "p150"))
