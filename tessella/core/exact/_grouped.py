"""The values of a group: its views, the rows that are folded into its weights, and its kernel."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.core._meaning import Arrays, Meaning
from tessella.core._op import Op
from tessella.core.exact._chip import OnChip, Recipe, widened
from tessella.core.exact._products import ALU
from tessella.core.graph._groups import ChannelRow, Views, viewed


def _numbers(row: ChannelRow, x: jax.Array) -> jax.Array:
    """Returns what is multiplied by, or added: one float32 number, or one for each channel."""
    numbers = widened(x[tuple(map(slice, row.shape))]).ravel()
    if row.operation == "div":
        return jnp.asarray(ALU.seal(1 / numbers))
    return -numbers if row.operation == "sub" else numbers


class ScaledWeights(Meaning, eq=False):
    """Weights whose last axis is the channels, times each of the rows that follow them."""

    rows: tuple[ChannelRow, ...]

    @property
    def name(self) -> str:
        return "fold_scales"

    def values(self, *operands: jax.Array) -> Arrays:
        weights = widened(operands[0])
        for row, x in zip(self.rows, operands[1:], strict=True):
            with jax.numpy_rank_promotion("allow"):
                weights = ALU.mul(weights, _numbers(row, x))
        return [weights]

    def attributes(self) -> Mapping[str, object]:
        return {"by": tuple(row.operation for row in self.rows)}


class Bias(Meaning, eq=False):
    """The one row that does what these do after a product, once the weights have their scales."""

    rows: tuple[ChannelRow, ...]
    """The first of them is added."""
    channels: int

    @property
    def name(self) -> str:
        return "bias"

    def values(self, *operands: jax.Array) -> Arrays:
        bias = _numbers(self.rows[0], operands[0])
        for row, x in zip(self.rows[1:], operands[1:], strict=True):
            bias = ALU.mul(bias, _numbers(row, x)) if row.scales else bias + _numbers(row, x)
        return [jnp.broadcast_to(bias, (1, self.channels))]

    def attributes(self) -> Mapping[str, object]:
        return {"by": tuple(row.operation for row in self.rows)}


def scaling_places(rows: Sequence[ChannelRow]) -> list[int]:
    """Returns the places of the rows that the weights are scaled by."""
    return [place for place, row in enumerate(rows) if row.scales]


def bias_places(rows: Sequence[ChannelRow]) -> range:
    """Returns the places of the rows that make the bias: all from the first that is added."""
    return range(next((i for i, row in enumerate(rows) if not row.scales), len(rows)), len(rows))


class Grouped(Frozen):
    """The recipe for a group's inputs, of which the kernel's own recipe is the middle."""

    kernel: Recipe
    before: tuple[Views, ...]
    rows: tuple[ChannelRow, ...]
    after: Views

    @property
    def bits(self) -> str | None:
        return getattr(self.kernel, "bits", None)

    def __call__(self, chip: OnChip[Op], *operands: jax.Array) -> Sequence[jax.Array]:
        given, arrays = list(map(viewed, operands, self.before)), operands[len(self.before) :]
        if places := scaling_places(self.rows):
            scaled = ScaledWeights(tuple(self.rows[i] for i in places))
            (given[1],) = scaled.values(given[1], *(arrays[i] for i in places))
        if added := bias_places(self.rows):
            bias = Bias(self.rows[added.start :], given[1].shape[-1])
            given += bias.values(*(arrays[i] for i in added))
        (y,) = self.kernel(chip, *given)
        return [viewed(y, self.after)]
