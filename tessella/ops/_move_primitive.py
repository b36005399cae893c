"""The primitive that moves shards between tiles."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.interpreters import mlir

from tessella.chips._description import Device
from tessella.kernels._request import MoveRequest, Pattern
from tessella.ops import _meshes
from tessella.ops._arrays import is_symbolic
from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import lower_tagged
from tessella.planning._plan import check_fit


@dataclasses.dataclass(frozen=True)
class Move:
    """The move primitive's parameter. The primitive leaves values as they are."""

    pattern: Pattern
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    shard_rank: int
    device: Device
    picks: tuple[int, ...] | None = None
    """Shards with the same number are copies of one, which is sent once."""
    sends_all: bool = False
    """Also the shards that stay on their tiles."""

    def bind(self, x: Any) -> Any:
        stays = self.pattern == "shards" and not self._moving
        return x if is_zero(x) or stays else _move_p.bind(x, move=self)[0]

    @property
    def _moving(self) -> list[int]:
        ends = enumerate(zip(self.sources, self.targets, strict=True))
        return [i for i, (source, target) in ends if self.sends_all or source != target]

    def tile_axes(self, rank: int) -> range:
        end = rank - self.shard_rank
        return range(end - (1 if self.pattern == "shards" else 2), end)

    def request(self, aval: Any) -> MoveRequest:
        shape, axes = _meshes.shape_on_chip(aval), self.tile_axes(aval.ndim)
        batch, shard = shape[: axes.start], shape[axes.stop :]
        sources, targets, picks = self.sources, self.targets, None
        if self.pattern == "shards":
            numbers = [i if self.picks is None else self.picks[i] for i in self._moving]
            sent = dict(zip(numbers, (sources[i] for i in self._moving), strict=True))
            sources, targets = tuple(sent.values()), tuple(targets[i] for i in self._moving)
            places = {number: place for place, number in enumerate(sent)}
            picks = tuple(map(places.__getitem__, numbers)) if len(sent) < len(numbers) else None
        return MoveRequest(
            pattern=self.pattern,
            shape=(math.prod(batch), *shard) if batch else shard,
            dtype=aval.dtype.name,
            element_bytes=aval.dtype.itemsize,
            sources=sources,
            targets=targets,
            picks=picks,
            device=self.device,
        )

    def transposed(self) -> "Move":
        reverse: dict[Pattern, Pattern] = {"broadcast": "gather", "gather": "broadcast"}
        pattern = reverse.get(self.pattern, self.pattern)
        return dataclasses.replace(
            self, pattern=pattern, sources=self.targets, targets=self.sources, picks=None
        )


def _abstract_eval(x: Any, *, move: Move) -> list[Any]:
    if not is_symbolic(x.shape):
        check_fit(move.request(x))
    return [x]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, *, move: Move) -> Any:
    aval: Any = ctx.avals_in[0]
    tag = _meshes.why_unpriced(ctx, move.tile_axes(aval.ndim)) or move.request(aval)
    return lower_tagged(ctx, [x], tag, lambda x: [x])


def _batch(args: Sequence[Any], dims: Sequence[int], *, move: Move) -> Any:
    return [move.bind(jnp.moveaxis(args[0], dims[0], 0))], [0]


_move_p = define_primitive(
    "tile_move",
    abstract_eval=_abstract_eval,
    lowering=_lowering,
    batch=_batch,
    jvp=lambda primals, tangents, *, move: ([move.bind(*primals)], [move.bind(*tangents)]),
    transpose=lambda cotangents, x, *, move: [move.transposed().bind(*cotangents)],
)
