"""What the launch computes that takes heads apart."""

import itertools

import jax
import jax.numpy as jnp

from tessella.core._meaning import Arrays, Meaning


class Apart(Meaning, eq=False):
    """The heads that lie side by side in each row, as one array or as several."""

    shapes: tuple[tuple[int, int, int, int], ...]
    """The sequences, heads, tokens and width of each."""

    @property
    def name(self) -> str:
        return "create_heads"

    def values(self, *operands: jax.Array) -> Arrays:
        batch, _, tokens, width = self.shapes[0]
        heads = operands[0].reshape(batch, tokens, -1, width).swapaxes(1, 2)
        ends = list(itertools.accumulate(shape[1] for shape in self.shapes))
        return jnp.split(heads, ends[:-1], 1)
