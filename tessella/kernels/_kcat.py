"""The kcat operand, [y_hi | y_hi | y_lo | ones | zeros]. Each part starts a new page."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._description import PAGE
from tessella.sim._index import ceil_div


def part_width(width: int) -> int:
    return ceil_div(width, PAGE) * PAGE


def fewest_pages(width: int) -> int:
    return 3 * ceil_div(width, PAGE) + 1


def constant_columns(width: int, pages: int) -> list[tuple[range, float]]:
    """All that is not y: each part's padding, the ones and the zeros."""
    part = part_width(width)
    return [
        *((range(i * part + width, (i + 1) * part), 0.0) for i in range(3)),
        (range(3 * part, 3 * part + PAGE), 1.0),
        (range(3 * part + PAGE, pages * PAGE), 0.0),
    ]


def joined(parts: Sequence[jax.Array], pages: int, *, ones: float = 1.0) -> jax.Array:
    """The three parts, with the constant columns between and after them."""

    def padded(array: jax.Array, width: int, value: float = 0) -> jax.Array:
        widths = [*[(0, 0, 0)] * (array.ndim - 1), (0, width - array.shape[-1], 0)]
        return jax.lax.pad(array, np.asarray(value, array.dtype), widths)

    width = part_width(parts[0].shape[-1])
    y = jnp.concatenate([padded(part, width) for part in parts], -1)
    return padded(padded(y, 3 * width + PAGE, ones), pages * PAGE)
