import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.testing import assert_placement, assert_same_bits

from support import FAMILIES, normal, only_op, shaped

TILES = (5, 1, 9)


class TransformationTest(chex.TestCase):
    def setUp(self):
        super().setUp()
        self.x = ts.tile_put_sharded(normal(3, 4, 40), TILES, "bow")

    @chex.all_variants(with_pmap=False)
    def test_survives_jit(self):
        y = self.variant(lambda x: ts.layer_norm(x))(self.x)
        assert_placement(y, TILES, "bow")
        self.assertLen(jax.tree.leaves(y), 1)
        assert_same_bits(y.array, ts.layer_norm(self.x.array, device="bow"))

    def test_survives_eval_shape(self):
        y = jax.eval_shape(ts.layer_norm, ts.tile_put_sharded(shaped(3, 4, 40), TILES))
        assert_placement(y, TILES, "p150")
        self.assertEqual(y.shape, (3, 4, 40))

    def test_vmap_adds_batch_axes(self):
        batch = normal(3, 3, 4, 40)
        placed = jax.vmap(lambda x: ts.tile_put_sharded(x, TILES))(batch)
        for y in (jax.vmap(ts.layer_norm)(placed), ts.layer_norm(placed)):
            assert_placement(y, TILES)
            assert_same_bits(y.array, ts.layer_norm(batch))
        self.assertEqual(only_op(ts.layer_norm, placed), only_op(jax.vmap(ts.layer_norm), placed))

    def test_survives_scan(self):
        last, every = jax.lax.scan(lambda x, _: (ts.layer_norm(x),) * 2, self.x, length=2)
        assert_placement((last, every), TILES, "bow")
        assert_same_bits(every.array[1], last.array)

    @pytest.mark.unoptimised
    @pytest.mark.extended
    def test_gradients_are_placed_and_train(self):
        gamma = ts.tile_put_replicated(normal(40), TILES, "bow")
        loss = lambda x, gamma: jnp.sin(ts.layer_norm(x, gamma).array).sum()
        grads = jax.grad(loss, (0, 1))(self.x, gamma)
        assert_placement(grads, TILES, "bow")
        optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.01, momentum=0.9))
        updates, _ = optimiser.update(grads[1], optimiser.init(gamma), gamma)
        self.assertLess(loss(self.x, optax.apply_updates(gamma, updates)), loss(self.x, gamma))

    @parameterized.named_parameters(
        ("vmap", jax.vmap(ts.layer_norm)),
        ("vmap_identity", jax.vmap(lambda x: x)),
        ("scan", lambda x: jax.lax.map(ts.layer_norm, x)),
    )
    @pytest.mark.both_jax
    def test_mapping_over_the_tile_axis_raises(self, mapped):
        with self.assertRaisesRegex(ts.PlacementError, "tile axis"):
            mapped(self.x)


@pytest.mark.unoptimised
class PutTest(parameterized.TestCase):
    def test_replicated_adds_the_tile_axis(self):
        placed = ts.tile_put_replicated(np.arange(4), np.array([0, 109]))
        self.assertEqual(placed.tiles, (0, 109))
        np.testing.assert_array_equal(placed, [range(4)] * 2)

    @parameterized.parameters(
        ((0, 110), "no tile 110.*0 to 109"),
        ((0, -1), "no tile -1"),
        ((0, 1, 2), r"shape \(2, 8\).*3 tiles"),
        ((0, 1.5), "integers"),
        (2, "sequence"),
        ((), "empty"),
    )
    def test_bad_tiles(self, tiles, message):
        with self.assertRaisesRegex(ts.PlacementError, message):
            ts.tile_put_sharded(normal(2, 8), tiles)

    @parameterized.parameters(*FAMILIES)
    def test_placement_decides_which_tiles_work(self, device):
        x = ts.tile_put_sharded(normal(3, 64, 64), (7, 2, 7), device)
        cycles = ts.elapsed(ts.measure(ts.layer_norm)(x)[1])
        self.assertEqual(np.flatnonzero(cycles).tolist(), [2, 7])
        self.assertGreater(cycles[7], 1.5 * cycles[2])

    @parameterized.parameters(*FAMILIES)
    def test_moving_costs_cycles_and_placing_does_not(self, device):
        def cycles(width, tiles):
            move = lambda x: ts.tile_put_sharded(ts.tile_put_sharded(x, (0, 1)), tiles)
            return ts.profile(move, device)(shaped(2, 32, width)).cycles

        self.assertEqual(cycles(256, (0, 1)), 0)
        self.assertGreater(cycles(256, (2, 3)), cycles(32, (2, 3)))
        self.assertGreater(cycles(32, (2, 3)), 0)
        self.assertGreater(cycles(256, (2, 2)), 1.3 * cycles(256, (2, 3)))

    def test_exchange_moves_four_bytes_a_cycle_and_broadcasts_once(self):
        def cycles(put, words, tiles):
            x = ts.tile_put_sharded(shaped(1, words), (0,), "gc2")
            return only_op(lambda x: put(x, tiles), x).cycles

        one_word = cycles(ts.tile_put_sharded, 1, (1,))
        self.assertEqual(cycles(ts.tile_put_sharded, 1001, (1,)), one_word + 1000)
        self.assertEqual(cycles(ts.tile_put_replicated, 1, range(1, 17)), one_word)

    @parameterized.parameters((ts.tile_put_sharded, 1), (ts.tile_put_replicated, 2))
    def test_gradient_moves_back(self, put, copies):
        x = ts.tile_put_sharded(normal(2, 8), (0, 1))
        gradient = jax.grad(lambda x: (put(x, (4, 5)).array ** 2).sum())
        assert_placement(gradient(x), (0, 1))
        np.testing.assert_allclose(gradient(x), 2 * copies * x.array)
        self.assertEqual([op.name for op in ts.profile(gradient)(x).ops], ["tile_move"] * 2)

    @parameterized.parameters(
        (ts.tile_put_sharded, (2, 160_000), (3, 4)),
        (ts.tile_put_sharded, (2, 80_000), (3, 3)),
        (ts.tile_put_replicated, (160_000,), (3, 4)),
    )
    def test_a_shard_larger_than_its_tile(self, put, shape, tiles):
        for x in (shaped(*shape), jnp.zeros(shape, np.float32)):
            with self.assertRaisesRegex(ts.TileMemoryError, "640,000 bytes on tile 3.*638,976"):
                put(x, tiles, "bow")

    def test_bad_moves(self):
        x = ts.tile_put_sharded(jnp.zeros((2, 100_000), np.float32), (0, 1), "bow")
        with self.assertRaisesRegex(ts.PlacementError, "bow.*p150"):
            ts.tile_put_sharded(x, (2, 3), "p150")
        with self.assertRaisesRegex(ts.PlacementError, "2 shards but 3 tiles"):
            ts.tile_put_sharded(x, (2, 3, 4))
        with self.assertRaisesRegex(ts.TileMemoryError, "800,000 bytes.*638,976"):
            ts.tile_put_sharded(x, (2, 2))
