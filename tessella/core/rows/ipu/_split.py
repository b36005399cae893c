"""An IPU tile's passes over its part of rows that a team shares.

Each member leaves the terms of a mean in its own memory. The leader gathers them through the
exchange from left to right, so the sum has the order that one tile would give it, and broadcasts
the statistic.
"""

import dataclasses

from tessella.core.programs._building import Code, Share, in_chunks
from tessella.core.programs._layout import Operand
from tessella.core.rows._job import Job
from tessella.core.rows._shards import Shards
from tessella.core.rows._stages import Stage
from tessella.core.rows.ipu._rows import LONGEST_CHUNK, IpuRows, Piece
from tessella.sim import _program as ir
from tessella.sim._index import Index


class IpuSplitRows(IpuRows):
    def __init__(self, job: Job, all_stages: list[Stage], share: Share, shards: Shards) -> None:
        # With no memory to spare, a batch is one row, and the whole team stays in step.
        super().__init__(job, all_stages, share, shards, free=0, whole=True)
        sums = range(max(len(stage.means) for stage in all_stages))
        gathered = min(job.layout.width, LONGEST_CHUNK)
        self.send = [ir.Buffer(f"send {i}", "float32", self.width) for i in sums]
        self.gather = [ir.Buffer(f"gather {i}", "float32", gathered) for i in sums]

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [*super().buffers, *self.send, *(self.gather if self.share.leads else [])]

    def _outputs(self, stage: Stage) -> list[Operand]:
        return super()._outputs(stage) if stage.is_sweep or self.share.leads else []

    def _whole_row(self, band: Index, row_in_batch: Index) -> Code:
        piece = Piece(band, row_in_batch, 0, self.width)
        return [
            step
            for stage in self.stages
            for step in (self._sweep if stage.is_sweep else self._finish_statistics)(stage, piece)
        ]

    def _sweep(self, stage: Stage, piece: Piece) -> Code:
        vertex, terms = self._vertex(stage, piece), [mean.arguments[0] for mean in stage.means]
        sent = zip(terms, (ir.Span(buffer, 0, self.width) for buffer in self.send), strict=False)
        vertex = dataclasses.replace(vertex, stores=(*vertex.stores, *sent), accumulates=())

        def gather_and_fold(chunk: Index, columns: int) -> Code:
            if not self.share.leads:
                return [ir.Sync()]
            spans = [ir.Span(buffer, 0, columns) for buffer in self.gather[: len(terms)]]
            sources = (
                ir.TeamSpan(b, chunk * LONGEST_CHUNK, columns, self.width) for b in self.send
            )
            loads = tuple(zip(terms, spans, strict=True))
            return [
                ir.Sync(),
                *map(ir.Transfer, sources, spans),
                ir.Barrier(),
                ir.Compute(loads, accumulates=stage.means, columns=columns, terms=columns),
            ]

        width = self.job.layout.width if terms else 0
        return [vertex, *in_chunks("chunk", width, LONGEST_CHUNK, gather_and_fold)]

    def _finish_statistics(self, stage: Stage, piece: Piece) -> Code:
        if self.share.leads:
            return [self._vertex(stage, piece), ir.Sync()]
        kept = (self.kept[node] for node in stage.keeps)
        copies = (ir.Transfer(ir.TeamSpan(b, 0, 1, per_member=1), ir.Span(b, 0, 1)) for b in kept)
        return [ir.Sync(), *copies, ir.Barrier()]
