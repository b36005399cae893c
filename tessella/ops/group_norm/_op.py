"""ttnn's GroupNorm. A core masks out one group at a time, and the cores share its statistics."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor, interleaved_l1, usual_shardings
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._rings import BLOCK, emptied, filled, ring
from tessella.sim import _program as ir

_SWEEPS = (
    [("mul", 2), ("reduce", 1)],
    [("add", 1), ("mul", 2), ("square", 2), ("reduce", 1)],
    [("mul", 1), ("add", 2)],
)


class GroupNorm(StockOp, kw_only=True):
    """Its arrays are [examples, positions, channels]."""

    kind = "group_norm"
    groups: Annotated[int, "groups"]

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """It takes the examples first and the channels last."""
        return self.can_move and order[0] == 0

    def in_order(self, order: tuple[int, ...], shapes: Sequence[tuple[int, ...]]) -> Self:
        def by_channels(x: Tensor) -> Tensor:
            examples, channels = x.shape[0], shapes[0][-1]
            return dataclasses.replace(
                x, shape=(examples, x.size // (examples * channels), channels)
            )

        operands, results = (list(map(by_channels, each)) for each in (self.operands, self.results))
        return self.relocated(operands, results)

    def backward(self, varied: Sequence[bool]) -> Op | None:
        return None if self.is_backward else self.differentiated([any(varied)])

    def tensix(self) -> list[ir.Program]:
        x, examples = self.operands[0], self.result.shape[0]
        home = x.home if x.shard else usual_shardings(x, self.device, self.cores)[:2][-1]
        shards = x.at(home).shards
        bands, columns = map(len, next(iter(shards.values())))
        across = ceil_div(x.columns, columns)
        # A core with several examples takes them in turn, and otherwise shares one with a team.
        turns, team = (
            ceil_div(examples * across, len(shards)),
            max(len(shards) // across // examples, 1),
        )
        pages = ceil_div(bands, turns) * ceil_div(ceil_div(x.shape[-1], self.groups), PAGE)
        pipe, out = ring("in", x.dtype, 2 * BLOCK), ring("out", self.result.dtype, 2 * BLOCK)
        partials = pieces.burst("partials", x.at(interleaved_l1(self.device)), team, 2 * PAGE)
        total = ir.Burst("statistic", 1, x.page_bytes, "multicast")
        shared: Code = [partials, ir.Barrier(), total, ir.Barrier()] if team > 1 else []

        def sweep(listed: Sequence[tuple[str, int]]) -> Code:
            def block(count: int) -> Code:
                return emptied([] if x.shard else [pipe], count, pieces.passes(self, listed, count))

            return pieces.blocks(pages, 1 if x.shard else BLOCK, block)

        mean, variance, scale = map(sweep, _SWEEPS)
        group = [
            *mean,
            *shared,
            *variance,
            *shared,
            *pieces.passes(self, [("rsqrt", 1)], 1),
            *scale,
        ]
        groups = turns * ceil_div(self.groups, across) * self.passes
        read = pieces.blocks(pages, BLOCK, lambda count: pieces.read(pipe, x, count))
        in_place = x.shard and self.result.home == x.home

        def affine(count: int) -> Code:
            return filled([] if in_place else [out], count, pieces.passes(self, _SWEEPS[-1], count))

        writes = pieces.blocks(
            bands * columns, BLOCK, lambda n: pieces.written(out, self.result, n)
        )
        code = pieces.threads(
            [] if x.shard else repeat("sweep", groups * len(_SWEEPS), lambda _: read),
            [ir.Repeat("group", groups, group), *pieces.blocks(bands * columns, BLOCK, affine)],
            [] if in_place else writes,
        )
        return [pieces.program(self, [pieces.cohort(self, list(shards), [pipe, out], code)])]

    def ipu_spread(self) -> vertices.SpreadWork:
        workers, working, _ = vertices.spread_elements(self)
        own, dtype = ceil_div(self.result.size, workers), self.dtype
        team = ceil_div(workers, self.result.shape[0] * self.groups)
        total = vertices.sums(dtype, 1, own, True) + vertices.across_tiles(
            Tensor((1,), dtype), team
        )
        total += vertices.exchange("statistic", 4)
        scalar, square, affine = (
            ir.Operate(n, own, (dtype,), dtype) for n in ("scalar", "mul", "scaled_add")
        )
        code = [*total, scalar, square, *total, scalar, affine]
        return vertices.SpreadWork(workers, working, code * self.passes)
