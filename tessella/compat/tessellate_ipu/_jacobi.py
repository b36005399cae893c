"""Eigenvalues by Jacobi's method, with Brent and Luk's parallel order of rotations.

Each tile holds two columns of A, each followed by that column of V. It rotates the two, and then
the columns move on, so that every pair meets once in a sweep. Rows are kept in the columns' order.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tessella as ts
from tessella.compat import _backend
from tessella.compat.tessellate_ipu._array import require


def jacobi_initial_rotation_set(N: int) -> np.ndarray:
    return np.arange(N, dtype=np.uint32).reshape(-1, 2)


def jacobi_next_rotation_set(rot: np.ndarray) -> np.ndarray:
    """The first index stays, and the others go round a ring."""
    ring = np.roll(np.concatenate([rot[1:, 0], rot[::-1, 1]]), 1)
    firsts, seconds = np.split(ring, [len(rot) - 1])
    return np.stack([np.concatenate([rot[:1, 0], firsts]), seconds[::-1]], 1)


def checked_square(x: Any) -> jax.Array:
    matrix = jnp.asarray(x)
    require(
        matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 0,
        f"x has shape {matrix.shape}; pass a square matrix",
    )
    return matrix if jnp.issubdtype(matrix.dtype, jnp.inexact) else matrix.astype(jnp.float32)


def ipu_jacobi_eigh(x: Any, num_iters: int = 1) -> tuple[jax.Array, jax.Array]:
    """x after so many sweeps, which leave it nearly diagonal, and the eigenvectors as rows."""
    matrix, chip = checked_square(x), _backend.chip()
    given = len(matrix)
    require(given <= 1024, f"x has {given} rows; at most 1024 are supported")
    size = given + given % 2  # a row and a column of zeros never mix with the others
    tiles = range(size // 2)
    order = jacobi_next_rotation_set(jacobi_initial_rotation_set(size)).ravel()
    firsts = ts.tile_put_sharded(np.arange(0, size, 2, dtype=np.int32), tiles, chip)

    def update(pair: jax.Array, own: jax.Array, everyones: jax.Array) -> jax.Array:
        a, v = jnp.split(jnp.stack(_rotated(*own, *pair)), 2, axis=1)
        rows = _rotated(everyones[None, :, 0], everyones[None, :, 1], a[:, ::2], a[:, 1::2])
        return jnp.concatenate([jnp.stack(rows, -1).reshape(a.shape)[:, order], v], 1)

    def step(_: Any, pairs: ts.TileShardedArray) -> ts.TileShardedArray:
        angles = ts.tile_map(_angle, pairs, firsts)
        pairs = ts.tile_map(update, pairs, angles, ts.tile_put_replicated(angles, tiles))
        columns = ts.TileShardedArray(pairs.array.reshape(size, -1), np.repeat(tiles, 2), chip)
        moved = ts.tile_gather(columns, order, columns.tiles)
        return ts.TileShardedArray(moved.array.reshape(pairs.shape), tiles, chip)

    start = jnp.hstack([jnp.pad(matrix.T, (0, size - given)), jnp.eye(size, dtype=matrix.dtype)])
    pairs = ts.tile_put_sharded(start.reshape(size // 2, 2, -1), tiles, chip)
    end = lax.fori_loop(0, num_iters * (size - 1), step, pairs).array.reshape(size, -1)
    return end[:given, :given], end[:given, size : size + given]


def _angle(pair: jax.Array, first: jax.Array) -> jax.Array:
    """The cosine and the sine of the smaller rotation that clears the pair's coupling."""
    (own, coupling), (_, other) = lax.dynamic_slice_in_dim(pair, first, 2, axis=1)
    gap, twice = other - own, 2 * coupling
    length = abs(gap) + jnp.hypot(gap, twice)
    tangent = jnp.where(gap < 0, -twice, twice) / jnp.where(length > 0, length, 1)
    cosine = 1 / jnp.sqrt(1 + tangent * tangent)
    return jnp.stack([cosine, tangent * cosine])


def _rotated(cosine: Any, sine: Any, first: Any, second: Any) -> list[jax.Array]:
    return [cosine * first - sine * second, sine * first + cosine * second]


def ipu_eigh(
    x: Any,
    *,
    lower: bool = True,
    symmetrize_input: bool = False,
    sort_eigenvalues: bool = True,
    num_iters: int = 1,
) -> tuple[jax.Array, jax.Array]:
    """The eigenvectors as columns, and the eigenvalues. Converging takes 5 to 10 sweeps."""
    matrix = checked_square(x)
    triangle = jnp.tril(matrix if lower else matrix.T)
    matrix = (matrix + matrix.T) / 2 if symmetrize_input else triangle + jnp.tril(triangle, -1).T
    a, vectors = ipu_jacobi_eigh(matrix, num_iters)
    order = jnp.argsort(jnp.diag(a)) if sort_eigenvalues else jnp.arange(len(a))
    return vectors[order].T, jnp.diag(a)[order]
