"""Assembles the kcat operand in XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._description import PAGE
from tessella.kernels._kcat import part_width


def join_kcat(parts: Sequence[jax.Array], pages: int, *, ones: float = 1.0) -> jax.Array:
    """The three parts, with the constant columns between and after them."""

    def padded(array: jax.Array, width: int, value: float = 0) -> jax.Array:
        widths = [*[(0, 0, 0)] * (array.ndim - 1), (0, width - array.shape[-1], 0)]
        return jax.lax.pad(array, np.asarray(value, array.dtype), widths)

    width = part_width(parts[0].shape[-1])
    y = jnp.concatenate([padded(part, width) for part in parts], -1)
    return padded(padded(y, 3 * width + PAGE, ones), pages * PAGE)
