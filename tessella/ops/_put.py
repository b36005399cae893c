"""Placing arrays on tiles. The host places a plain array for free; a placed one has to move."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.typing import ArrayLike

from tessella.arrays._grid_sharded import GridShardedArray
from tessella.arrays._placement import common_device
from tessella.arrays._tile_sharded import TileShardedArray, checked_tiles
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import Device
from tessella.errors import PlacementError, TileMemoryError
from tessella.kernels._request import MoveRequest, Pattern
from tessella.ops import _meshes
from tessella.ops._arrays import as_array, is_symbolic
from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import lower_tagged
from tessella.planning._plan import check_fit

_Placeable = ArrayLike | TileShardedArray | jax.ShapeDtypeStruct


def tile_put_sharded(
    x: _Placeable, tiles: Iterable[int], device: DeviceLike = None
) -> TileShardedArray:
    """Puts `x[i]` on tile `tiles[i]`. If x is on other tiles, moving it costs cycles."""
    _check_not_on_grid(x)
    if not isinstance(x, TileShardedArray):
        values = x if isinstance(x, jax.ShapeDtypeStruct) else as_array("x", x)
        return _checked_size(TileShardedArray(values, tiles, device))
    targets = checked_tiles(tiles, common_device([("x", x)], device))
    if len(targets) != len(x.tiles):
        raise PlacementError(
            f"x has {len(x.tiles)} shards but {len(targets)} tiles are given; give one tile for "
            "each shard, or reshape x.array and place that"
        )
    if targets == x.tiles:
        return x
    move = _Move("shards", x.tiles, targets, x._shard_rank, x.device)
    return TileShardedArray._unchecked(
        move.bind(as_array("x", x)), targets, x.device, x._shard_rank
    )


def tile_put_replicated(
    x: _Placeable, tiles: Iterable[int], device: DeviceLike = None
) -> TileShardedArray:
    """Puts all of x on each tile, as [tiles, *x.shape]. If x is placed, that costs cycles."""
    _check_not_on_grid(x)
    chip = common_device([("x", x)], device)
    targets = checked_tiles(tiles, chip)
    if isinstance(x, jax.ShapeDtypeStruct):
        return tile_put_sharded(
            jax.ShapeDtypeStruct((len(targets), *x.shape), x.dtype), targets, chip
        )
    array = as_array("x", x)
    axis = x._tile_axis if isinstance(x, TileShardedArray) else 0
    shape = (*array.shape[:axis], len(targets), *array.shape[axis:])
    copies = jnp.broadcast_to(jnp.expand_dims(array, axis), shape)
    if isinstance(x, TileShardedArray):
        copies = _Move("broadcast", x.tiles, targets, x._shard_rank, chip).bind(copies)
    return _checked_size(TileShardedArray._unchecked(copies, targets, chip, array.ndim - axis))


def _check_not_on_grid(x: object) -> None:
    if isinstance(x, GridShardedArray):
        raise PlacementError(
            f"x is {x._whereabouts}; move it with grid_put, or pass x.array to take it through "
            "the host, which is not counted"
        )


def _checked_size(placed: TileShardedArray) -> TileShardedArray:
    shape = _meshes.shape_on_chip(jax.typeof(placed.array))
    if is_symbolic(shape):
        return placed
    ((tile, shards),) = collections.Counter(placed.tiles).most_common(1)
    size = math.prod(shape) // len(placed.tiles) * shards * placed.dtype.itemsize
    if size > placed.device._usable_memory:
        raise TileMemoryError(
            f"{placed.dtype} of shape {placed.shape} puts {size:,} bytes on tile {tile}, and "
            f"{placed.device} has {placed.device._usable_memory:,}; shard it over more tiles"
        )
    return placed


@dataclasses.dataclass(frozen=True)
class _Move:
    """The move primitive's parameter. The primitive leaves values as they are."""

    pattern: Pattern
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    shard_rank: int
    device: Device

    def bind(self, x: Any) -> Any:
        return x if is_zero(x) else _move_p.bind(x, move=self)[0]

    def tile_axes(self, rank: int) -> range:
        end = rank - self.shard_rank
        return range(end - (1 if self.pattern == "shards" else 2), end)

    def request(self, aval: Any) -> MoveRequest:
        shape, axes = _meshes.shape_on_chip(aval), self.tile_axes(aval.ndim)
        batch, shard = shape[: axes.start], shape[axes.stop :]
        return MoveRequest(
            pattern=self.pattern,
            shape=(math.prod(batch), *shard) if batch else shard,
            dtype=aval.dtype.name,
            element_bytes=aval.dtype.itemsize,
            sources=self.sources,
            targets=self.targets,
            device=self.device,
        )

    def transposed(self) -> "_Move":
        reverse: dict[Pattern, Pattern] = {"broadcast": "gather", "gather": "broadcast"}
        pattern = reverse.get(self.pattern, self.pattern)
        return _Move(pattern, self.targets, self.sources, self.shard_rank, self.device)


def _abstract_eval(x: Any, *, move: _Move) -> list[Any]:
    if not is_symbolic(x.shape):
        check_fit(move.request(x))
    return [x]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, *, move: _Move) -> Any:
    aval: Any = ctx.avals_in[0]
    tag = _meshes.why_unpriced(ctx, move.tile_axes(aval.ndim)) or move.request(aval)
    return lower_tagged(ctx, [x], tag, lambda x: [x])


def _batch(args: Sequence[Any], dims: Sequence[int], *, move: _Move) -> Any:
    return [move.bind(jnp.moveaxis(args[0], dims[0], 0))], [0]


_move_p = define_primitive(
    "tile_move",
    abstract_eval=_abstract_eval,
    lowering=_lowering,
    batch=_batch,
    jvp=lambda primals, tangents, *, move: ([move.bind(*primals)], [move.bind(*tangents)]),
    transpose=lambda cotangents, x, *, move: [move.transposed().bind(*cotangents)],
)
