"""A Tensix core's passes over its bands.

The compute thread leaves a row's statistic in a page's first column. The writer spreads it over
the page and hands it back, unless `sfpu_broadcast` has the compute thread do so.
"""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs._building import FIRST_COLUMN, Code, Share, in_chunks, repeat
from tessella.core.programs._rings import BLOCK, drain, emptied, fetch, filled, spread, whole
from tessella.core.rows._job import Job, as_operand
from tessella.core.rows._shards import Shards
from tessella.core.rows._stages import Stage
from tessella.core.rows.tensix._buffers import RowBuffers, is_statistic
from tessella.numerics._expression import Node
from tessella.sim import _program as ir
from tessella.sim._index import Index


class TensixRows:
    """One core's buffers and code, if it needs no other core's pages."""

    def __init__(
        self,
        job: Job,
        row_stages: list[Stage],
        share: Share,
        shards: Shards,
        keep_rows: bool,
        *,
        is_split: bool,
    ) -> None:
        self.stages = row_stages if share.bands else []
        self.job, self.share, self.shards = job, share, shards
        self.rings = RowBuffers(job, self.stages, share, keep_rows=keep_rows, is_split=is_split)

    @property
    def buffers(self) -> list[ir.Buffer]:
        return self.rings.all

    def reader(self) -> Code:
        def read_band(band: Index, skip: set[Node]) -> Code:
            return [step for stage in self.stages for step in self._read_stage(stage, band, skip)]

        code: Code = []
        for node, buffer in self.rings.constants.items():
            code += filled([buffer], 1, [ir.Fill(whole(buffer, 1), node.value)])
        rest = repeat(
            "band", self.share.bands - 1, lambda i: read_band(i + 1, self.rings.read_once)
        )
        return code + read_band(0, set()) + rest

    def compute(self) -> Code:
        rings = self.rings
        band: Code = []
        for stage in self.stages:
            if self.job.sfpu_broadcast:
                band += self._spread() * len(self._given_statistics(stage))
            slots = [rings.statistics.index(n) for n in stage.loads if n in rings.statistics]
            band += [ir.Wait(rings.statistics_in, max(slots) + 1)] if slots else []
            band += self._sweep(stage) if stage.is_sweep else self._finish_statistics(stage)
        band += (
            emptied([rings.statistics_in], len(rings.statistics), []) if rings.statistics else []
        )
        return repeat("band", self.share.bands, lambda _: band)

    def writer(self) -> Code:
        def write_band(band: Index) -> Code:
            return [step for stage in self.stages for step in self._write_stage(stage, band)]

        return repeat("band", self.share.bands, write_band)

    def _given_statistics(self, stage: Stage) -> list[Node]:
        return [n for n in stage.loads if n.operation == "input" and n in self.rings.statistics]

    def _read_stage(self, stage: Stage, band: Index, skip: set[Node]) -> Code:
        rings = self.rings
        inputs = [node for node in stage.loads if node.operation == "input" and node not in skip]

        def fetched(nodes: list[Node], column: Index, pages: int) -> Code:
            places = {n: self.shards.place(as_operand(n), band, column, pages) for n in nodes}
            return fetch([(places[n], rings.operands.get(n, rings.statistics_out)) for n in nodes])

        code: Code = []
        for node in self._given_statistics(stage):
            code += fetched([node], 0, 1) + ([] if self.job.sfpu_broadcast else self._spread())
        if per_row := [node for node in inputs if is_statistic(node) and node in rings.operands]:
            code += fetched(per_row, 0, 1)
        if rows := [n for n in inputs if not is_statistic(n) and rings.is_read_for(n, stage)]:
            columns = self.share.columns
            code += in_chunks("block", columns, BLOCK, lambda i, n: fetched(rows, i * BLOCK, n))
        return code

    def _spread(self) -> Code:
        source, target = self.rings.statistics_out, self.rings.statistics_in
        return spread(source, target, by_vector_unit=self.job.sfpu_broadcast)

    def _statistic_loads(self, stage: Stage) -> list[tuple[Node, ir.Span]]:
        rings = self.rings
        slots = ((n, rings.statistics.index(n)) for n in stage.loads if n in rings.statistics)
        return [(node, ir.Span(rings.statistics_in, slot, 1)) for node, slot in slots]

    def _finish_statistics(self, stage: Stage) -> Code:
        rings = self.rings
        inputs = {node: rings.operands[node] for node in stage.loads if node in rings.operands}
        waited = inputs | {n: rings.constants[n] for n in stage.nodes if n in rings.constants}
        outputs = [(rings.results[result], 1) for result in stage.results]
        outputs += [(rings.statistics_out, len(stage.keeps))] if stage.keeps else []
        loads = [(node, whole(buffer, 1)) for node, buffer in waited.items()]
        stores = [(result.node, whole(rings.results[result], 1)) for result in stage.results]
        stores += [
            (node, ir.Span(rings.statistics_out, i, 1)) for i, node in enumerate(stage.keeps)
        ]
        return [
            ir.Configure(),
            *(ir.Wait(buffer, 1) for buffer in waited.values()),
            *(ir.Reserve(buffer, pages) for buffer, pages in outputs),
            ir.Compute((*loads, *self._statistic_loads(stage)), tuple(stores)),
            *(ir.Push(buffer, pages) for buffer, pages in outputs),
            *(ir.Pop(buffer, 1) for buffer in inputs.values()),
            *(self._spread() * len(stage.keeps) if self.job.sfpu_broadcast else []),
        ]

    def _configured(self, blocks: Code) -> Code:
        return [ir.Configure(), *blocks] if self.job.lean else blocks

    def _configure_pages(self, pages: int) -> Code:
        return [] if self.job.lean else [ir.Configure()] * pages

    def _sweep(self, stage: Stage) -> Code:
        return self._pass(stage, stage.means, [])

    def _pass(
        self, stage: Stage, means: tuple[Node, ...], terms: list[tuple[Node, ir.Buffer]]
    ) -> Code:
        """Accumulates `means`, and stores each of `terms` in its buffer."""
        rings = self.rings
        rows = [node for node in stage.loads if node in rings.operands]
        held = [node for node in rows if rings.is_held(node)]
        passing = [node for node in rows if node not in held]
        kept = [*((node, rings.operands[node]) for node in stage.keeps), *terms]
        outputs = [rings.results[result] for result in stage.results]
        size, columns = rings.block(stage), self.share.columns
        clears = any(result.operand.name in self.job.layout.widths for result in stage.results)

        def compute_block(block: Index, elements: int) -> Code:
            pages = ceil_div(elements, PAGE)
            loads = [(node, whole(rings.operands[node], pages)) for node in passing]
            loads += [(node, ir.Span(rings.operands[node], block * size, pages)) for node in held]
            loads += self._statistic_loads(stage)
            stores = [(r.node, whole(rings.results[r], pages)) for r in stage.results]
            stores += [(node, ir.Span(buffer, block * size, pages)) for node, buffer in kept]
            first = FIRST_COLUMN + block * size
            compute = ir.Compute(
                tuple(loads), tuple(stores), means, 1, pages, elements, clears, first
            )
            code = filled(outputs, pages, [*self._configure_pages(pages), compute])
            return emptied([rings.operands[node] for node in passing], pages, code)

        done = [n for n in held if rings.uses[n][-1] == stage and n not in rings.read_once]
        return self._configured(
            [
                *(ir.Wait(rings.operands[node], columns) for node in held),
                *(ir.Reserve(buffer, columns) for _, buffer in kept),
                *in_chunks("block", self.share.width, size * PAGE, compute_block),
                *(ir.Push(buffer, columns) for _, buffer in kept),
                *(ir.Pop(rings.operands[node], columns) for node in done),
            ]
        )

    def _write_stage(self, stage: Stage, band: Index) -> Code:
        if stage.is_sweep:
            size, columns = self.rings.block(stage), self.share.columns
            return in_chunks(
                "block", columns, size, lambda i, n: self._write(stage, band, i * size, n)
            )
        spreads = [] if self.job.sfpu_broadcast else self._spread() * len(stage.keeps)
        return spreads + self._write(stage, band, 0, 1)

    def _write(self, stage: Stage, band: Index, column: Index, pages: int) -> Code:
        places = {r: self.shards.place(r.operand, band, column, pages) for r in stage.results}
        return drain([(self.rings.results[result], place) for result, place in places.items()])
