"""A reduction, which is priced alike whether it adds or compares."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Tensor, Tiles
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._rings import BLOCK, emptied, filled, ring
from tessella.ops.copy._op import Copy
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir


class Reduce(StockOp, kw_only=True):
    kind, has_operand_shape = "reduce", True
    axes: Annotated[tuple[int, ...], "axes"]
    across_tiles: Annotated[bool, "across_tiles"] = False
    """Whether the tiles' results are then added up."""
    is_filled: bool = False
    """Whether it is the kernel alone, after the launch that fills the padding."""
    workers: int = 6
    """The fewest results on an IPU's tile at which each of its workers makes its own."""

    def defaults(self) -> dict[str, Any]:
        is_wormhole = self.device.architecture == "Wormhole"
        return {"math_fidelity": "HiFi3" if is_wormhole else "HiFi4", "fp32_accumulate": True}

    @property
    def is_like_ttsims(self) -> bool:
        rank = len(self.shape)
        return self.is_bfloat16 and self.axes in ((rank - 1,), (rank - 2,))

    @property
    def writes_its_operands_format(self) -> bool:
        return True

    @property
    def working_format(self) -> str | None:
        """ttnn's versions differ in what they make of a block float that has padding."""
        name = super().working_format
        return "bfloat16" if name in BLOCK_FLOATS and self._edge() else name

    def _edge(self) -> Tensor | None:
        """Returns the pages whose padding ttnn fills before it reduces them, if there are any."""
        *rows, width = 1, *self.shape
        terms = math.prod(self.shape[axis] for axis in self.axes if axis < len(self.shape) - 1)
        x, height = self.operands[0], terms if terms > 1 else math.prod(rows)
        pages = bool(width % PAGE) * x.bands
        pages += bool(height % PAGE) * x.columns * (math.prod(rows) // max(height, 1))
        return Tensor((pages * PAGE, PAGE), x.dtype, x.home) if pages else None

    def expanded(self) -> Sequence[Op]:
        if len(self.operands) > 1:
            terms = self.operands[0].at(None)
            multiply = self.launching(Elementwise, name="mul", operands=self.operands, result=terms)
            return [multiply, *self.relocated([terms], self.results).expanded()]
        edge = self._edge() if self.device.family == "tensix" and not self.is_filled else None
        if edge is None:
            return [self]
        fill = self.launching(Copy, name="fill_pad", operands=(edge,), result=edge)
        return [fill, dataclasses.replace(self, is_filled=True)]

    def temporaries(self) -> Sequence[int]:
        """The padding is filled in place. Of two launches, the first writes beside its operand."""
        x = self.operands[0]
        has_two = len(self.axes) > 1 and len(self.shape) - 1 in self.axes
        return [dataclasses.replace(x, shape=(*x.shape[:-1], 1)).bytes_on_a_core] if has_two else []

    def config(self) -> dict[str, str]:
        keywords = super().config()
        return keywords and keywords | {"compute_kernel_config": self.compute_config}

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
