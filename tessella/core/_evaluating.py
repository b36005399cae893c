"""Computes the values of a program whose arithmetic is in `Evaluate`s, in JAX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella.chips._description import PAGE
from tessella.sim._batches import Batches, Steps
from tessella.sim._program import PagedArray


def evaluated(steps: Steps, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Takes each input's pages in float32, and returns each result's."""
    room = jnp.zeros((steps.slots - sum(map(len, inputs)), PAGE, PAGE), np.float32)
    pool = jnp.concatenate([*inputs, room])
    if steps.kinds:
        most = max(kind.targets[0].size for kind in steps.kinds)
        branches = [functools.partial(_step, kind, most, steps.slots) for kind in steps.kinds]

        def take(pool: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
            # XLA would copy a pool that the branches returned.
            slots, pages = lax.switch(step[0], branches, pool, step[1])
            return pool.at[slots].set(pages, mode="drop"), None

        with jax.numpy_rank_promotion("allow"):
            pool, _ = lax.scan(take, pool, jnp.asarray(steps.order))
    return [pool[slots] for slots in steps.results]


def _step(kind: Batches, most: int, nowhere: int, pool: jax.Array, row: jax.Array) -> Any:
    numbers, targets, *sources = (
        jnp.asarray(each)[row] for each in (kind.numbers, kind.targets, *kind.sources)
    )
    made = kind.function(numbers, *(pool[slots] for slots in sources))
    pages = jnp.broadcast_to(made, (*targets.shape, PAGE, PAGE)).reshape(-1, PAGE, PAGE)
    spare = 0, most - targets.size
    return (
        jnp.pad(targets.ravel(), spare, constant_values=nowhere),
        jnp.pad(pages, [spare, (0, 0), (0, 0)]),
    )


def as_matrices(pages: jax.Array, bands: int) -> jax.Array:
    """Returns [members, rows, columns], of [members, pages, PAGE, PAGE]."""
    grid = pages.reshape(len(pages), bands, -1, PAGE, PAGE)
    return grid.swapaxes(2, 3).reshape(len(pages), bands * PAGE, -1)


def as_pages(matrices: jax.Array) -> jax.Array:
    members, rows, _ = matrices.shape
    grid = matrices.reshape(members, rows // PAGE, PAGE, -1, PAGE)
    return grid.swapaxes(2, 3).reshape(members, -1, PAGE, PAGE)


def pages_of(matrices: jax.Array, tensor: PagedArray) -> jax.Array:
    """Returns all of the tensor's pages, with zeros past the matrices."""
    bands, columns = tensor.pages((PAGE, PAGE))
    whole = tensor.groups, bands // tensor.groups * PAGE, columns * PAGE
    padding = [(0, size - own) for size, own in zip(whole, matrices.shape, strict=True)]
    return as_pages(jnp.pad(matrices, padding)).reshape(-1, PAGE, PAGE)


def matrices_of(pages: jax.Array, tensor: PagedArray, shape: Sequence[int]) -> jax.Array:
    """Returns the corner of that shape of the tensor's matrices."""
    bands = tensor.pages((PAGE, PAGE))[0] // tensor.groups
    whole = as_matrices(pages.reshape(tensor.groups, -1, PAGE, PAGE), bands)
    return whole[tuple(map(slice, shape))]
