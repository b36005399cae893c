import itertools

import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.core._timing import timing
from tessella.core.programs._layout import SOURCE, TARGET
from tessella.ops.collective._op import Collective
from tessella.ops.collective._programs import collective_programs
from tessella.sim._engine import execute_program, time_program
from tessella.sim._storage import Storage

from support import normal

NAMES = ("all_gather", "reduce_scatter", "all_reduce", "permute", "all_to_all")


def request(name, shape, chips, device, dtype="float32", **routing):
    return Collective(
        name=name,
        shape=shape,
        dtype=dtype,
        axis=len(shape) - 1,
        chips=chips,
        device=ts.device(device),
        **routing,
    )


class CollectiveTest(parameterized.TestCase):
    @parameterized.parameters(
        *itertools.product(NAMES, (2, 5), ("n300", "bow")),
        *itertools.product((*NAMES[:3], "all_to_all"), (4, 5), ["n300"], [True]),
        ("all_reduce", 8, "n300", True),
    )
    def test_the_whole_line_or_ring_computes_the_result(self, name, chips, device, is_ring=False):
        piece = (32, 32 * 43) if device == "n300" else (1, 7)
        pieces = chips if "reduce" in name or name == "all_to_all" else 1
        asked = request(name, (piece[0], piece[1] * pieces), chips, device, is_ring=is_ring)
        sent = np.round(normal(chips, pieces, *piece) * 100)  # whole numbers add exactly
        storage = Storage({SOURCE: sent.reshape(-1, piece[1])})
        for program in collective_programs(asked, simulated=chips):
            execute_program(program, asked.device, storage)
        expected = {
            "all_gather": np.stack([sent] * chips),
            "reduce_scatter": sent.sum(0),
            "all_reduce": np.stack([sent.sum(0)] * chips),
            "permute": np.roll(sent, 1, 0),
            "all_to_all": sent.swapaxes(0, 1),
        }
        np.testing.assert_array_equal(storage.result(TARGET), expected[name].reshape(-1, piece[1]))

    @parameterized.product(name=NAMES, device=("galaxy", "gc2"))
    @pytest.mark.extended
    def test_shortcuts_give_the_full_runs_counts(self, name, device):
        asked = request(
            name, (32 * 3, 32 * 8 * 61) if device == "galaxy" else (3, 8 * 500), 8, device
        )
        for program in collective_programs(asked):
            quick, full = (time_program(program, asked.device, shortcuts=s) for s in (True, False))
            self.assertEqual(quick.finish, full.finish)

    @parameterized.parameters(
        ("n300", 2, 12.5e9), ("galaxy", 8, 50e9), ("gc2", 16, 27.7e9), ("bow", 64, 31.25e9)
    )
    def test_a_large_all_gather_is_held_to_its_links(self, device, chips, bytes_a_second):
        asked = request("all_gather", (1024, 1024), chips, device)
        timed = timing(asked)
        achieved = (chips - 1) * 2**22 / timed.cycles * asked.device.clock_hz
        self.assertBetween(achieved / bytes_a_second, 0.7, 1)
        self.assertEqual(timed.bound, "link")

    def test_a_ring_uses_its_links_both_ways(self):
        line, ring = (
            timing(request("all_gather", (1024, 1024), 8, "n300", is_ring=each)).cycles
            for each in (False, True)
        )
        self.assertBetween(ring / line, 0.5, 0.6)

    def test_a_small_one_pays_the_latency_of_each_hop(self):
        two, eight = (timing(request("all_gather", (32, 32), n, "galaxy")).cycles for n in (2, 8))
        self.assertBetween((eight - two) / 6, 650, 3 * 650)

    @parameterized.parameters(
        ("all_gather", 384, 271_919), ("all_gather", 576, 389_012),
        ("reduce_scatter", 1536, 264_037), ("reduce_scatter", 7168, 1_129_662),
    )  # fmt: skip
    def test_near_four_p150s(self, name, width, published):
        """Means of two traces in tenstorrent/tt-perf-report. A page's start was fitted to them."""
        workers = tuple(range(16))  # the traces have at least so many
        cycles = timing(request(name, (3200, width), 4, "p150", "bfloat16", workers=workers)).cycles
        self.assertAlmostEqual(cycles / published, 1, delta=0.11)

    @parameterized.parameters(("all_gather", 1024, 48_259), ("reduce_scatter", 4096, 66_043))
    def test_near_a_ring_of_four_p150s(self, name, width, published):
        """Of data/ops.csv's Llama, with 12 cores. The barrier was fitted to them."""
        routing = {"is_ring": True, "has_barrier": True, "workers": tuple(range(8))}
        cycles = timing(request(name, (256, width), 4, "p150", "bfloat16", **routing)).cycles
        self.assertAlmostEqual(cycles / published, 1, delta=0.11)

    @parameterized.parameters(
        ("t3k", 256, 30_810), ("n150", 256, 34_230), ("t3k", 1024, 34_680), ("n150", 1024, 42_280)
    )
    def test_near_a_ring_and_a_line_of_eight_wormholes(self, device, width, published):
        """Of tt-metal's pull request 41522. The barrier was fitted to them, but no hop was."""
        asked = request("reduce_scatter", (32, width), 8, device, "bfloat16").routed()
        self.assertAlmostEqual(timing(asked).cycles / published, 1, delta=0.11)

    @parameterized.parameters(("n150", 16), ("t3k", 8))
    def test_an_all_to_all_is_held_to_its_busiest_link(self, device, pieces):
        """Each of four chips sends four pieces to the other half, over one link or over two."""
        asked = request("all_to_all", (1024, 8 * 256), 8, device).routed()
        self.assertBetween(pieces * 2**20 / timing(asked).cycles / 12.5, 0.7, 1)

    def test_more_chips_than_any_system_has(self):
        with self.assertRaisesRegex(ts.UnsupportedError, "16 chips.*at most 8 of n300"):
            timing(request("all_gather", (32, 32), 16, "n300"))
