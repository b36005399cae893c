"""A reduction, which is priced alike whether it adds or compares."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Tensor, Tiles
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._rings import BLOCK, emptied, filled, ring
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir


class Reduce(StockOp, kw_only=True):
    kind, has_operand_shape = "reduce", True
    axes: Annotated[tuple[int, ...], "axes"]
    across_tiles: Annotated[bool, "across_tiles"] = False
    """Whether the tiles' results are then added up."""
    workers: int = 6
    """The fewest results on an IPU's tile at which each of its workers makes its own."""

    def defaults(self) -> dict[str, Any]:
        is_wormhole = self.device.architecture == "Wormhole"
        return {"math_fidelity": "HiFi3" if is_wormhole else "HiFi4", "fp32_accumulate": True}

    @property
    def is_like_ttsims(self) -> bool:
        rank = len(self.shape)
        return self.is_bfloat16 and self.axes in ((rank - 1,), (rank - 2,))

    def expanded(self) -> Sequence[Op]:
        if len(self.operands) == 1:
            return [self]
        terms = self.operands[0].at(None)
        multiply = self.launching(Elementwise, name="mul", operands=self.operands, result=terms)
        return [multiply, self.relocated([terms], self.results)]

    def variants(self) -> Sequence[Self]:
        is_spread = self.device.family == "ipu" and not self.tiles
        return [self, dataclasses.replace(self, workers=1)] if is_spread else [self]

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return one_shard_each(first_axes, tiles)

    def for_shards(self, tiles: Tiles) -> Self:
        own, is_across = super().for_shards(tiles), 0 in self.axes
        return dataclasses.replace(own, result=self.result, across_tiles=True) if is_across else own

    @property
    def result_tiles(self) -> Tiles | None:
        return None if self.across_tiles else self.tiles

    @property
    def published_kind(self) -> str:
        return super().published_kind and "sum"

    def tensix(self) -> list[ir.Program]:
        return _tensix_programs(self)

    def ipu_shard(self) -> Code:
        return vertices.sums(self.dtype, *vertices.reduction(self.operands[0], self.axes))

    def ipu_gathering(self, tiles: int) -> Code:
        return vertices.across_tiles(self.result, tiles) if self.across_tiles else []

    def ipu_spread(self) -> vertices.SpreadWork:
        rows, terms, contiguous = vertices.reduction(self.operands[0], self.axes)
        teams = min(rows, self.cores)
        members = max(min(self.cores // teams, terms // 1024), 1)
        own = Tensor((ceil_div(rows, teams),), self.result.dtype)
        own_terms = ceil_div(terms, members)
        size = vertices.bytes_of(self.operands[0], own.size * own_terms)
        code = [
            *vertices.exchange("x", size),
            *vertices.sums(self.dtype, own.size, own_terms, contiguous, self.workers),
            *vertices.across_tiles(own, members),
            *vertices.exchange("result", vertices.bytes_of(own), writes=True),
        ]
        return vertices.SpreadWork(teams * members, size, code)


def _tensix_programs(op: Reduce) -> list[ir.Program]:
    """One core makes each page of the result. The last axis is reduced first, on its own."""
    (source,), last = op.operands, len(op.operands[0].shape) - 1
    elements = math.prod(source.shape[axis] for axis in op.axes)
    if last in op.axes and elements > source.shape[-1]:
        rows = Tensor((*source.shape[:-1], 1), op.result.dtype)
        first = dataclasses.replace(op, result=rows, axes=(last,))
        second = dataclasses.replace(op, operands=(rows,), axes=op.axes[:-1])
        return [*_tensix_programs(first), *_tensix_programs(second)]
    kept = tuple(1 if axis in op.axes else size for axis, size in enumerate(source.shape))
    result = dataclasses.replace(op.result, shape=kept)
    terms = ceil_div(source.pages, result.pages)
    operation = "reduce" if {last, last - 1} & set(op.axes) else "add"
    rings = ring("in", source.dtype, 2 * BLOCK), ring("out", result.dtype, 2)

    def add(pages: int) -> Code:
        operate = ir.Operate(operation, pages, (source.dtype,), None, op.phases)
        return emptied(rings[:1], pages, [operate])

    page = pieces.threads(
        pieces.blocks(terms, BLOCK, functools.partial(pieces.read, rings[0], source)),
        filled(rings[1:], 1, [ir.Configure(), *pieces.blocks(terms, BLOCK, add)]),
        pieces.written(rings[1], result, 1),
    )
    return [pieces.dealt(op, result.pages, rings, page)]
