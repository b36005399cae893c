"""Moving shards between tiles, over the NoC or through the exchange."""

import math

import numpy as np

from tessella._integers import ceil_div
from tessella.kernels._building import Code
from tessella.kernels._layout import Layout, Operand
from tessella.kernels._request import MoveRequest
from tessella.numerics._expression import Extent
from tessella.sim import _program as ir

SOURCE, TARGET = "source", "target"


def move_program(request: MoveRequest) -> ir.Program:
    """Reads the tensor `SOURCE` and writes `TARGET`, as unsigned integers."""
    is_ipu = request.device.family == "ipu"
    page_shape = request.device._page_shape
    sources = _End(SOURCE, request, request.sources, page_shape)
    targets = _End(TARGET, request, request.targets, page_shape)
    sends: dict[int, Code] = {tile: [] for tile in sorted({*request.sources, *request.targets})}
    everyone = np.arange(len(request.targets))
    picks = everyone if request.picks is None else np.array(request.picks)
    for shard, tile in enumerate(request.sources):
        to = np.flatnonzero(picks == shard) if request.pattern == "shards" else everyone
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
        self, name: str, request: MoveRequest, tiles: tuple[int, ...], page_shape: tuple[int, int]
    ) -> None:
        holds_all = {("broadcast", TARGET): request.sources, ("gather", SOURCE): request.targets}
        holds_all["gather", TARGET] = request.sources
        self.pieces = len(holds_all.get((request.pattern, name), [0]))
        rows, width = math.prod(request.shape[:-1]), math.prod(request.shape[-1:])
        self.bands, self.columns = ceil_div(rows, page_shape[0]), ceil_div(width, page_shape[1])
        self.pages, self.tiles = self.bands * self.columns, np.array(tiles)
        layout = Layout((len(tiles), self.pieces, rows, width), request.device, 2, tiles)
        self.tensor = layout.tensor(Operand(name, Extent.FULL, f"uint{8 * request.element_bytes}"))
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
