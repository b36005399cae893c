"""How selects and sums on the scores become one array of bfloat16, which a kernel adds to them.

`folded` lists the steps once. A kernel's recipe computes them, and the compiler launches them.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tessella.core._meaning import Meaning
from tessella.core.exact._chip import on_host, widened
from tessella.core.exact._products import ALU
from tessella.numerics.tensix._matrix_unit import MatrixUnit
from tessella.numerics.tensix._rounding import packed

FLOOR = -(2.0**100)
"""Finite masks are raised to this. They stay finite when added up or divided by a scale, so that a
row of them sees all alike."""
_ADDER = MatrixUnit(phases=4, fp32_accumulate=False, is_wormhole=False)

_Array = TypeVar("_Array")


class Effect(NamedTuple):
    """What one array does to the logits."""

    number: float
    """Its factor if it is added, and otherwise what takes the place of a hidden logit."""
    keeps: bool | None = None
    """The truth of it at which a logit is kept. None if it is added."""
    is_bounded: bool = False
    """Whether it needs no `FLOOR`."""


def folded(
    terms: Iterable[tuple[Effect, _Array]], zeros: Callable[[], _Array], step: Callable[..., _Array]
) -> _Array:
    """Returns the mask. `step` takes the name of a `Mask` op, its number and its operands."""
    mask = None
    for (number, keeps, is_bounded), x in terms:
        if keeps is not None:
            fill = number if number == -np.inf else max(number, FLOOR)
            name = "mask_keep" if keeps else "mask_hide"
            mask = step(name, fill, x, zeros() if mask is None else mask)
            continue
        term = x if number == 1 else step("mask_times", number, x)
        term = term if is_bounded else step("mask_floor", FLOOR, term)
        mask = term if mask is None else step("mask_add", 0, mask, term)
    return zeros() if mask is None else mask


def computed(terms: Iterable[tuple[Effect, jax.Array]], *, is_exact: bool = False) -> jax.Array:
    step = functools.partial(stepped, is_exact=is_exact)
    given = ((effect, step("", 0, x)) for effect, x in terms)
    return folded(given, lambda: jnp.zeros((), np.float32), step)


def as_additive(mask: jax.Array, *, is_exact: bool) -> jax.Array:
    """Returns a public function's mask, whose booleans hide outright."""
    effect = Effect(-np.inf, keeps=True) if mask.dtype == bool else Effect(1)
    return computed([(effect, mask)], is_exact=is_exact)


def stepped(name: str, number: float, *operands: jax.Array, is_exact: bool = False) -> jax.Array:
    """Returns the result of a `Mask` op as float32. Without a name, it only reads its operand."""

    def rounded(x: jax.Array) -> jax.Array:
        x = widened(x) if "float" in x.dtype.name else x.astype(np.float32)
        return x if is_exact else on_host(x, "bfloat16")

    (x, *others), scalar = map(rounded, operands), rounded(jnp.float32(number))
    match name:
        case "mask_keep" | "mask_hide":
            return jnp.where((x != 0) == (name == "mask_keep"), others[0], scalar)
        case "mask_times":
            return x * scalar if is_exact else rounded(ALU.mul(x, scalar))
        case "mask_floor" if not is_exact:
            return jnp.maximum(x, scalar)
        case "mask_add" | "mask_spread":
            x, y = jnp.broadcast_arrays(x, others[0])
            return x + y if is_exact else packed(ALU, _ADDER.add(ALU, x, y), "bfloat16")
    return x


def as_bfloat16(number: float) -> float:
    """Returns a scalar as ttnn's elementwise kernels get it."""
    largest = float(jnp.finfo(jnp.bfloat16).max)
    return float(np.float32(np.clip(number, -largest, largest)).astype(jnp.bfloat16))


class MaskStep(Meaning, eq=False):
    """The meaning of a `Mask` op. A spread first pads its first operand to the other's pages."""

    label: str
    number: float
    shapes: tuple[tuple[int, ...], ...]
    """In which it sees each operand, but for the axes that the array is broadcast over."""
    extents: tuple[tuple[int, ...], ...]
    is_exact: bool
    """Whether it is for a kernel that does not have the chip's values."""

    @property
    def name(self) -> str:
        return self.label

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return [stepped(self.label, self.number, *self._seen(operands), is_exact=self.is_exact)]

    def exact(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return [stepped(self.label, self.number, *self._seen(operands), is_exact=True)]

    def attributes(self) -> Mapping[str, object]:
        return {"number": self.number} if self.number else {}

    def _seen(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        given = zip(operands, self.extents, self.shapes, strict=True)
        x, *others = (x[tuple(map(slice, extent))].reshape(shape) for x, extent, shape in given)
        if self.label == "mask_spread":
            whole = zip(x.shape[2:], others[0].shape[2:], strict=True)
            x = jnp.pad(x, [(0, 0), (0, 0), *((0, b - a if a > 1 else 0) for a, b in whole)])
        return [x, *others]


class Worked(Meaning, eq=False):
    """A part of a mask that is made of weights and constants alone."""

    label: str
    function: Callable[..., jax.Array]

    @property
    def name(self) -> str:
        return self.label

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return [self.function(*operands)]
