"""A gradient that carries an amax, and from whose sums the largest amax can be read.

JAX adds the gradients of a state that is used more than once, as over microbatches, and a user may
average them or take their maximum. The scale's gradient is the plain amax. Beside it is a *sketch*:
a small copy of the amax, where a real history has 0, and then cells of two floats each.

A use puts a weight, and that weight times its amax, into one cell of each of a few tables. However
the uses are merged, a cell's ratio is at most the largest amax, and is that amax if it outweighs
the rest of its cell. So the largest ratio is the answer.

A table divides some octaves among its cells and then starts again, and weights rise steeply across
a cell. A wide table bounds the error, and the narrow ones part amaxes that are close. Weights are
powers of two, so a product is exact, and are at most 1, so they add little to a norm.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tessella.ops.quantize._op import Quantize

_OCTAVES = np.array([64, 4.31, 0.713, 0.0233], np.float32)
"""What each table spans. None divides another, so amaxes that meet in one are apart in the next."""
_NARROW_SHARES = np.array([5, 3, 2]) / 32
"""The part of the cells that each table after the first has."""
_WEIGHT_OCTAVES = 100
_LEAST_WEIGHT = 2.0**-112
"""Averaging may take a weight down to this. Under it, a part of a sum may have underflowed."""
_COPY = 2.0**-12
_SHORTEST = 7
"""A shorter history has too few cells, and holds the amax's square."""
_ROOT = 2.0**-20
"""This shrinks the amax before it is squared."""


class AmaxGradient(Quantize, kw_only=True):
    """A state's gradient for an amax. It is bookkeeping, which no chip would do."""

    lengths: tuple[int, ...]
    share: float

    def xla_values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        (amax,) = operands
        leaves = [amax, *(_sketch(amax, length) for length in self.lengths)]
        return [leaf if self.share == 1 else leaf * self.share for leaf in leaves]


def _sketch(amax: jax.Array, length: int) -> jax.Array:
    if length < _SHORTEST:
        return jnp.pad(jnp.square(amax * _ROOT)[None], (0, length - 1))
    count = (length - 1) // 2
    narrow = (_NARROW_SHARES * count).astype(int)
    sizes = np.array([count - narrow.sum(), *narrow], np.float32)
    sizes, octaves = sizes[sizes > 0], _OCTAVES[sizes > 0]

    octave = jnp.log2(jnp.where(amax > 0, amax, 1)).clip(-128, 128)
    places = octave * (sizes / octaves)
    cells = (jnp.floor(places) % sizes + (sizes.cumsum() - sizes)).astype(jnp.int32)
    # A small amax has less steep weights, or its products would underflow.
    steepness = (_WEIGHT_OCTAVES + octave.clip(max=0)).clip(0)
    halvings = ((1 - places % 1) * steepness).astype(jnp.int32)
    weights = jnp.where(amax > 0, ((127 - halvings) << 23).view(jnp.float32), 0)

    is_own = cells[:, None] == jnp.arange(count, dtype=jnp.int32)[None]
    spread = jnp.where(is_own, weights[:, None], 0).sum(0)
    parts = [(amax * _COPY)[None], spread, jnp.where(spread > 0, spread * amax, 0)]
    return jnp.pad(jnp.concatenate(parts), (0, length - 1 - 2 * count))


@jax.jit
def largest(total: jax.Array, history: jax.Array, room: jax.Array | None) -> jax.Array:
    """Returns the largest amax in a gradient. Of any other state, it returns `total`, the scale."""
    read = _from_squares if history.shape[-1] < _SHORTEST else _from_cells
    amax = read(total, history)
    if room is not None:  # It is empty if the gradient was built again from its two fields.
        amax = jnp.where(room[..., 0] > 0, _from_cells(total, room.astype(jnp.float32)), amax)
    return jnp.where(jnp.isfinite(total), amax, total)


def _from_cells(total: jax.Array, sketch: jax.Array) -> jax.Array:
    count, copy = (sketch.shape[-1] - 1) // 2, sketch[..., 0]
    weights, products = sketch[..., 1 : count + 1], sketch[..., count + 1 : 2 * count + 1]
    is_used = (weights >= _LEAST_WEIGHT) & (products >= _LEAST_WEIGHT)
    amax = jnp.where(is_used, products / jnp.where(is_used, weights, 1), 0).max(-1)
    is_gradient = (copy > 0) & (copy < total / 2) & (amax > 0)
    # Of one use the scale is right, even if the user has changed it.
    return jnp.where(is_gradient & (copy != amax * _COPY), amax, total)


def _from_squares(total: jax.Array, history: jax.Array) -> jax.Array:
    """This assumes the fewest uses that give both sums, with all but one equal."""
    squares = history[..., 0]
    is_gradient = (squares > 0) & (squares < total * _ROOT * total)
    first, second = (jnp.where(is_gradient, each, 1) for each in (total * _ROOT, squares))
    uses = jnp.ceil(first / second * first * (1 - 2.0**-18))
    variance = second / uses - jnp.square(first / uses)
    variance = jnp.where(variance > second / uses * 2.0**-20, variance, 0)  # else it is rounding
    amax = jnp.where(uses > 1, first / uses + jnp.sqrt((uses - 1) * variance), second / first)
    is_alone = abs(amax - first) <= first * 2.0**-18
    return jnp.where(is_gradient & ~is_alone, amax / _ROOT, total)
