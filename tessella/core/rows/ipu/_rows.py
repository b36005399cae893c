"""An IPU tile's passes over its rows."""

import dataclasses

from tessella._frozen import Frozen
from tessella.chips._formats import size_in_bytes
from tessella.core.programs._building import FIRST_COLUMN, Code, Share, in_chunks, repeat
from tessella.core.programs._layout import Operand
from tessella.core.rows._job import Job, as_operand
from tessella.core.rows._shards import Shards
from tessella.core.rows._stages import Stage
from tessella.numerics._arithmetic import IpuArithmetic
from tessella.numerics._expression import Extent, Node
from tessella.sim import _program as ir
from tessella.sim._index import Index

LONGEST_CHUNK = 256 * IpuArithmetic.lanes
_ALIGNMENT_SLACK = 256


def size_of(buffers: list[ir.Buffer]) -> int:
    return sum(buffer.pages * size_in_bytes(1, buffer.dtype) for buffer in buffers)


class Piece(Frozen):
    """The part of one row that a vertex works on."""

    band: Index
    row_in_batch: Index
    column: Index
    columns: int


class IpuRows:
    """One tile's buffers and code, if it needs no other tile's part of a row."""

    def __init__(
        self,
        job: Job,
        all_stages: list[Stage],
        share: Share,
        shards: Shards,
        free: int,
        whole: bool,
    ) -> None:
        self.job, self.share, self.shards, self.width = job, share, shards, max(share.width, 1)
        self.stages = all_stages if share.bands else []
        kept = [node for stage in self.stages for node in stage.keeps]
        self.kept = {
            node: ir.Buffer(f"kept {i}", node.dtype, _length(node.extent, self.width))
            for i, node in enumerate(kept)
        }
        free -= size_of(list(self.kept.values()))
        self.inputs = list(dict.fromkeys(o for s in self.stages for o in self._inputs(s)))
        self.outputs = [operand for stage in self.stages for operand in self._outputs(stage)]
        self.whole = whole
        self.read_once = [
            operand
            for operand in self.inputs
            if whole and operand.extent == Extent.PER_COLUMN and job.layout.groups == 1
        ]

        def row_bytes(operands: list[Operand], width: int) -> int:
            return sum(size_in_bytes(1, o.dtype) * _length(o.extent, width) for o in operands)

        staged = self.inputs + self.outputs
        each_row = [operand for operand in staged if operand not in self.read_once]
        free -= _ALIGNMENT_SLACK + row_bytes(self.read_once, self.width)
        fitting = free // max(row_bytes(each_row, self.width), 1)
        self.batch = max(1, min(share.bands, fitting)) if whole and share.band_step == 1 else 1
        lanes, statistics = IpuArithmetic.lanes, row_bytes(each_row, 0)
        room = (free - statistics) // max(row_bytes(each_row, 1) - statistics, 1)
        self.chunk = min(self.width, LONGEST_CHUNK, max(lanes, room - room % lanes))
        self.staging = {
            o: ir.Buffer(
                f"{o.name} at {o.first_column}" if o.first_column else o.name,
                o.dtype,
                _length(o.extent, self.width if whole else self.chunk)
                * (1 if o in self.read_once else self.batch),
            )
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
        bands = self.share.bands
        if not self.staging:
            return repeat("row", bands, lambda band: self._whole_row(band, 0))
        if not self.whole:
            return [ir.Sync(), *repeat("row", bands, self._streamed_row), ir.Barrier()]
        parameters = (
            ir.Transfer(*self._ends(o, Piece(0, 0, 0, self.width))) for o in self.read_once
        )
        batches = in_chunks("batch", bands, self.batch, self._batch)
        return [ir.Sync(), *parameters, *batches, ir.Barrier()]

    def _batch(self, batch: Index, rows: int) -> Code:
        first = batch * self.batch

        def copies(operands: list[Operand], outward: bool) -> Code:
            def copy(ends: tuple[ir.Window, ir.Span]) -> ir.Transfer:
                return ir.Transfer(ends[1], ends[0]) if outward else ir.Transfer(*ends)

            def copy_row(row: Index) -> Code:
                piece = Piece(first + row, row, 0, self.width)
                return [copy(self._ends(o, piece)) for o in operands if not self._is_block(o)]

            piece = Piece(first, 0, 0, self.width)
            blocks = [copy(self._ends(o, piece, rows)) for o in operands if self._is_block(o)]
            return [*blocks, *repeat("row", rows, copy_row)]

        return [
            *copies([o for o in self.inputs if o not in self.read_once], outward=False),
            ir.Barrier(),
            *repeat("row", rows, lambda row: self._whole_row(first + row, row)),
            ir.Sync(),
            *copies(self.outputs, outward=True),
        ]

    def _is_block(self, operand: Operand) -> bool:
        """Whether a batch of its rows is one rectangle, in the order in which they are staged."""
        return Extent.PER_ROW in operand.extent and operand.name not in self.job.layout.transposed

    def _whole_row(self, band: Index, row_in_batch: Index) -> Code:
        piece = Piece(band, row_in_batch, 0, self.width)
        return [self._vertex(stage, piece) for stage in self.stages]

    def _streamed_row(self, band: Index) -> Code:
        return [step for stage in self.stages for step in self._streamed_stage(stage, band)]

    def _streamed_stage(self, stage: Stage, band: Index) -> Code:
        if not self._inputs(stage) and not self._outputs(stage):
            return [self._vertex(stage, Piece(band, 0, 0, self.width))]

        def superstep(chunk: Index, columns: int) -> Code:
            piece = Piece(band, 0, chunk * self.chunk, columns)
            return [
                *(ir.Transfer(*self._ends(operand, piece)) for operand in self._inputs(stage)),
                ir.Barrier(),
                self._vertex(stage, piece),
                ir.Sync(),
                *(ir.Transfer(*self._ends(o, piece)[::-1]) for o in self._outputs(stage)),
            ]

        return in_chunks("chunk", self.width if stage.is_sweep else 1, self.chunk, superstep)

    def _ends(self, operand: Operand, piece: Piece, rows: int = 1) -> tuple[ir.Window, ir.Span]:
        columns = _length(operand.extent, piece.columns)
        window = self.shards.window(operand, piece.band, piece.column, columns, rows)
        return window, dataclasses.replace(self._span(operand, piece), pages=window.pages)

    def _span(self, operand: Operand, piece: Piece) -> ir.Span:
        columns = _length(operand.extent, piece.columns)
        if operand not in self.staging:
            return self.shards.span(operand, piece.band, piece.column, columns)
        row = 0 if operand in self.read_once else piece.row_in_batch
        return ir.Span(self.staging[operand], row * _length(operand.extent, self.width), columns)

    def _vertex(self, stage: Stage, piece: Piece) -> ir.Compute:
        def source(node: Node) -> ir.Span:
            if node in self.kept:
                return ir.Span(self.kept[node], 0, self.kept[node].pages)
            return self._span(as_operand(node), piece)

        loads = tuple((node, source(node)) for node in stage.loads)
        stores = [(result.node, self._span(result.operand, piece)) for result in stage.results]
        stores += [(node, source(node)) for node in stage.keeps]
        columns = piece.columns if stage.is_sweep else 1
        first = FIRST_COLUMN + piece.column
        return ir.Compute(
            loads, tuple(stores), stage.means, columns=columns, terms=columns, first_column=first
        )


def _length(extent: Extent, width: int) -> int:
    return width if Extent.PER_COLUMN in extent else 1
