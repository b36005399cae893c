"""Adds terms into a chip's lanes from first to last, in XLA, whose own sums have no fixed order."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from tessella.numerics._alu import Alu
from tessella.numerics._expression import Node
from tessella.numerics._steering import apart, most_varying, on_all_threads, on_one_thread

_MOST_READS_WITHOUT_LOOP = 48
"""Of blocks. One pass over whole rows is the fastest, until it is too long to vectorise."""
_BLOCKS_PER_TRIP = 8
MOST_TERMS_FOR_ONE_THREAD = 2**18
_SPARE_LANES = 8

Leaves = Mapping[Node, jax.Array]


def fold(
    alu: Alu, terms_of: Callable[[Leaves], jax.Array], leaves: Leaves, axis: int, lanes: int
) -> jax.Array:
    """Sums `terms_of(leaves)` along `axis`, whose place the lanes take.

    `terms_of` is called on blocks of the leaves, where on a CPU nothing fuses into it.
    """
    shape = jnp.broadcast_shapes(*(array.shape for array in leaves.values()))
    axis %= len(shape)
    blocks, tail = divmod(shape[axis], lanes)
    cut = {n: _Blocks(a, axis, lanes) for n, a in leaves.items() if a.shape[axis] == shape[axis]}
    count = math.prod(shape)
    is_small = alu.on_cpu and isinstance(count, int) and count <= MOST_TERMS_FOR_ONE_THREAD

    def block(index: int | jax.Array) -> jax.Array:
        return terms_of({**leaves, **{node: array[index] for node, array in cut.items()}})

    def add_blocks(total: jax.Array, first: int | jax.Array, number: int, rest: int) -> jax.Array:
        def added(sums: jax.Array) -> jax.Array:
            if number:
                sums = lax.fori_loop(
                    0, number, lambda i, s: alu.add(s, block(first + i)), sums, unroll=True
                )
            return alu.add(sums, _padded(block(blocks), axis, lanes - rest)) if rest else sums

        return on_one_thread(added, total, axis, lanes) if is_small else added(total)

    def trip(index: jax.Array, total: jax.Array) -> jax.Array:
        index = on_all_threads(index) if alu.on_cpu and not is_small else index
        return add_blocks(total, index * _BLOCKS_PER_TRIP, _BLOCKS_PER_TRIP, 0)

    def zeros() -> jax.Array:
        width = lanes + _SPARE_LANES if is_small else lanes
        like = most_varying(array.whole for array in cut.values())
        return jnp.full_like(like, -0.0, jnp.float32, (*shape[:axis], width, *shape[axis + 1 :]))

    # A narrow type counts twice, for its conversion.
    reads = blocks * sum(1 if array.whole.dtype == jnp.float32 else 2 for array in cut.values())
    has_loop = reads > _MOST_READS_WITHOUT_LOOP and blocks >= 2 * _BLOCKS_PER_TRIP
    trips = blocks // _BLOCKS_PER_TRIP if has_loop else 0  # XLA removes a loop of one trip
    looped = trips * _BLOCKS_PER_TRIP
    total = lax.fori_loop(0, trips, trip, zeros()) if trips else zeros()

    def add_the_rest() -> jax.Array:
        return add_blocks(total if trips else zeros(), looped, blocks - looped, tail)

    if looped * lanes < shape[axis]:
        total = apart(add_the_rest, total) if alu.on_cpu else add_the_rest()
    return lax.slice_in_dim(total, 0, lanes, axis=axis)


def fold_symbolic(alu: Alu, terms: jax.Array, axis: int, lanes: int) -> jax.Array:
    """As `fold`, along an axis whose size `jax.export` has left open."""
    blocks = (terms.shape[axis] + lanes - 1) // lanes
    terms = _padded(terms, axis, blocks * lanes - terms.shape[axis])

    def block(index: int | jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(terms, index * lanes, lanes, axis % terms.ndim)

    start = jnp.full_like(block(0), -0.0)
    total: jax.Array = lax.fori_loop(0, blocks, lambda i, t: alu.add(t, block(i)), start)
    return total


class _Blocks:
    """An array cut along `axis` into blocks of `lanes`. The last may be short."""

    def __init__(self, array: jax.Array, axis: int, lanes: int) -> None:
        self.whole, self._axis, self._lanes = array, axis, lanes
        before, (size, *after) = array.shape[:axis], array.shape[axis:]
        # Indexing a split axis is the faster form, if the split is made outside the loop.
        self._split = None if size % lanes else array.reshape(*before, size // lanes, lanes, *after)

    def __getitem__(self, index: int | jax.Array) -> jax.Array:
        array, axis, lanes = self.whole, self._axis, self._lanes
        if isinstance(index, int):
            end = min((index + 1) * lanes, array.shape[axis])
            return lax.slice_in_dim(array, index * lanes, end, axis=axis)
        if self._split is None:
            start = index * lanes
            return lax.dynamic_slice_in_dim(array, start, lanes, axis, allow_negative_indices=False)
        block: jax.Array = lax.dynamic_index_in_dim(
            self._split, index, axis, keepdims=False, allow_negative_indices=False
        )
        return block


def _padded(array: jax.Array, axis: int, zeros: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, zeros)
    # XLA drops an add of zeros that it can see, although -0 + 0 is not -0.
    padded: jax.Array = lax.optimization_barrier(jnp.pad(array, widths))
    return padded
