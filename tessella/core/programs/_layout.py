"""Arrays as a program sees them: how their rows are numbered, where they go, and their room."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import size_in_bytes
from tessella.core._tensor import Blocks, Home
from tessella.numerics._expression import Extent
from tessella.sim._program import Buffer, PagedArray, RowOrder


class Operand(Frozen):
    name: str
    extent: Extent
    dtype: str
    first_column: int = 0
    """Where it starts, in an array that is wider than the rows that are worked on."""

    @property
    def array(self) -> "Operand":
        return dataclasses.replace(self, first_column=0)


class Layout(Frozen):
    """An array of shape [*groups, *rows, width], seen as `groups` of `matrices` of `rows` rows.

    A placed array is taken tile by tile, and each shard starts a new group. A group is one matrix,
    unless some operand is transposed: then no page may hold rows of two matrices.
    """

    shape: tuple[int, ...]
    device: Device
    group_axes: int
    tiles: tuple[int, ...] | None = None
    tile_axis: int = 0
    transposed: frozenset[str] = frozenset()
    homes: Mapping[str, Home] = dataclasses.field(default_factory=dict)
    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Of the arrays that are wider than `shape` says."""
    block: int = 1
    """So many columns share a scale, and must be on one tile."""
    matrix_rows: int = 0
    """If not 0, a group is matrices of so many rows, which are padded to pages apart."""

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def groups(self) -> int:
        return self._logical_groups * (len(self.tiles or ()) if self.groups_span_tiles else 1)

    @property
    def group_rows(self) -> int:
        return math.prod(self.shape[:-1]) // self.groups

    @property
    def rows(self) -> int:
        if self.matrix_rows and not self.group_rows % self.matrix_rows:
            return self.matrix_rows
        return self.shape[-2] if self.transposed else self.group_rows

    @property
    def matrices(self) -> int:
        return self.group_rows // self.rows

    @property
    def columns(self) -> int:
        return ceil_div(self.width, self.device._page_shape[1])

    @property
    def matrix_bands(self) -> int:
        return ceil_div(self.rows, self.device._page_shape[0])

    @property
    def group_bands(self) -> int:
        return self.matrices * self.matrix_bands

    @property
    def bands(self) -> int:
        return self.groups * self.group_bands

    @property
    def groups_span_tiles(self) -> bool:
        """Whether the tiles share one gamma, so that a column sum has to cross them."""
        return self.tiles is not None and self.tile_axis >= self.group_axes

    @property
    def sums_stay_on_tile(self) -> bool:
        return self.tiles is not None and not self.groups_span_tiles

    def tensor(self, operand: Operand) -> PagedArray:
        """The operand, with its groups in the order in which the tiles hold them."""
        if operand.extent == Extent.PER_COLUMN:
            return self._tensor(operand, self.groups, 1, self.width, self._parameter_order())
        rows, width = self.rows, self.widths.get(operand.name, self.width)
        leading = self.shape[:-1]
        if operand.name in self.transposed:
            rows, width, leading = width, rows, (*self.shape[:-2], width)
        width = 1 if operand.extent == Extent.PER_ROW else width
        return self._tensor(operand, self.groups * self.matrices, rows, width, self._order(leading))

    def summed_tensor(self, operand: Operand) -> PagedArray:
        """The terms or the result of a column sum, whose order does not depend on placement."""
        leading = (
            self.shape[:-1] if operand.extent == Extent.FULL else self.shape[: self.group_axes]
        )
        rows, order = math.prod(leading[self.group_axes :]), None
        if self.sums_stay_on_tile:
            order = self._order(leading)
        return self._tensor(operand, self._logical_groups, rows, self.width, order)

    @functools.cached_property
    def shards(self) -> Blocks:
        """x's, if it is sharded over a grid, and its pages there are the kernel's.

        They are not if a transpose pads each of several matrices to pages on its own.
        """
        repacks = self.transposed and self.rows % PAGE and self.groups * self.matrices > 1
        if "x" not in self.homes or repacks:
            return {}
        return self.homes["x"].shards(self.bands, self.columns)

    @property
    def working_tiles(self) -> Sequence[int]:
        if self.tiles is not None:
            return sorted(set(self.tiles))
        if self.shards or "x" not in self.homes:
            return list(self.shards) or range(self.device.num_tiles)
        packed = ceil_div(math.prod(self.shape[:-1]), PAGE)
        return list(self.homes["x"].shards(packed, self.columns)) or range(self.device.num_tiles)

    def share_out(self, per_group: int) -> dict[int, range]:
        """Which pieces each tile gets, when every group has `per_group` of them."""
        if self.tiles is None:
            return deal(self.groups * per_group, self.working_tiles)
        per_shard = self.groups // len(self.tiles) * per_group
        shares, first = {}, 0
        for tile, shards in sorted(collections.Counter(self.tiles).items()):
            shares[tile] = range(first, first + shards * per_shard)
            first += shards * per_shard
        return shares

    @property
    def _logical_groups(self) -> int:
        return math.prod(self.shape[: self.group_axes])

    @functools.cached_property
    def shards_by_tile(self) -> tuple[int, ...]:
        tiles = self.tiles or ()
        return tuple(sorted(range(len(tiles)), key=tiles.__getitem__))

    def _tensor(
        self, operand: Operand, groups: int, rows: int, width: int, order: RowOrder | None
    ) -> PagedArray:
        tensor = PagedArray(operand.name, operand.dtype, groups, rows, width, order)
        return at_home(tensor, self.homes.get(operand.name))

    def _order(self, leading: tuple[int, ...]) -> RowOrder | None:
        if self.tiles is None:
            return None
        return RowOrder(leading, self.tile_axis, self.shards_by_tile)

    def _parameter_order(self) -> RowOrder | None:
        if self.groups_span_tiles:
            return RowOrder((1, self._logical_groups), 0, (0,) * len(self.tiles or ()))
        return self._order(self.shape[: self.group_axes])


