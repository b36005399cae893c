"""How an array's rows are numbered, and which tiles get which."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

from tessella.chips._description import Device
from tessella.numerics._expression import Extent
from tessella.sim._program import RowOrder, Tensor


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str
    extent: Extent
    dtype: str


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array of shape [*groups, *rows, width], seen as `groups` matrices of `rows` rows.

    A placed array is taken tile by tile, and each shard starts a new group.
    """

    shape: tuple[int, ...]
    group_axes: int
    tiles: tuple[int, ...] | None = None
    tile_axis: int = 0

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def groups(self) -> int:
        return self._logical_groups * (len(self.tiles or ()) if self.groups_span_tiles else 1)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1]) // self.groups

    @property
    def groups_span_tiles(self) -> bool:
        """Whether the tiles share one gamma, so that a column sum has to cross them."""
        return self.tiles is not None and self.tile_axis >= self.group_axes

    @property
    def sums_stay_on_tile(self) -> bool:
        return self.tiles is not None and not self.groups_span_tiles

    def tensor(self, operand: Operand) -> Tensor:
        """The operand, with its groups in the order in which the tiles hold them."""
        rows = self.rows if Extent.PER_ROW in operand.extent else 1
        width = self.width if Extent.PER_COLUMN in operand.extent else 1
        return Tensor(operand.name, operand.dtype, self.groups, rows, width, self._order(operand))

    def summed_tensor(self, operand: Operand) -> Tensor:
        """The terms or the result of a column sum, whose order does not depend on placement."""
        if not self.groups_span_tiles:
            return self.tensor(operand)
        rows = math.prod(self.shape[self.group_axes : -1]) if operand.extent == Extent.FULL else 1
        return Tensor(operand.name, operand.dtype, self._logical_groups, rows, self.width)

    def working_tiles(self, device: Device) -> Sequence[int]:
        return range(device.num_tiles) if self.tiles is None else sorted(set(self.tiles))

    def share_out(self, per_group: int, device: Device) -> dict[int, range]:
        """Which pieces each tile gets, when every group has `per_group` of them."""
        if self.tiles is None:
            return deal(self.groups * per_group, range(device.num_tiles))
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

    def _order(self, operand: Operand) -> RowOrder | None:
        if self.tiles is None:
            return None
        if Extent.PER_ROW in operand.extent:
            return RowOrder(self.shape[:-1], self.tile_axis, self.shards_by_tile)
        if self.groups_span_tiles:
            return RowOrder((1, self._logical_groups), 0, (0,) * len(self.tiles))
        return RowOrder(self.shape[: self.group_axes], self.tile_axis, self.shards_by_tile)


def deal(count: int, tiles: Sequence[int]) -> dict[int, range]:
    """Contiguous shares of `count` pieces. The first tiles take what is left over."""
    each, extra = divmod(count, len(tiles))
    return {
        tile: range(i * each + min(i, extra), (i + 1) * each + min(i + 1, extra))
        for i, tile in enumerate(tiles[:count])
    }
