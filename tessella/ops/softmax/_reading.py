"""Reads a softmax that a plan launches, and gives it the form that ttnn's call takes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.core._meaning import Fused, Meaning
from tessella.core.exact._chip import OnChip, Recipe, widened
from tessella.core.graph._algebra import subject
from tessella.core.graph._graph import Graph
from tessella.core.graph._strides import Strides
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._terms import Masking
from tessella.ops.softmax._values import (
    masking_in,
    plain_softmax_in,
    probabilities,
    without_hidden_rows,
)


class Reading(NamedTuple):
    body: Graph
    axis: int
    masking: Masking


def reading_of(meaning: Meaning, device: Device) -> Reading | None:
    """Returns None unless it is a softmax of its first argument, with a scale and masks."""
    return _read(meaning.read, device) if isinstance(meaning, Fused) else None


@functools.lru_cache(maxsize=256)
def _read(read: Callable[[], Graph], device: Device) -> Reading | None:
    body = read()
    found = subject(body.nodes, body.results, device, is_lowered=True)
    if not (core := plain_softmax_in(body, found)) or not (masking := masking_in(body, core)):
        return None
    x = body.arguments[0]
    is_in_order = masking.frame == Strides.whole(x.size)
    is_alike = core.x.shape == x.shape == body.results[0].shape
    return Reading(body, core.axis, masking) if is_in_order and is_alike else None


class OfRows(Meaning, eq=False):
    """A softmax along the last axis, of x times a scale and plus one mask, if it has any."""

    written: Meaning
    """The model's own function, for which it stands."""
    scale: float
    zeroes_hidden_rows: bool
    shape: tuple[int, ...]
    """The four axes of x that the mask broadcasts to, once its padding is gone."""

    @property
    def name(self) -> str:
        return self.written.name

    def attributes(self) -> Mapping[str, object]:
        return self.written.attributes()

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        def softmax(x: jax.Array, mask: jax.Array | None = None) -> Sequence[jax.Array]:
            logits = widened(x) * np.float32(self.scale) + (0 if mask is None else mask)
            is_seen = logits != -np.inf if self.zeroes_hidden_rows else None
            return [jax.nn.softmax(logits, where=is_seen)]

        with jax.numpy_rank_promotion("allow"):
            return self.around(softmax, *operands)

    def around(
        self, function: Callable[..., Sequence[jax.Array]], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        x, *masks = operands
        masks = [mask[..., : self.shape[2], : self.shape[3]] for mask in masks]
        return [y.reshape(x.shape) for y in function(x.reshape(self.shape), *masks)]

    @property
    def recipe(self) -> Recipe:
        return _Scaled(self.scale, self.zeroes_hidden_rows)


class _Scaled(Frozen):
    """The recipe. Those of equal layers are equal, and so are compiled once."""

    scale: float
    zeroes_hidden_rows: bool

    def __call__(
        self, chip: OnChip[Softmax], x: jax.Array, mask: jax.Array | None = None
    ) -> Sequence[jax.Array]:
        y = probabilities(chip, x := chip.loaded(0, x), self.scale, mask)
        return [without_hidden_rows(y, x, mask) if self.zeroes_hidden_rows else y]
