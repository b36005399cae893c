"""A Tensix core's passes over its part of bands that a team shares.

Each member leaves the terms of a mean in its own L1, and signals the leader. The leader gathers
them from left to right, so the sum has the order that one core would give it. It multicasts the
statistic, and signals the team to go on.
"""

import itertools

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs._building import Code, Share, in_chunks
from tessella.core.programs._rings import BLOCK, emptied, fetch, ring, spread, whole
from tessella.core.programs._work import Work, rectangles
from tessella.core.rows._job import Job
from tessella.core.rows._shards import Shards
from tessella.core.rows._stages import Stage
from tessella.core.rows.tensix._rows import TensixRows
from tessella.numerics._expression import Node
from tessella.sim import _program as ir
from tessella.sim._index import Index

_TERMS_READY, _STATISTICS_READY = "terms ready", "statistics ready"
_ROOM_READY = "room ready"


class TensixSplitRows(TensixRows):
    def __init__(
        self, job: Job, row_stages: list[Stage], share: Share, shards: Shards, work: Work
    ) -> None:
        super().__init__(job, row_stages, share, shards, keep_rows=True, is_split=True)
        self.members = len(work.teams[0])
        self.rectangles = max(len(rectangles(team, job.device)) for team in work.teams)
        sums = range(max(len(stage.means) for stage in row_stages))
        self.send = [ring(f"send {i}", "float32", max(share.columns, 2)) for i in sums]
        # A longer row passes through, a block or two at a time.
        gathered = min(job.layout.columns, max(self.members, 2 * BLOCK))
        self.gather = [ring(f"gather {i}", "float32", gathered) for i in sums]
        self.scratch = ring("leader's scratch", "float32", 1)

    @property
    def buffers(self) -> list[ir.Buffer]:
        leaders = [*self.gather, self.scratch] if self.share.leads else []
        return [*super().buffers, *self.send, *leaders]

    def _read_stage(self, stage: Stage, band: Index, skip: set[Node]) -> Code:
        code = super()._read_stage(stage, band, skip) if stage.is_sweep or self.share.leads else []
        if not (stage.means and self.share.leads):
            return code

        def gather_block(block: Index, pages: int) -> Code:
            spans = (ir.TeamSpan(b, block * BLOCK, pages, self.share.columns) for b in self.send)
            return fetch(list(zip(spans, self.gather, strict=True))[: len(stage.means)])

        blocks = in_chunks("block", self.job.layout.columns, BLOCK, gather_block)
        return [*code, ir.Await(_TERMS_READY, self.members, "team"), *blocks]

    def _sweep(self, stage: Stage) -> Code:
        terms = [mean.arguments[0] for mean in stage.means]
        code = self._pass(stage, (), list(zip(terms, self.send, strict=False)))
        if not (stage.means and self.share.leads):
            return code
        buffers = self.gather[: len(terms)]

        def fold_block(block: Index, elements: int) -> Code:
            pages = ceil_div(elements, PAGE)
            loads = tuple((n, whole(b, pages)) for n, b in zip(terms, buffers, strict=True))
            fold = ir.Compute(loads, accumulates=stage.means, columns=pages, terms=elements)
            return emptied(buffers, pages, [*self._configure_pages(pages), fold])

        width = self.job.layout.width
        return code + self._configured(in_chunks("block", width, BLOCK * PAGE, fold_block))

    def _finish_statistics(self, stage: Stage) -> Code:
        return super()._finish_statistics(stage) if self.share.leads else []

    def _spread(self) -> Code:
        source = self.rings.statistics_out
        return spread(source, self.scratch, by_vector_unit=self.job.sfpu_broadcast)

    def _write_stage(self, stage: Stage, band: Index) -> Code:
        if stage.is_sweep:
            return super()._write_stage(stage, band)
        place = self.stages.index(stage)
        sent = self.send[: len(self.stages[place - 1].means)] if place else []
        # Before the first pass there are no terms, whose arrival tells that the team has room.
        has_room = [] if sent else [ir.Await(_ROOM_READY, self.members, "team")]
        arriving = [(self.rings.statistics_in, len(stage.keeps))] if stage.keeps else []
        return [
            *(ir.Wait(buffer, self.share.columns) for buffer in sent),
            *itertools.starmap(ir.Reserve, arriving),
            ir.Signal(_TERMS_READY if sent else _ROOM_READY, "leader"),
            *(has_room + self._lead(stage, band) if self.share.leads else []),
            ir.Await(_STATISTICS_READY, 1, "team"),
            *itertools.starmap(ir.Push, arriving),
            *(ir.Pop(buffer, self.share.columns) for buffer in sent),
        ]

    def _lead(self, stage: Stage, band: Index) -> Code:
        code: Code = []
        for slot in range(len(stage.keeps)):
            target = ir.Span(self.rings.statistics_in, slot, 1)
            code += [] if self.job.sfpu_broadcast else self._spread()
            multicast = ir.Multicast(whole(self.scratch, 1), target, self.rectangles)
            code += emptied([self.scratch], 1, [multicast, ir.Barrier()])
        return [*code, *self._write(stage, band, 0, 1), ir.Signal(_STATISTICS_READY, "team")]
