"""The values of a kernel whose arithmetic is not known: XLA's, between the policy's formats."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core.exact._chip import OnChip, RoundsItself, narrowed, on_host, widened


class AsWritten(RoundsItself):
    """The recipe that rounds the operands, runs the ops as they are, and rounds the results."""

    body: Body
    formats: tuple[str | None, ...]
    """The format that each operand has yet to be brought to, if any."""
    bits: str

    def __call__(self, chip: OnChip[Op], *operands: jax.Array) -> Sequence[jax.Array]:
        given = (
            chip.by_blocks(loaded_as(name), x) if name else x
            for x, name in zip(operands, self.formats, strict=True)
        )
        return [_stored(chip, each) for each in self.body(*given)]


def loaded_as(name: str) -> Callable[[jax.Array], jax.Array]:
    """Returns the function that rounds to a format as the host does, and keeps the dtype."""
    return lambda x: narrowed(on_host(widened(x), name), x.dtype)


def written_by(op: Op) -> Callable[[jax.Array], jax.Array]:
    """Returns the function that rounds a result to the op's format. It keeps its dtype."""
    return lambda y: narrowed(_stored(OnChip(op), y), y.dtype)


def cast_to(op: Op) -> Callable[[jax.Array], jax.Array]:
    """Returns the function that rounds as this cast does. It keeps the dtype, and a NaN."""

    def rounded(y: jax.Array) -> jax.Array:
        # Blocks lie along the rows that the cast sees, of which y may be another view.
        width = op.results[0].shape[-1]
        rows = y.reshape(-1, width) if y.size and not y.size % width else y
        cast = narrowed(OnChip(op).cast(widened(rows)), y.dtype).reshape(y.shape)
        return jnp.where(jnp.isnan(y), y, cast)

    return rounded


def _stored(chip: OnChip[Op], y: jax.Array) -> jax.Array:
    """A NaN stays one, as it does in JAX, since a guard may follow."""
    if not jnp.issubdtype(y.dtype, jnp.floating):
        return y
    y = widened(y)
    return jnp.where(jnp.isnan(y), y, chip.stored(y))
