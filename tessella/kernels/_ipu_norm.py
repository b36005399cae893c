"""Norm kernels on an IPU: each pass along a row is one six-worker vertex.

Placed operands are used where they lie. Plain ones are spread over all tiles, and come and go
through the exchange.
"""

import dataclasses

import jax.numpy as jnp

from tessella.kernels._building import (
    FIRST_BAND,
    Code,
    Shards,
    bytes_outside,
    group_by_share,
    in_chunks,
    repeat,
)
from tessella.kernels._ipu_sums import PAGE_SHAPE, ColumnSums
from tessella.kernels._job import Job, as_operand
from tessella.kernels._layout import Operand
from tessella.kernels._stages import Stage, stages
from tessella.numerics._arithmetic import IpuArithmetic
from tessella.numerics._expression import Extent, Node
from tessella.sim import _program as ir
from tessella.sim._index import Index, ceil_div

_LONGEST_CHUNK = 256 * IpuArithmetic.lanes
_ALIGNMENT_SLACK = 256


def ipu_program(job: Job, *, keep_rows: bool) -> ir.Program:
    """With `keep_rows` a row stays on the tile between passes; without, each fetches it again."""
    layout, row_stages = job.layout, stages(job.row_results, keep_rows=keep_rows)
    bands = layout.share_out(layout.rows, job.device)
    sums = ColumnSums(job)
    outside = bytes_outside(job, PAGE_SHAPE)
    spread = ir.Buffer("plain arrays", "uint8", ceil_div(outside, job.device.num_tiles))
    fullest = Shards(job, max(map(len, bands.values())), PAGE_SHAPE)
    free = job.device._usable_memory - _size([spread, *fullest.buffers, *sums.buffers])

    groups = group_by_share({t: (b, range(0)) for t, b in bands.items()}, sums.strips)
    shards = [Shards(job, share.bands, PAGE_SHAPE) for share in groups]
    rows = [
        _Rows(job, row_stages, share.bands, held, free, keep_rows)
        for share, held in zip(groups, shards, strict=True)
    ]
    first = _in_lockstep([each.code() for each in rows])
    second = _in_lockstep([sums.code(*pair) for pair in zip(groups, shards, strict=True)])
    cohorts = [
        shards[i].cohort(
            arguments,
            [spread, *rows[i].buffers, *(sums.buffers if share.strips else [])],
            {"supervisor": first[i] + second[i]},
        )
        for i, (share, arguments) in enumerate(groups.items())
    ]
    exchanges = _count_syncs(first[0] + second[0]) > 0
    return ir.Program(PAGE_SHAPE, cohorts, exchanges or layout.tiles is None)


def _size(buffers: list[ir.Buffer]) -> int:
    return sum(buffer.pages * jnp.dtype(buffer.dtype).itemsize for buffer in buffers)


def _count_syncs(code: Code) -> int:
    return sum(times for step, times in ir.executions(code) if isinstance(step, ir.Sync))


def _in_lockstep(codes: list[Code]) -> list[Code]:
    """A tile with less to do still takes part in every sync."""
    most = max(map(_count_syncs, codes))
    idle: Code = [ir.Sync()]
    return [code + repeat("idle", most - _count_syncs(code), lambda _: idle) for code in codes]


@dataclasses.dataclass(frozen=True)
class _Piece:
    """The part of one row that a vertex works on."""

    band: Index
    row_in_batch: Index
    column: Index
    columns: int


