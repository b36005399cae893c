"""Views, gathers and barriers, and the arrays that tiles make."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import tessella as ts
from tessella.core.programs._layout import SOURCE, TARGET
from tessella.sim._engine import execute_program
from tessella.sim._storage import Storage
from tessella.testing import assert_same_bits

from support import FAMILIES, assert_close, normal, only_op, pulled_back, shaped, slow_except

pytestmark = pytest.mark.unoptimised

TILES, X = (4, 2, 9, 7), normal(4, 3, 1, 6)
index = np.s_


def put(x=X, tiles=TILES, device="bow"):
    return ts.tile_put_sharded(x, tiles, device)


class ViewTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda x: x[1], X[1:2], (2,)),
        (lambda x: x[-1], X[3:], (7,)),
        (lambda x: x[::-2], X[::-2], (7, 2)),
        (lambda x: x[1:3, 1:], X[1:3, 1:], (2, 9)),
        (lambda x: x[:, 2, 0, 1:4], X[:, 2, 0, 1:4], TILES),
        (lambda x: x.reshape(-1, 18), X.reshape(4, 18), TILES),
        (lambda x: x.reshape((4, 2, -1)), X.reshape(4, 2, 9), TILES),
        (lambda x: x.tile_reshape((18,)), X.reshape(4, 18), TILES),
        (lambda x: x[0].squeeze(), X[:1, :, 0], (4,)),
        (lambda x: ts.TileShardedArray.concatenate([x[2], x[:3]]), X[[2, 0, 1, 2]], (9, 4, 2, 9)),
    )
    def test_is_free_and_keeps_batch_axes(self, view, values, tiles):
        assert_same_bits(jax.jit(view)(put()), put(values, tiles))
        self.assertEqual(ts.profile(view)(put()).cycles, 0)
        batch = view(jax.vmap(put)(np.stack([X, -X])))
        self.assertEqual((batch.tiles, batch.tile_shape), (tiles, values.shape[1:]))
        np.testing.assert_array_equal(batch, [values, -values])

    @parameterized.parameters(
        (lambda x: x[:, :, :, 1:], "several pieces"),
        (lambda x: x[:, ::2], "several pieces"),
        (lambda x: x[[0, 1]], "tile_gather"),
        (lambda x: x[0, 0, 0, 0, 0], "at most 4"),
        (lambda x: x[2:2], "tiles is empty"),
        (lambda x: x.reshape(2, -1), "4 tiles cannot have 2"),
        (lambda x: x.concatenate([x, x[:, 0]]), "one shard shape"),
        (lambda x: ts.tile_gather(x, (0, 4), (0, 1)), "from 0 to 3"),
        (
            lambda x: jax.jit(lambda a: ts.tile_constant_sharded(a, TILES))(x.array),
            "tile_put_sharded",
        ),
    )
    def test_refused(self, view, message):
        with self.assertRaisesRegex(ValueError, message):
            view(put())

    def test_iteration_ends(self):
        self.assertEqual([shard.tiles for shard in put()], [(tile,) for tile in TILES])


class GatherTest(parameterized.TestCase):
    @parameterized.parameters(*FAMILIES)
    def test_values_and_gradient(self, device):
        gathered = lambda x: ts.tile_gather(put(x, device=device), (2, 0, 2), (9, 1, 3)).array
        assert_close(
            pulled_back(gathered, X), pulled_back(lambda x: jnp.asarray(x)[np.array([2, 0, 2])], X)
        )
        self.assertLen(ts.profile(lambda x: pulled_back(gathered, x))(X).ops, 2)

    @parameterized.parameters(*FAMILIES)
    def test_only_what_changes_tiles_is_sent(self, device):
        x = put(shaped(4, 64, 64), device=device)
        gather = lambda tiles, **options: ts.profile(
            lambda x: ts.tile_gather(x, range(4), tiles, **options)
        )(x)
        self.assertEqual(gather(TILES).cycles, 0)
        self.assertGreater(gather(TILES, copy=True).cycles, 0)
        self.assertEqual(list(gather((4, 2, 9, 0)).ops[0].tile_cycles), [0, 7])

    def test_an_ipu_sends_a_repeated_shard_once(self):
        def op(count):
            return only_op(lambda x: ts.tile_gather(x, [1] * count, range(10, 10 + count)), put())

        self.assertEqual(op(100).cycles, op(1).cycles)
        request, words = op(3)._request, np.arange(18, dtype=np.uint32).reshape(3, 6)
        execute_program(request.programs()[0], request.device, storage := Storage({SOURCE: words}))
        np.testing.assert_array_equal(storage.result(TARGET), np.tile(words, (3, 1)))

    def test_a_barrier_makes_other_tiles_wait(self):
        def two(order, a, b):
            a, b = order(ts.tile_copy(a), b)
            return a, ts.tile_copy(b)

        args = put(), put(tiles=range(20, 24))
        apart, ordered = (
            ts.profile(two)(f, *args).cycles for f in (lambda *xs: xs, ts.tile_data_barrier)
        )
        self.assertEqual(ordered, 2 * apart)
        assert_same_bits(two(ts.tile_data_barrier, *args), args)


class MadeTest(parameterized.TestCase):
    @parameterized.parameters(*FAMILIES)
    def test_fill(self, device):
        fill = lambda size: ts.tile_fill((size, 64), 7, jnp.int32, TILES, device)
        assert_same_bits(fill(2), put(np.full((4, 2, 64), 7, np.int32), device=device))
        self.assertGreater(only_op(fill, 640).cycles, only_op(fill, 32).cycles)

    @slow_except(
        {"device": "p150", "make_key": jax.random.key},
        {"device": "bow", "make_key": jax.random.PRNGKey},
    )
    @parameterized.product(device=FAMILIES, make_key=(jax.random.key, jax.random.PRNGKey))
    @pytest.mark.extended
    def test_random_numbers_are_jaxs(self, device, make_key):
        def draw(key):
            return (
                ts.tile_random_normal(key, TILES, (2, 5), device=device),
                ts.tile_random_uniform(key, TILES, 5, minval=-1, device=device),
                ts.tile_random_uniform(key, TILES, 5, jnp.int32, 3, 9, device),
            )

        own = jax.random.fold_in(make_key(0), 2)
        expected = (
            jax.random.normal(own, (2, 5), np.float32),
            jax.random.uniform(own, (5,), np.float32, minval=-1),
            jax.random.randint(own, (5,), 3, 9, np.int32),
        )
        assert_close(tuple(each.array[2] for each in jax.jit(draw)(make_key(0))), expected)
        self.assertLen(ts.profile(draw)(make_key(0)).ops, 3)
