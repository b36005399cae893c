from absl.testing import parameterized

import tessella as ts
from tessella import planning
from tessella.planning import TensorGroup
from tessella.planning._rules import even_shard_grid

from support import only_op, shaped


class RuleTest(parameterized.TestCase):
    def test_padded_vocabulary(self):
        self.assertEqual(planning.compute_padded_vocab_size(32001, 2), 32064)
        self.assertEqual(planning.compute_padded_vocab_size(32000, 2), 32000)
        self.assertEqual(planning.compute_galaxy_padded_vocab_size(128256, 32), 131072)
        self.assertEqual(planning.compute_galaxy_padded_vocab_size(151936, 32), 152576)

    @parameterized.parameters((1280, 20), (3584, 28), (8192, 32), (32 * 37, 1), (4544, 2), (32, 1))
    def test_width_shard_cores(self, width, cores):
        self.assertEqual(planning.compute_galaxy_width_shard_cores(width), cores)

    @parameterized.parameters(
        (28672, (7, 4), 32),
        (32768, (8, 4), 32),
        (20480, (5, 4), 32),
        (12288, (6, 2), 32),
        (24576, (8, 3), 32),
        (57344, (7, 4), 64),
    )
    def test_ff1_config(self, hidden, grid, width):
        with self.assertNoLogs(level="WARNING"):
            config = planning.create_galaxy_ff1_out_reduce_scatter_memcfg(hidden, 8, 4)
        self.assertEqual(config.memory_layout, ts.TensorMemoryLayout.WIDTH_SHARDED)
        self.assertEqual(config.shard_spec.grid.bounding_box().grid_size(), ts.CoreCoord(*grid))
        self.assertEqual(config.shard_spec.grid.num_cores(), grid[0] * grid[1])
        self.assertEqual(config.shard_spec.shape, [32, width])

    @parameterized.parameters((14336, 32), (18944, 32), (29568, 64))
    def test_ff1_config_without_a_known_grid_warns(self, hidden, width):
        with self.assertLogs(level="WARNING"):
            spec = planning.create_galaxy_ff1_out_reduce_scatter_memcfg(hidden, 8, 4).shard_spec
        self.assertEqual((spec.grid.num_cores(), spec.shape), (28, [32, width]))

    @parameterized.parameters(
        (32064, 1, True), (131072, 4, False), (128256, 2, True), (0, 2, False), (3, 4, False)
    )
    def test_sampling_padding(self, vocabulary, splits, pads):
        self.assertIs(
            planning.should_pad_sampling_logits_to_power_of_2("any", vocabulary, splits), pads
        )

    @parameterized.parameters(
        ("Llama-3.1-8B", "P150", TensorGroup.FF1_FF3, 14336, 2),
        ("meta-llama/Llama-3.1-8B-Instruct", ts.device("p150"), TensorGroup.WO, 4096, 2),
        ("Llama-3.1-8B", "P150", TensorGroup.FF2, 14400, 1),
        ("Llama-3.1-8B", "P150", TensorGroup.KV_CACHE, 14336, 1),
        ("Llama-3.1-8B", "P100", TensorGroup.WQKV, 14336, 1),
        ("Llama-3.1-8B", "P300", TensorGroup.WQKV, 14336, 1),
        ("Llama-3.1-70B", "P150", TensorGroup.WQKV, 14336, 1),
    )
    def test_dram_readers(self, model, board, group, n, readers):
        self.assertEqual(planning.dram_sharded_matmul_num_workers(model, board, group, n), readers)

    @parameterized.parameters((4096, 4, 8), (3072, 4, 8), (3584, 4, 7), (4544, 1, 2))
    def test_even_shard_grid(self, width, rows, columns):
        self.assertEqual(even_shard_grid(width // 32, (8, 8)), ts.CoreGrid(x=columns, y=rows))

    @parameterized.parameters(
        (planning.compute_padded_vocab_size, (32000, 0), "num_devices must be >= 1"),
        (planning.compute_galaxy_padded_vocab_size, (32000, -1), "num_devices must be >= 1"),
        (planning.compute_padded_vocab_size, (3.5, 1), "vocab_size must be a fixed integer"),
        (planning.compute_galaxy_width_shard_cores, (0,), "positive multiple"),
        (planning.compute_galaxy_width_shard_cores, (100,), "positive multiple"),
        (
            planning.should_pad_sampling_logits_to_power_of_2,
            ("", 64, 0),
            "sampling_splits must be >= 1",
        ),
        (planning.dram_sharded_matmul_num_workers, ("", "P150", "q", 64), "TensorGroup.WQKV"),
    )
    def test_errors(self, rule, args, message):
        with self.assertRaisesRegex(ValueError, message):
            rule(*args)


class RankingTest(parameterized.TestCase):
    def test_width_4544_beats_the_two_cores_of_the_even_shard_rule(self):
        ranked = planning.rank_layouts((32, 4544), "bfloat16", device="n150")
        (rule,) = (layout for layout in ranked if layout.is_even_shard_rule)
        self.assertEqual(rule.num_tiles, 2)
        self.assertGreater(ranked[0].num_tiles, 32)
        self.assertLess(ranked[0].cycles, rule.cycles / 2)

    @parameterized.parameters("n150", "bow")
    def test_each_figure_is_that_of_profile(self, device):
        x, gamma = shaped(64, 96), shaped(96)
        ranked = planning.rank_layouts(x.shape, op="residual_rms_norm", device=device)
        self.assertEqual([each.cycles for each in ranked], sorted(each.cycles for each in ranked))
        for layout in ranked:
            config = layout.memory_config
            placed = ts.grid_put(x, config, device=device) if config else x
            op = only_op(
                ts.residual_rms_norm, placed, placed, gamma, strategy=layout.strategy, device=device
            )
            for field in ("cycles", "num_tiles", "peak_tile_bytes", "bound"):
                self.assertEqual(getattr(layout, field), getattr(op, field))
        kinds = {each.memory_config and each.memory_config.memory_layout for each in ranked}
        self.assertEqual(kinds, set(ts.TensorMemoryLayout) if device == "n150" else {None})
