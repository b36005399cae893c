"""What a core's compute units give for each operation on blocks.

Each function takes the units, then its own constants, and then its blocks as float32 arrays of
[members, *the block's shape, PAGE, PAGE].
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE, Device
from tessella.core._evaluating import as_matrices, as_pages
from tessella.core.exact._products import ALU, compute_of
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import packed, rounded_even
from tessella.numerics.tensix._unary import TABULATED, looked_up

PHASES = 4
"""The language has no setting for the fidelity, and tt-metal's default is HiFi4."""
Shape = tuple[int, ...]


class Units(Frozen):
    device: Device
    is_wide: bool
    """Whether Dst holds float32, and not bfloat16."""
    takes_all_of_dst: bool

    @functools.cached_property
    def compute(self) -> ComputeUnits:
        return compute_of(self.device, PHASES, self.is_wide)

    @property
    def dtype(self) -> str:
        return "float32" if self.is_wide else "bfloat16"

    @property
    def room(self) -> int:
        """The pages of Dst that it works on at a time."""
        return 8 >> self.is_wide << self.takes_all_of_dst

    def entering(self, x: jax.Array) -> Any:
        return x if self.is_wide else self.compute.unpacked(x)

    def held(self, y: Any) -> Any:
        """Returns what Dst keeps of a result of the vector unit."""
        y = ALU.flush(jnp.asarray(y, np.float32))
        return y if self.is_wide else rounded_even(ALU, y)


class Step(Frozen):
    """The function of an `Evaluate`."""

    function: Callable[..., Any]
    units: Units
    shapes: tuple[Shape, ...]
    constants: tuple[Any, ...]

    def __call__(self, numbers: jax.Array, *sources: jax.Array) -> Any:
        if not sources:
            return self.function(self.units, numbers)
        blocks = (
            x.reshape(len(x), *shape, PAGE, PAGE)
            for x, shape in zip(sources, self.shapes, strict=True)
        )
        made = self.function(self.units, *self.constants, *blocks)
        return made.reshape(len(made), -1, PAGE, PAGE)


def on_vector_unit(
    units: Units, table: str, function: Callable[..., Any], numbers: Any, *blocks: jax.Array
) -> Any:
    """In bfloat16, a function that has a table of ttnn's results takes that."""
    given = map(units.entering, blocks)
    if table in TABULATED and not units.is_wide:
        return looked_up(units.compute, table, *given)
    return units.held(function(*given, *map(np.float32, numbers)))


def on_matrix_unit(units: Units, name: str, x: jax.Array, y: jax.Array) -> Any:
    if name == "mul":
        return units.compute.multiply(x, y)
    return units.compute.add(x, -y if name == "sub" else y)


def filled(units: Units, bits: jax.Array) -> Any:
    """Each member's value is data, so that any number of values are compiled once."""
    return units.held(jax.lax.bitcast_convert_type(bits, np.float32)).reshape(-1, 1, 1, 1)


def stored(units: Units, dtype: str, x: jax.Array) -> Any:
    return packed(ALU, units.entering(x), dtype)


def product(units: Units, a: jax.Array, b: jax.Array, *so_far: jax.Array) -> Any:
    """Adds to what Dst has, as the matrix unit does."""
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in (a, b))
    batch = jnp.broadcast_shapes(a.shape[:-4], b.shape[:-4])
    left, right = (_matrices(jnp.broadcast_to(x, (*batch, *x.shape[-4:]))) for x in (a, b))
    dst = (units.entering(_matrices(x)) for x in so_far)
    return as_pages(units.compute.dot(left, right, *dst)).reshape(len(a), -1, PAGE, PAGE)


def reduced(units: Units, name: str, axes: Shape, x: jax.Array) -> Any:
    """The result is in the first column or row of its pages, with zeros around it."""
    compute, rank = units.compute, x.ndim - 3
    if outer := tuple(axis + 1 for axis in axes if axis < rank - 2):
        x = units.held((jnp.sum if name == "sum" else jnp.max)(units.entering(x), outer))
    y = _matrices(x)
    if rank - 1 in axes:
        y = compute.row_sum(y) if name == "sum" else compute.unpacked(y).max(2, keepdims=True)
    if rank - 2 in axes:
        y = (compute.column_sum(y) if name == "sum" else compute.unpacked(y).max(1))[:, None]
    padded = jnp.pad(y, [(0, 0), *((0, -size % PAGE) for size in y.shape[1:])])
    return as_pages(padded).reshape(len(x), -1, PAGE, PAGE)


def spread(units: Units, axes: Shape, shape: Shape, x: jax.Array) -> Any:
    x = x[..., :1, :] if len(shape) - 2 in axes else x
    x = x[..., :1] if len(shape) - 1 in axes else x
    return jnp.broadcast_to(units.entering(x), (len(x), *shape, PAGE, PAGE))


def transposed(units: Units, x: jax.Array) -> Any:
    return units.entering(x).transpose(0, 2, 1, 4, 3)


def _matrices(x: jax.Array) -> jax.Array:
    *batch, bands, columns, _, _ = x.shape
    return as_matrices(x.reshape(math.prod(batch), bands * columns, PAGE, PAGE), bands)
