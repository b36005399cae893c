"""The threads of a core that shares its rows with a team.

Each member leaves the terms of a sum in its own L1, and signals the leader. The leader gathers them
from left to right, so the sum has the order that one core would give it. It multicasts the
statistics, and signals the team to go on.
"""

import dataclasses
from collections.abc import Sequence

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs._building import Code, in_chunks
from tessella.core.programs._rings import emptied, filled, whole
from tessella.core.rows.generated._buffers import BLOCK
from tessella.core.rows.generated._core import Core, pieces
from tessella.core.rows.generated._passes import Pass, Statistics, terms_of
from tessella.core.rows.generated._rounds import Spans
from tessella.numerics._expression import Node
from tessella.sim import _program as ir
from tessella.sim._index import Index

_TERMS_READY, _STATISTICS_READY = "terms_ready", "statistics_ready"


class Member(Core):
    def _read(self, each: Pass, band: Index, skipped: Sequence[Node]) -> Code:
        if not _is_the_teams(each):
            return super()._read(each, band, skipped)
        buffers = self.buffers
        rings = [buffers.gathered[total] for total in each.sums]

        def gather_block(block: Index, pages: int) -> Code:
            own = (buffers.terms[total] for total in each.sums)
            sources = (ir.TeamSpan(b, block * BLOCK, pages, buffers.columns) for b in own)
            copies = map(ir.Transfer, sources, (whole(buffer, pages) for buffer in rings))
            return filled(rings, BLOCK, [*copies, ir.Barrier()])

        blocks = in_chunks("block", self.kernel.job.layout.columns, BLOCK, gather_block)
        return [ir.Await(_TERMS_READY, self.kernel.members, "team"), *blocks] * self.is_leader

    def _statistics(self, each: Pass) -> Code:
        return super()._statistics(each) if self.is_leader or not _is_the_teams(each) else []

    def _kept_by(self, statistics: Statistics) -> Spans:
        kept, sent = super()._kept_by(statistics), self.buffers.to_team.get(statistics)
        return {n: dataclasses.replace(s, buffer=sent or s.buffer) for n, s in kept.items()}

    def _add_terms(self, each: Statistics, held: Spans) -> Code:
        rings = dict(
            zip(terms_of(each.sums), map(self.buffers.gathered.get, each.sums), strict=True)
        )
        step = self.rounds.pages_at_once(each.sums, rings, held)
        step = max(size for size in range(1, step + 1) if not BLOCK % size)

        def add_block(block: Index, elements: int) -> Code:
            code: Code = []
            for page, length in pieces(elements, step):
                loads = {n: ir.Span(b, page, ceil_div(length, PAGE)) for n, b in rings.items() if b}
                code.append(self.rounds.add_terms(each.sums, loads, held, length, 0, step))
            return emptied([self.buffers.gathered[total] for total in each.sums], BLOCK, code)

        return in_chunks("block", self.kernel.job.layout.width, BLOCK * PAGE, add_block)

    def _write(self, each: Pass, band: Index) -> Code:
        if not _is_the_teams(each):
            return super()._write(each, band)
        terms = [self.buffers.terms[total] for total in each.sums]
        code: Code = [
            ir.Signal(_TERMS_READY, "leader"),
            *(self._lead(each, band) if self.is_leader else []),
            ir.Await(_STATISTICS_READY, 1, "team"),
        ]
        if each.keeps:
            arriving = self.buffers.made_by(each)
            code = filled([arriving], arriving.pages, code)
        return emptied(terms, self.buffers.columns, code)

    def _lead(self, each: Pass, band: Index) -> Code:
        code: Code = []
        if sent := self.buffers.to_team.get(each):
            ends = (whole(buffer, sent.pages) for buffer in (sent, self.buffers.made_by(each)))
            multicast = ir.Multicast(next(ends), next(ends), self.kernel.rectangles)
            code = emptied([sent], sent.pages, [multicast, ir.Barrier()])
        return [*code, *super()._write(each, band), ir.Signal(_STATISTICS_READY, "team")]


def _is_the_teams(each: Pass) -> bool:
    return isinstance(each, Statistics) and bool(each.sums)