def at_home(tensor: PagedArray, home: Home | None) -> PagedArray:
    if home is None:
        return tensor
    bands, columns = ceil_div(tensor.groups * tensor.rows, PAGE), ceil_div(tensor.width, PAGE)
    return dataclasses.replace(
        tensor, holders=home.holders(bands, columns), is_sharded=bool(home.shard)
    )


def deal(count: int, tiles: Sequence[int]) -> dict[int, range]:
    """Contiguous shares of `count` pieces. The first tiles take what is left over."""
    each, extra = divmod(count, len(tiles))
    return {
        tile: range(i * each + min(i, extra), (i + 1) * each + min(i + 1, extra))
        for i, tile in enumerate(tiles[:count])
    }


SOURCE, TARGET = "source", "target"
"""What a program that only moves data reads and writes."""


def matrix(name: str, shape: tuple[int, ...], dtype: str, home: Home | None = None) -> PagedArray:
    tensor = PagedArray(name, dtype, 1, math.prod(shape[:-1]), math.prod(shape[-1:]))
    return at_home(tensor, home)


def l1_set_aside(
    tensors: Iterable[tuple[PagedArray, Home]], resident: Iterable[Buffer] = ()
) -> list[Buffer]:
    """An L1 tensor takes the same addresses on every core, whatever part of it a core holds."""
    pages = {buffer.name: buffer.pages for buffer in resident}
    buffers = [
        Buffer(
            f"room for {tensor.name}",
            tensor.dtype,
            home.pages_on_a_core(*tensor.pages((PAGE, PAGE)))
            - pages.get(f"shard of {tensor.name}", 0),
        )
        for tensor, home in tensors
    ]
    return [buffer for buffer in buffers if buffer.pages > 0]


def tensor_bytes(tensor: PagedArray, page_shape: tuple[int, int]) -> int:
    return size_in_bytes(math.prod((*tensor.pages(page_shape), *page_shape)), tensor.dtype)
