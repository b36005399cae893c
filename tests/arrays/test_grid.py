import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.core._tensor import home_of
from tessella.core.programs._layout import SOURCE, TARGET
from tessella.ops.reshard._op import Reshard
from tessella.sim._engine import execute_program
from tessella.sim._storage import Storage
from tessella.testing import assert_same_bits

from support import STRATEGIES, normal, only_op, pulled_back, shaped, sharded

X, GAMMA = normal(2, 45, 150), normal(150, seed=1)
BY_COLUMN = ts.ShardOrientation.COL_MAJOR
CONFIGS = {
    "dram": ts.DRAM_MEMORY_CONFIG,
    "l1": ts.L1_MEMORY_CONFIG,
    "height": sharded(X.shape, "height", 2),
    "width": sharded(X.shape, "width", 2, 2),
    "block": sharded(X.shape, "block", 2, 2),
    "block by column": sharded(X.shape, "block", 3, 2, BY_COLUMN),
}


def rectangle(x0, y0, x1, y1):
    return ts.CoreRange(ts.CoreCoord(x0, y0), ts.CoreCoord(x1, y1))


def config_of(layout, grid, shape):
    layout = ts.TensorMemoryLayout[f"{layout}_SHARDED"]
    return ts.MemoryConfig(layout, ts.BufferType.L1, ts.ShardSpec(grid, shape))


class ConfigTest(parameterized.TestCase):
    def test_it_has_ttnns_shape(self):
        grid = ts.CoreRangeSet({rectangle(0, 0, 7, 1), rectangle(0, 2, 3, 2)})
        spec = config_of("WIDTH", grid, [32, 64]).shard_spec
        self.assertEqual((spec.grid.num_cores(), spec.num_cores()), (20, 20))
        self.assertTrue(
            spec.shape == [32, 64] and spec.shape == (32, 64) and spec.shape != [32, 32]
        )
        self.assertEqual(spec.grid.bounding_box().grid_size(), ts.CoreCoord(8, 3))
        self.assertEqual(hash(spec), hash(ts.ShardSpec(grid, (32, 64))))
        self.assertEqual(ts.MemoryConfig(), ts.DRAM_MEMORY_CONFIG)
        self.assertFalse(ts.L1_MEMORY_CONFIG.is_sharded())

    @parameterized.parameters(
        ("height", [64, 160], (0, 1)),
        ("width", [96, 64], (0, 1, 11, 12)),
        ("block", [64, 96], (0, 1, 11, 12)),
        ("block by column", [32, 96], (0, 11, 1, 12, 2, 13)),
    )
    def test_shards_and_their_cores(self, name, shape, tiles):
        self.assertEqual(CONFIGS[name].shard_spec.shape, shape)
        ts.testing.assert_placement(ts.grid_put(X, CONFIGS[name]), tiles, "p150")

    @parameterized.named_parameters(
        ("off_page", lambda: ts.ShardSpec(ts.CoreGrid(x=1, y=1), [32, 40]), r"\[32, 40\].*Round"),
        ("no_spec", lambda: ts.MemoryConfig(ts.TensorMemoryLayout.WIDTH_SHARDED), "a ShardSpec"),
        (
            "overlap",
            lambda: ts.CoreRangeSet([rectangle(0, 0, 2, 2), rectangle(2, 2, 3, 3)]),
            "overlaps",
        ),
        ("backwards", lambda: rectangle(2, 0, 1, 0), "no rectangle"),
        ("no_cores", lambda: ts.CoreGrid(x=0, y=1), "x must be >= 1"),
        (
            "tuple_grid",
            lambda: ts.create_sharded_memory_config((32, 32), (2, 2), "width"),
            "CoreGrid",
        ),
        ("strategy", lambda: sharded((32, 32), "diagonal", 1), "ShardStrategy.HEIGHT"),
        (
            "ragged_block",
            lambda: config_of(
                "BLOCK", ts.CoreRangeSet([rectangle(0, 0, 2, 0), rectangle(0, 1, 0, 1)]), [32, 32]
            ),
            "one rectangle",
        ),
    )
    def test_bad_config(self, make, message):
        with self.assertRaisesRegex(ValueError, message):
            make()


class GridPutTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (
            "uncovered",
            shaped(2, 45, 300),
            CONFIGS["width"],
            {},
            ts.PlacementError,
            "width 300.*256",
        ),
        (
            "off_chip",
            X,
            sharded(X.shape, "width", 9),
            {"device": "n150"},
            ts.PlacementError,
            "no core",
        ),
        (
            "shard_too_large",
            shaped(1024, 1024),
            sharded((1024, 1024), "height", 2),
            {},
            ts.TileMemoryError,
            "2,097,152 bytes on one core",
        ),
        ("l1_too_small", shaped(8192, 8192), CONFIGS["l1"], {}, ts.TileMemoryError, "on one core"),
        (
            "dram_too_small",
            shaped(2**20, 2**14),
            CONFIGS["dram"],
            {},
            ts.TileMemoryError,
            "in DRAM",
        ),
        ("ipu", X, CONFIGS["l1"], {"device": "bow"}, ts.UnsupportedError, "tile_put_sharded"),
        ("format", X, CONFIGS["l1"], {"data_format": "float16"}, ts.UnsupportedError, "bfloat16"),
    )
    def test_refused(self, x, config, options, error, message):
        with self.assertRaisesRegex(error, message):
            ts.grid_put(x, config, **options)

    def test_the_two_placed_types_do_not_mix(self):
        on_grid, on_tiles = ts.grid_put(X, CONFIGS["l1"]), ts.tile_put_sharded(X, (0, 1))
        for mixed in (
            lambda: ts.grid_put(on_tiles, CONFIGS["l1"]),
            lambda: ts.tile_put_sharded(on_grid, (0, 1)),
            lambda: ts.tile_put_replicated(on_grid, (0, 1)),
            lambda: ts.residual_rms_norm(on_grid, on_tiles),
            lambda: ts.residual_rms_norm(on_tiles, on_grid),
        ):
            self.assertRaises(ts.PlacementError, mixed)

    def test_data_format(self):
        placed = ts.grid_put(X, CONFIGS["l1"], jnp.bfloat16)
        assert_same_bits(placed.array, X.astype(jnp.bfloat16))
        assert_same_bits(
            ts.grid_put(placed, CONFIGS["dram"], "float32").array, placed.array.astype("float32")
        )

    def test_placing_is_free_and_resharding_is_not(self):
        def through(*names):
            return lambda x: functools.reduce(ts.grid_put, (CONFIGS[name] for name in names), x)

        self.assertEqual(ts.profile(through("width", "width"))(X).ops, ())
        from_dram, from_l1 = (only_op(through(name, "width"), X) for name in ("dram", "height"))
        self.assertEqual(
            (from_dram.name, from_dram.bound, from_l1.bound), ("reshard", "dram", "noc")
        )
        self.assertEqual(from_l1.num_tiles, 3)  # the fourth core is past the last shard
        step = functools.partial(pulled_back, through("height", "width"))
        self.assertEqual([op.num_tiles for op in ts.profile(step)(X).ops], [3, 2])
        self.assertGreater(
            only_op(jax.vmap(through("height", "width")), shaped(6, *X.shape)).cycles,
            2 * from_l1.cycles,
        )

    def test_a_reshard_delivers_its_bytes(self):
        device = ts.device("p150")
        homes = [home_of("x", config, device, X.shape, 0) for config in CONFIGS.values()]
        for source, target in itertools.permutations(homes, 2):
            request = Reshard(
                shape=X.shape, dtype="float32", source=source, target=target, device=device
            )
            storage = Storage({SOURCE: X.reshape(-1, 150)})
            execute_program(request.programs()[0], device, storage)
            assert_same_bits(storage.result(TARGET), X.reshape(-1, 150))