class _Rows:
    """One tile's buffers and code for its rows."""

    def __init__(
        self, job: Job, all_stages: list[Stage], bands: int, shards: Shards, free: int, whole: bool
    ) -> None:
        self.job, self.bands, self.shards, self.width = job, bands, shards, job.layout.width
        self.stages = all_stages if bands else []
        kept = [node for stage in self.stages for node in stage.keeps]
        self.kept = {
            node: ir.Buffer(
                f"kept {i}", node.dtype, self.width if node.extent == Extent.FULL else 1
            )
            for i, node in enumerate(kept)
        }
        free -= _size(list(self.kept.values()))
        self.inputs = list(dict.fromkeys(o for s in self.stages for o in self._inputs(s)))
        self.outputs = [operand for stage in self.stages for operand in self._outputs(stage)]
        self.whole = whole
        self.read_once = [
            operand
            for operand in self.inputs
            if whole and operand.extent == Extent.PER_COLUMN and job.layout.groups == 1
        ]

        def row_bytes(operands: list[Operand]) -> int:
            return sum(jnp.dtype(operand.dtype).itemsize for operand in operands)

        staged = self.inputs + self.outputs
        per_column = max(1, row_bytes(staged) - row_bytes(self.read_once))
        room = (free - _ALIGNMENT_SLACK - row_bytes(self.read_once) * self.width) // per_column
        lanes = IpuArithmetic.lanes
        self.batch = max(1, min(bands, room // self.width))
        self.chunk = min(self.width, _LONGEST_CHUNK, max(lanes, room - room % lanes))
        pages = self.batch * self.width if whole else self.chunk
        self.staging = {
            o: ir.Buffer(o.name, o.dtype, self.width if o in self.read_once else pages)
            for o in staged
        }

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [*self.staging.values(), *self.kept.values()]

    def _inputs(self, stage: Stage) -> list[Operand]:
        operands = (as_operand(node) for node in stage.loads if node.operation == "input")
        return [operand for operand in operands if not self.job.is_resident(operand)]

    def _outputs(self, stage: Stage) -> list[Operand]:
        return [r.operand for r in stage.results if not self.job.is_resident(r.operand)]

    def code(self) -> Code:
        """What goes out after one superstep shares its exchange with what comes in for the next."""
        if not self.staging:
            return repeat("row", self.bands, lambda band: self._whole_row(band, 0))
        if not self.whole:
            return [ir.Sync(), *repeat("row", self.bands, self._streamed_row), ir.Barrier()]
        parameters = (self._fetch(o, _Piece(0, 0, 0, self.width)) for o in self.read_once)
        batches = in_chunks("batch", self.bands, self.batch, self._batch)
        return [ir.Sync(), *parameters, *batches, ir.Barrier()]

    def _batch(self, batch: Index, rows: int) -> Code:
        first = batch * self.batch

        def ends(operand: Operand) -> tuple[ir.Window, ir.Span]:
            tensor = self.job.layout.tensor(operand)
            window = ir.Window(tensor, FIRST_BAND + first, 0, rows, self.width)
            return window, ir.Span(self.staging[operand], 0, window.pages)

        def fetch_parameters(row: Index) -> Code:
            piece = _Piece(first + row, row, 0, self.width)
            own = (o for o in self.inputs if o.extent != Extent.FULL and o not in self.read_once)
            return [self._fetch(operand, piece) for operand in own]

        return [
            *(ir.Transfer(*ends(o)) for o in self.inputs if o.extent == Extent.FULL),
            *repeat("row", rows, fetch_parameters),
            ir.Barrier(),
            *repeat("row", rows, lambda row: self._whole_row(first + row, row)),
            ir.Sync(),
            *(ir.Transfer(*reversed(ends(operand))) for operand in self.outputs),
        ]

    def _whole_row(self, band: Index, row_in_batch: Index) -> Code:
        piece = _Piece(band, row_in_batch, 0, self.width)
        return [self._vertex(stage, piece) for stage in self.stages]

    def _streamed_row(self, band: Index) -> Code:
        return [step for stage in self.stages for step in self._streamed_stage(stage, band)]

    def _streamed_stage(self, stage: Stage, band: Index) -> Code:
        if not self._inputs(stage) and not self._outputs(stage):
            return [self._vertex(stage, _Piece(band, 0, 0, self.width))]

        def superstep(chunk: Index, columns: int) -> Code:
            piece = _Piece(band, 0, chunk * self.chunk, columns)
            return [
                *(self._fetch(operand, piece) for operand in self._inputs(stage)),
                ir.Barrier(),
                self._vertex(stage, piece),
                ir.Sync(),
                *(ir.Transfer(*reversed(self._ends(o, piece))) for o in self._outputs(stage)),
            ]

        return in_chunks("chunk", self.width, self.chunk, superstep)

    def _fetch(self, operand: Operand, piece: _Piece) -> ir.Transfer:
        return ir.Transfer(*self._ends(operand, piece))

    def _ends(self, operand: Operand, piece: _Piece) -> tuple[ir.Window | ir.Span, ir.Span]:
        outside = self.shards.place(operand, piece.band, piece.column, piece.columns)
        return outside, self._span(operand, piece)

    def _span(self, operand: Operand, piece: _Piece) -> ir.Span:
        if operand in self.staging:
            start = 0 if operand in self.read_once else piece.row_in_batch * self.width
            return ir.Span(self.staging[operand], start, piece.columns)
        if operand.extent == Extent.PER_ROW:
            return self.shards.span(operand, piece.band, 0, 1)
        return self.shards.span(operand, piece.band, piece.column, piece.columns)

    def _vertex(self, stage: Stage, piece: _Piece) -> ir.Compute:
        def source(node: Node) -> ir.Span:
            if node in self.kept:
                return ir.Span(self.kept[node], 0, self.kept[node].pages)
            return self._span(as_operand(node), piece)

        loads = tuple((node, source(node)) for node in stage.loads)
        stores = [(result.node, self._span(result.operand, piece)) for result in stage.results]
        stores += [(node, source(node)) for node in stage.keeps]
        columns = piece.columns if stage.is_sweep else 1
        return ir.Compute(loads, tuple(stores), stage.means, columns=columns, terms=columns)
