"""An array as a chip stores it, which is what a plan's launches read and write."""

from __future__ import annotations

import dataclasses
import math

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._tensor import Home, Tensor, Tiles


class Array(Frozen, kw_only=True, eq=False):
    """One array of a plan. Two are equal only if they are the same object.

    An array that has a `base` takes no memory of its own, and lies wherever its base does.
    """

    shape: tuple[int, ...]
    """Its axes, in the order in which they are stored."""
    dtype: str
    """The dtype in which JAX holds its values."""
    narrowed_to: str | None = None
    """The format that it is stored in, if a policy or its caller has chosen one."""
    order: tuple[int, ...] = ()
    """The axis of the model's own array that each stored axis is. Empty if the two agree."""
    is_tiled: bool = True
    """Whether it is stored in pages of 32x32. Otherwise it is row-major."""
    home: Home | None = None
    in_banks: bool = False
    """Whether it is width-sharded in DRAM."""
    tiles: Tiles | None = None
    """The IPU tiles over which its first axis is sharded."""
    is_placed: bool = False
    """Whether the caller has chosen its home and its format."""
    base: Array | None = None
    narrow_shape: tuple[int, ...] | None = None
    """Its shape with 1 along the axes that it is broadcast over, if there are any."""
    matrix: tuple[int, ...] | None = None
    """The shape in which the kernel that makes it cuts it into pages."""
    matrix_rows: int = 0
    """The rows of each of its matrices, if those are padded to whole pages apart."""
    is_weight: bool = False
    is_constant: bool = False
    """Whether it is made of numbers and positions alone, as a causal mask is."""
    scalar: float | None = None
    """The number that it is everywhere, if there is one."""

    @property
    def stored(self) -> Array:
        """The array whose memory it uses."""
        return self.base or self

    @property
    def format(self) -> str:
        return self.stored.narrowed_to or self.stored.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, ...]:
        """Its shape, with 1 along the axes that it is broadcast over."""
        return self.shape if self.narrow_shape is None else self.narrow_shape

    @property
    def is_loaded(self) -> bool:
        """Whether it is known when the model is loaded."""
        return self.is_weight or self.is_constant

    @property
    def is_broadcast(self) -> bool:
        return math.prod(self.extent) < self.size

    def tensor(self, shape: tuple[int, ...] | None = None) -> Tensor:
        """Returns it as a kernel finds it that sees it in that shape, or else in its own."""
        stored = self.stored
        shape = self.extent if shape is None else shape
        seen = Tensor(shape, self.format, None, stored.in_banks, stored.matrix_rows)
        return seen.at(stored.home_seen(stored.home, seen)) if stored.home else seen

    def whole(self) -> Tensor:
        """Returns all that is stored, in the shape that decides how many pages it takes."""
        return self.tensor(self.matrix or self.stored_shape())

    def stored_shape(self) -> tuple[int, ...]:
        """Returns its own shape, unless that is another matrix than the one which is stored."""
        stored, seen = self.stored, Tensor(self.extent, self.dtype)
        own = Tensor(stored.matrix or stored.extent, self.dtype)
        if own.size == seen.size and own.columns != seen.columns:
            return own.shape
        return folded(seen.shape)

    def home_seen(self, home: Home | None, seen: Tensor) -> Home | None:
        """Returns a home of this array, as a kernel finds it that reads it as another matrix.

        In a matrix of another width, the pages are somewhere on the same cores.
        """
        own = Tensor(self.matrix or self.shape, self.dtype)
        return Home(home.cores) if home and own.columns != seen.columns else home

    def viewed(self, like: Array, extent: tuple[int, ...] | None = None) -> Array:
        """Returns an array like the given one, that uses this one's memory."""
        return dataclasses.replace(like, base=self.stored, narrow_shape=extent)


def folded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns a matrix's shape for a long vector, which a port would not leave as one row."""
    if len(shape) != 1 or shape[0] <= PAGE**2:
        return shape
    width = 1 << shape[0].bit_length() // 2
    return ceil_div(shape[0], width), width


def keeps_pages(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Returns whether a reshape leaves every element in its page."""
    widths = {math.prod(before[-1:]), math.prod(after[-1:])} - {1}
    return len(widths) <= 1 or len(after) == 1 or not any(width % PAGE for width in widths)
