"""QR and Hessenberg forms by Householder reflections, with a row of each matrix on a tile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tessella as ts
from tessella.compat import _backend
from tessella.compat.tessellate_ipu._array import as_upstream
from tessella.compat.tessellate_ipu._jacobi import checked_square


def _placed(matrix: jax.Array, signs: Any) -> Any:
    """The identity, then on the next tiles the matrix's rows and the signs."""
    size, chip = len(matrix), _backend.chip()
    first, second = np.arange(2 * size).reshape(2, size) % chip.num_tiles
    identity = ts.tile_put_sharded(jnp.eye(size, dtype=matrix.dtype), first, chip)
    rows = ts.tile_put_sharded(matrix, second, chip)
    return as_upstream((identity, rows, ts.tile_put_replicated(signs, second, chip)))


def _mirror(column: jax.Array, signs: jax.Array, pivot: jax.Array) -> jax.Array:
    """v, such that I - v v^T clears the column below the pivot, which it gives the pivot's sign."""
    places = jnp.arange(len(column))
    below = jnp.where(places > pivot, column, 0)
    scale = jnp.maximum(abs(below).max(), abs(column[pivot]))  # so that no square overflows
    below, head = (each / jnp.where(scale > 0, scale, 1) for each in (below, column[pivot]))
    rest = below @ below
    target = jnp.where(signs[pivot] < 0, -1, 1).astype(rest.dtype) * jnp.sqrt(rest + head * head)
    # Parlett's form, where head - target would cancel.
    head = jnp.where(head * target > 0, -rest / (head + target), head - target)
    length = rest + head * head
    return jnp.where(places == pivot, head, below) * jnp.where(length > 0, jnp.sqrt(2 / length), 0)


def _reflect(row: jax.Array, v: jax.Array) -> jax.Array:
    return row - (row @ v) * v


def _sent_to(v: ts.TileShardedArray, *arrays: Any) -> list[ts.TileShardedArray]:
    """One shard, on the tiles of each array, in one exchange."""
    tiles = [tile for each in arrays for tile in each.tiles]
    copies, size = ts.tile_gather(v, [0] * len(tiles), tiles), len(arrays[0])
    return [copies[first : first + size] for first in range(0, len(tiles), size)]


def ipu_qr_shard_inputs(x: Any, xsdiag: Any) -> Any:
    return _placed(checked_square(x).T, xsdiag)


def ipu_qr_iterations(Q: Any, RT: Any, sdiag_full: Any) -> Any:
    """R's columns move on by a tile in each step, so the pivot's is always on the first."""

    def shifted(columns: Any) -> Any:
        return as_upstream(ts.tile_gather(columns, np.roll(np.arange(len(RT)), -1), RT.tiles))

    def step(pivot: jax.Array, carried: Any) -> Any:
        q, columns = carried
        v = ts.tile_map(_mirror, columns[0], sdiag_full[0], pivot)
        q, columns = map(ts.tile_map, [_reflect] * 2, carried, _sent_to(v, q, columns))
        return as_upstream(q), shifted(columns)

    q, columns = lax.fori_loop(0, len(Q) - 1, step, as_upstream((Q, RT)))
    return q, shifted(columns)


def ipu_qr(x: Any, xsdiag: Any) -> Any:
    """Q and R transposed. R's diagonal has the signs of `xsdiag`, except perhaps at its end."""
    return ipu_qr_iterations(*ipu_qr_shard_inputs(x, xsdiag))


def ipu_hessenberg_shard_inputs(x: Any, xsdiag: Any) -> Any:
    return _placed(checked_square(x), xsdiag)


def ipu_hessenberg_iterations(Q: Any, R: Any, sdiag_full: Any) -> Any:
    """A tile also keeps its column of H, so that no sum spans tiles."""
    own = ts.tile_put_sharded(np.arange(len(R), dtype=np.int32), R.tiles, R.device)

    def update(pair: jax.Array, v: jax.Array, products: jax.Array, k: jax.Array) -> jax.Array:
        # With u = H v and w = v H, H becomes H - v w - u v + (v . u) v v.
        own_products = products[k] - v[k] * (v @ products[:, 0])
        return pair - v[k] * products.T[::-1] - jnp.outer(own_products, v)

    def step(column: jax.Array, carried: Any) -> Any:
        q, pairs = carried
        entries = ts.tile_map(lambda pair, column: pair[0, column], pairs, column)
        gathered = ts.tile_put_replicated(entries, R.tiles[:1])
        for_q, v = _sent_to(ts.tile_map(_mirror, gathered, sdiag_full[0], column + 1), q, pairs)
        products = ts.tile_put_replicated(ts.tile_map(jnp.matmul, pairs, v), R.tiles)
        return as_upstream(ts.tile_map(_reflect, q, for_q)), ts.tile_map(
            update, pairs, v, products, own
        )

    pairs = ts.tile_put_sharded(jnp.stack([R.array, R.array.T], 1), R.tiles, R.device)
    q, pairs = lax.fori_loop(0, max(len(R) - 2, 0), step, (as_upstream(Q), pairs))
    return q, as_upstream(pairs[:, 0])


def ipu_hessenberg(x: Any) -> Any:
    """Q and H, with x = Q H Q^T."""
    matrix = checked_square(x)
    return ipu_hessenberg_iterations(*_placed(matrix, jnp.sign(jnp.diag(matrix))))
