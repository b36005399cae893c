"""An operation's arguments, and their slices."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._tensor import Tensor as Stored
from tessella.errors import _ArgumentError
from tessella.sim import _program as ir
from tessella.ttl._threads import users_line

TILE_SHAPE = PAGE, PAGE


class Tensor:
    """It stands for a tiled ttnn tensor. Its last two axes are padded to pages, with zeros."""

    def __init__(self, name: str, stored: Stored, *, is_result: bool) -> None:
        *batch, rows, width = (1, 1, *stored.shape)[-max(len(stored.shape), 2) :]
        self.name, self.stored, self.is_result = name, stored, is_result
        self.pages = *batch, ceil_div(rows, PAGE), ceil_div(width, PAGE)
        self.shape = self.padded_shape = self.whole.shape
        self.dtype = BLOCK_FLOATS.get(stored.dtype) or jnp.dtype(stored.dtype)
        holders = stored.home.holders(stored.bands, stored.columns) if stored.home else 0
        self.paged = ir.PagedArray(name, stored.dtype, math.prod(batch), rows, width, None, holders)

    def __repr__(self) -> str:
        return f"{self.name}, a {self.stored.dtype} tensor of shape {self.shape}"

    def __getitem__(self, key: Any) -> "Slice":
        return self.whole[key]

    @property
    def whole(self) -> "Slice":
        return Slice(self, tuple(map(range, self.pages)))


class Slice:
    """Some pages of a tensor. It may be sliced again."""

    def __init__(self, tensor: Tensor, ranges: tuple[range, ...]) -> None:
        self.tensor, self.ranges = tensor, ranges

    def __repr__(self) -> str:
        return f"{self.tensor.name}, of shape {self.shape}"

    def __getitem__(self, key: Any) -> "Slice":
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) != len(self.ranges):
            raise _ArgumentError(
                f"{users_line()}: {self!r}, takes {len(self.ranges)} indices and not {len(keys)}"
            )
        return Slice(self.tensor, tuple(map(self._range, itertools.count(), keys)))

    def _range(self, axis: int, key: Any) -> range:
        size = len(self.ranges[axis])
        if isinstance(key, slice):
            found = range(key.start or 0, size if key.stop is None else key.stop, key.step or 1)
        else:
            found = range(operator.index(key), key + 1)
        if found.step != 1 or not 0 <= found.start < found.stop <= size:
            shown = f"{found.start}:{found.stop}" + f":{found.step}" * (found.step != 1)
            raise _ArgumentError(
                f"{users_line()}: axis {axis} of {self.tensor.name} is sliced at {shown}; take "
                f"some of 0:{size} without a step. The last two axes count in tiles of {PAGE}"
            )
        return self.ranges[axis][found.start : found.stop]

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, bands, columns = map(len, self.ranges)
        return *batch, bands * PAGE, columns * PAGE

    @property
    def pages(self) -> int:
        return math.prod(map(len, self.ranges))

    def windows(self) -> Iterator[ir.Window]:
        """Yields one for each matrix."""
        (*batch, bands, columns), paged = self.ranges, self.tensor.paged
        for matrix in itertools.product(*batch):
            band = 0
            for index, size in zip((*matrix, bands.start), self.tensor.pages, strict=False):
                band = band * size + index
            yield ir.Window(paged, band, columns.start, len(bands), len(columns))