class NormTest(parameterized.TestCase):
    @parameterized.product(name=list(CONFIGS), strategy=STRATEGIES)
    def test_a_layout_is_kept_and_changes_no_bit(self, name, strategy):
        x = ts.grid_put(X, CONFIGS[name])
        residual, gamma = ts.grid_put(-X / 3, CONFIGS["block"]), ts.grid_put(GAMMA, CONFIGS["l1"])
        got = ts.residual_layer_norm(x, residual, gamma, strategy=strategy, interpret=True)
        expected = ts.residual_layer_norm(X, -X / 3, GAMMA)
        assert_same_bits(got, tuple(ts.grid_put(each, CONFIGS[name]) for each in expected))

    @pytest.mark.unoptimised
    @pytest.mark.extended
    def test_memory_config_says_where_the_results_go(self):
        x, config = ts.grid_put(X, CONFIGS["height"]), CONFIGS["width"]
        for ops, given in itertools.product((ts, ts.reference), (X, x)):
            for result in ops.residual_rms_norm(given, X, memory_config=config):
                self.assertEqual(result.memory_config, config)
        self.assertIsInstance(ts.layer_norm(X, memory_config=CONFIGS["dram"]), jax.Array)
        self.assertEqual(ts.layer_norm(x, transpose_out=True).memory_config, CONFIGS["dram"])
        with self.assertRaisesRegex(ts.PlacementError, r"y, of shape \(2, 150, 45\)"):
            ts.layer_norm(x, transpose_out=True, memory_config=config)

    def test_dram_costs_what_a_plain_array_does_and_l1_less(self):
        x = shaped(3520, 512)
        configs = CONFIGS["dram"], CONFIGS["l1"], sharded(x.shape, "height", 11, 10)
        of_rows = lambda x: only_op(ts.layer_norm, x, strategy="rows")
        dram, l1, height = (of_rows(ts.grid_put(x, config)) for config in configs)
        self.assertEqual(dram, of_rows(x))
        self.assertLess(height.cycles, l1.cycles)
        self.assertLess(l1.cycles, dram.cycles)
        self.assertNotIn("dram", height.critical_path)
        self.assertEqual(l1.peak_tile_bytes, dram.peak_tile_bytes + 2 * 16 * 4096)

    @pytest.mark.unoptimised
    def test_only_the_cores_with_shards_work_so_two_grids_overlap(self):
        grids = rectangle(0, 0, 2, 0), rectangle(4, 5, 6, 5)
        xs = [ts.grid_put(X, config_of("WIDTH", grid, [96, 64])) for grid in grids]
        report = ts.profile(lambda xs: [ts.layer_norm(x) for x in xs])(xs)
        self.assertEqual([list(op.tile_cycles) for op in report.ops], [[0, 1, 2], [59, 60, 61]])
        self.assertEqual(report.cycles, report.ops[0].cycles)
        _, count = jax.jit(lambda x: ts.cycle_count(ts.layer_norm(x)))(xs[1])
        self.assertEqual((count.tiles, ts.elapsed(count).max()), ((59, 60, 61), report.cycles))

    def test_launches_that_share_dram_do_not_overlap(self):
        cores = (rectangle(i, 0, i, 0) for i in range(4))
        xs = [ts.grid_put(X, config_of("HEIGHT", core, [96, 160])) for core in cores]
        for fn in (
            lambda x: ts.grid_put(x, CONFIGS["dram"]),
            lambda x: ts.layer_norm(x, memory_config=CONFIGS["l1"]),
            lambda x: ts.residual_layer_norm(x, X),
        ):
            report = ts.profile(lambda xs, fn=fn: [fn(x) for x in xs])(xs)
            self.assertGreater(report.cycles, sum(op.cycles for op in report.ops))

    @parameterized.parameters(*STRATEGIES)
    @pytest.mark.extended
    def test_a_transpose_moves_no_shard(self, strategy):
        """All 32 rows are in core 0's page, though the kernel pads each matrix to its own."""
        x = normal(8, 4, 64)
        placed = ts.grid_put(x, sharded(x.shape, "height", 8))
        norm = functools.partial(ts.layer_norm, transpose_out=True, strategy=strategy)
        self.assertEqual(list(only_op(norm, placed).tile_cycles), [0])
        assert_same_bits(norm(placed, interpret=True).array, ts.layer_norm(x).mT)

    @pytest.mark.extended
    def test_placement_survives_transformations(self):
        x = ts.grid_put(X, CONFIGS["block"])
        (dx,) = pulled_back(ts.layer_norm, x)[1]
        assert_same_bits(dx, ts.grid_put(pulled_back(ts.layer_norm, X)[1][0], CONFIGS["block"]))
        _, stacked = jax.lax.scan(lambda x, _: (ts.rms_norm(x), x), x, length=3)
        mapped = jax.vmap(functools.partial(ts.rms_norm, interpret=True))(stacked)
        assert_same_bits(mapped, ts.rms_norm(stacked))
        self.assertEqual(only_op(jax.vmap(ts.rms_norm), stacked), only_op(ts.rms_norm, stacked))

    @pytest.mark.both_jax
    def test_vmap_may_map_over_an_interleaved_arrays_axes_only(self):
        y = jax.vmap(ts.layer_norm)(ts.grid_put(X, CONFIGS["l1"]))
        assert_same_bits(y, ts.grid_put(ts.layer_norm(X), CONFIGS["l1"]))
        with self.assertRaisesRegex(ts.PlacementError, "cannot map over"):
            jax.vmap(ts.layer_norm)(ts.grid_put(X, CONFIGS["height"]))

    def test_an_empty_array(self):
        x = ts.grid_put(np.zeros((0, 150), "float32"), CONFIGS["width"])
        report = ts.profile(lambda x: ts.grid_put(ts.layer_norm(x), CONFIGS["l1"]))(x)
        self.assertEqual((ts.layer_norm(x).shape, report.ops), ((0, 150), ()))
