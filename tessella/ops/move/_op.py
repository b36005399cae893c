"""Shards go from some tiles to others, over the NoC or through the exchange."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import numpy as np

from tessella._integers import ceil_div
from tessella.arrays._tile_sharded import TileShardedArray
from tessella.chips._description import Device
from tessella.core import _meshes
from tessella.core._op import PrimitiveOp
from tessella.core._primitive import Linear
from tessella.core._tensor import Tensor, Tiles
from tessella.core.programs._building import Code
from tessella.core.programs._layout import SOURCE, TARGET, Layout, Operand
from tessella.numerics._expression import Extent
from tessella.sim import _program as ir

Pattern = Literal["shards", "broadcast", "gather"]


class Move(PrimitiveOp, Linear):
    """One to one, or every shard to every target (`broadcast`), or the reverse (`gather`)."""

    kind, name, primitive_name, only_moves = "move", "tile_move", "tile_move", True
    has_large_programs = True  # one from every tile to every tile is 50 MB
    pattern: Annotated[Pattern, "pattern"]
    sources: Annotated[Tiles, "sources"]
    targets: Annotated[Tiles, "targets"]
    device: Annotated[Device, "device"]
    shard_rank: int = 0
    picks: Annotated[tuple[int, ...] | None, "picks"] = None
    """Which of the sources each target gets, if some get the same one."""
    shape: Annotated[tuple[int, ...], "shape"] = ()
    """Of one shard."""
    dtype: Annotated[str, "dtype"] = ""
    element_bytes: Annotated[int, "element_bytes"] = 0

    @classmethod
    def picking(
        cls, x: TileShardedArray, picks: Iterable[int], targets: Tiles, copies: bool
    ) -> Self:
        """A shard is sent once, and unless it `copies`, not to its own tile."""
        moving = [(i, t) for i, t in zip(picks, targets, strict=True) if copies or x.tiles[i] != t]
        places = {i: place for place, i in enumerate(dict(moving))}
        sources, targets = tuple(x.tiles[i] for i in places), tuple(t for _, t in moving)
        shared = tuple(places[i] for i, _ in moving) if len(places) < len(moving) else None
        return cls("shards", sources, targets, x.device, x._shard_rank, shared)

    @property
    def strategy(self) -> str:
        return self.pattern

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (Tensor(self.shape, self.dtype),)

    operands = results

    def programs(self) -> list[ir.Program]:
        return [_program(self)]

    def way_out(self) -> str:
        return "move smaller shards, or fewer to each tile"

    def is_idle(self, x: Any) -> bool:
        return not self.targets

    def whole_axes(self, rank: int) -> range:
        end = rank - self.shard_rank
        return range(end - (1 if self.pattern == "shards" else 2), end)

    def sized(self, *avals: Any) -> Self:
        (x,) = avals
        shape, axes = _meshes.shape_on_chip(x), self.whole_axes(x.ndim)
        batch, shard = shape[: axes.start], shape[axes.stop :]
        shape = (math.prod(batch), *shard) if batch else shard
        return dataclasses.replace(
            self, shape=shape, dtype=x.dtype.name, element_bytes=x.dtype.itemsize, shard_rank=0
        )

    def reverse(self, aval: Any) -> "Move":
        reverse: dict[Pattern, Pattern] = {"broadcast": "gather", "gather": "broadcast"}
        pattern = reverse.get(self.pattern, self.pattern)
        sources = tuple(self.sources[i] for i in self.picks) if self.picks else self.sources
        return Move(pattern, self.targets, sources, self.device, self.shard_rank)


def _program(op: Move) -> ir.Program:
    """Reads the tensor `SOURCE` and writes `TARGET`, as unsigned integers."""
    is_ipu = op.device.family == "ipu"
    page_shape = op.device._page_shape
    sources = _End(SOURCE, op, op.sources, page_shape)
    targets = _End(TARGET, op, op.targets, page_shape)
    sends: dict[int, Code] = {tile: [] for tile in sorted({*op.sources, *op.targets})}
    everyone = np.arange(len(op.targets))
    picks = everyone if op.picks is None else np.array(op.picks)
    for shard, tile in enumerate(op.sources):
        to = np.flatnonzero(picks == shard) if op.pattern == "shards" else everyone
        starts = sources.starts(np.full_like(to, shard), to)
        target_starts = targets.starts(to, np.full_like(to, shard))
        buffer, tiles = sources.buffer(tile), targets.tiles[to]
        sends[tile].append(ir.Send(buffer, starts, tiles, TARGET, target_starts, sources.pages))

    cohorts = []
    for tile, code in sends.items():
        ends = [end for end in (sources, targets) if tile in end.shares]
        # An exchange begins with a sync. On Tensix one at the end tells the receivers to go on.
        code = [ir.Sync(), *code, ir.Barrier()] if is_ipu else [*code, ir.Barrier(), ir.Sync()]
        cohorts.append(
            ir.Cohort(
                {tile: {}},
                [end.buffer(tile) for end in ends],
                {"supervisor" if is_ipu else "writer": code},
                [ir.Transfer(*sources.held(tile))] if sources in ends else [],
                [ir.Transfer(*targets.held(tile)[::-1])] if targets in ends else [],
            )
        )
    return ir.Program(page_shape, cohorts, synchronises_chip=is_ipu)


class _End:
    """The shards at one end of a move. A shard is one piece, or one for each of the other end's."""

    def __init__(
        self, name: str, op: Move, tiles: tuple[int, ...], page_shape: tuple[int, int]
    ) -> None:
        holds_all = {("broadcast", TARGET): op.sources, ("gather", SOURCE): op.targets}
        holds_all["gather", TARGET] = op.sources
        self.pieces = len(holds_all.get((op.pattern, name), [0]))
        rows, width = math.prod(op.shape[:-1]), math.prod(op.shape[-1:])
        self.bands, self.columns = ceil_div(rows, page_shape[0]), ceil_div(width, page_shape[1])
        self.pages, self.tiles = self.bands * self.columns, np.array(tiles)
        layout = Layout((len(tiles), self.pieces, rows, width), op.device, 2, tiles)
        self.tensor = layout.tensor(Operand(name, Extent.FULL, f"uint{8 * op.element_bytes}"))
        self.shares = layout.share_out(self.bands)
        first_on_tile = np.array([self.shares[tile].start for tile in tiles]) * self.columns
        self.offsets = np.argsort(layout.shards_by_tile) * self.pieces * self.pages - first_on_tile

    def starts(self, shards: np.ndarray, others: np.ndarray) -> np.ndarray:
        starts: np.ndarray = self.offsets[shards] + others % self.pieces * self.pages
        return starts

    def buffer(self, tile: int) -> ir.Buffer:
        return ir.Buffer(self.tensor.name, self.tensor.dtype, len(self.shares[tile]) * self.columns)

    def held(self, tile: int) -> tuple[ir.Window, ir.Span]:
        bands = self.shares[tile]
        window = ir.Window(self.tensor, bands.start, 0, len(bands), self.columns)
        return window, ir.Span(self.buffer(tile), 0, window.pages)
