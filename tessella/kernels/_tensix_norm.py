"""Norm kernels on Tensix: a reader, a compute and a writer thread on each core.

The compute thread can only leave a row's statistic in a page's first column. The writer spreads
it over the page and hands it back.
"""

from tessella.kernels._building import (
    FIRST_COLUMN,
    Code,
    Shards,
    Share,
    bytes_outside,
    group_by_share,
    in_chunks,
    repeat,
)
from tessella.kernels._job import Job, as_operand
from tessella.kernels._layout import deal
from tessella.kernels._stages import Stage, stages
from tessella.kernels._tensix_buffers import RowBuffers, is_statistic
from tessella.kernels._tensix_rings import BLOCK, PAGE, PAGE_SHAPE, drain, fetch, whole
from tessella.kernels._tensix_sums import ColumnSums
from tessella.numerics._expression import Node, ancestry
from tessella.sim import _program as ir
from tessella.sim._index import Index, ceil_div


def tensix_program(job: Job, *, keep_rows: bool) -> ir.Program:
    """With `keep_rows` a band stays in L1 between passes; without, each pass reads it again."""
    row_stages = stages(job.row_results, keep_rows=keep_rows)
    columns = ceil_div(job.layout.width, PAGE)
    blocks = _share_out_pages(job, row_stages, columns, may_split=not keep_rows)
    strips = job.share_out_sums(columns)
    cohorts = []
    for share, arguments in group_by_share(blocks, strips).items():
        shards = Shards(job, share.bands, PAGE_SHAPE)
        rows = _Rows(job, row_stages, share, shards, keep_rows)
        sums = ColumnSums(job, share, shards, tiles_with_rows=len(blocks))
        threads = {
            "reader": rows.reader() + sums.reader(),
            "compute thread": rows.compute() + sums.compute(),
            "writer": rows.writer() + sums.writer(),
        }
        cohorts.append(shards.cohort(arguments, rows.rings.all + sums.buffers, threads))
    is_plain = job.layout.tiles is None
    return ir.Program(PAGE_SHAPE, cohorts, is_plain, dram_bytes=bytes_outside(job, PAGE_SHAPE))


def _share_out_pages(
    job: Job, row_stages: list[Stage], columns: int, may_split: bool
) -> dict[int, tuple[range, range]]:
    """Whole bands, but elementwise work on few bands is also cut by columns."""
    layout, cores = job.layout, job.device.num_tiles
    if not row_stages and layout.tiles is None:
        return {}
    bands = layout.share_out(ceil_div(layout.rows, PAGE), job.device)
    is_elementwise = all(stage.is_sweep and not stage.means for stage in row_stages)
    if not (may_split and is_elementwise and layout.tiles is None):
        return {tile: (share, range(columns)) for tile, share in bands.items()}
    parts = deal(columns, range(cores // len(bands))).values()
    return dict(enumerate((share, part) for share in bands.values() for part in parts))


class _Rows:
    """One core's code for its bands."""

    def __init__(
        self, job: Job, row_stages: list[Stage], share: Share, shards: Shards, keep_rows: bool
    ) -> None:
        self.stages = row_stages if share.bands else []
        self.share, self.shards = share, shards
        self.width = min(job.layout.width, share.columns * PAGE)
        self.rings = RowBuffers(job, self.stages, share, keep_rows)

    def reader(self) -> Code:
        if not self.stages:
            return []
        code: Code = []
        for node, buffer in self.rings.constants.items():
            code += [ir.Reserve(buffer, 1), ir.Fill(whole(buffer, 1), node.value)]
            code += [ir.Push(buffer, 1)]
        code += self._read_band(0, skip=set())
        rest, already_read = self.share.bands - 1, self.rings.read_once
        return code + repeat("band", rest, lambda i: self._read_band(i + 1, skip=already_read))

    def _read_band(self, band: Index, skip: set[Node]) -> Code:
        rings = self.rings
        code: Code = []
        for stage in self.stages:
            inputs = [n for n in stage.loads if n.operation == "input" and n not in skip]
            for node in filter(is_statistic, inputs):
                source = self.shards.place(as_operand(node), band, 0, 1)
                code += fetch([(source, rings.operands.get(node, rings.statistics_out))])
                code += self._spread() if node in rings.statistics else []
            nodes = [
                node for node in inputs if not is_statistic(node) and rings.is_read_for(node, stage)
            ]
            code += self._read_row(nodes, band) if nodes else []
        return code

    def _read_row(self, nodes: list[Node], band: Index) -> Code:
        def read_block(block: Index, pages: int) -> Code:
            column = FIRST_COLUMN + block * BLOCK
            places = {n: self.shards.place(as_operand(n), band, column, pages) for n in nodes}
            return fetch([(place, self.rings.operands[node]) for node, place in places.items()])

        return in_chunks("block", self.share.columns, BLOCK, read_block)

    def _spread(self) -> Code:
        source, target = self.rings.statistics_out, self.rings.statistics_in
        return [
            ir.Wait(source, 1),
            ir.Reserve(target, 1),
            ir.Spread(whole(source, 1), whole(target, 1)),
            ir.Push(target, 1),
            ir.Pop(source, 1),
        ]

    def compute(self) -> Code:
        rings = self.rings
        band: Code = []
        for stage in self.stages:
            slots = [rings.statistics.index(n) for n in stage.loads if n in rings.statistics]
            band += [ir.Wait(rings.statistics_in, max(slots) + 1)] if slots else []
            band += self._sweep(stage) if stage.is_sweep else self._finish_statistics(stage)
        band += [ir.Pop(rings.statistics_in, len(rings.statistics))] if rings.statistics else []
        return repeat("band", self.share.bands, lambda _: band)

    def _statistic_loads(self, stage: Stage) -> list[tuple[Node, ir.Span]]:
        rings = self.rings
        slots = ((n, rings.statistics.index(n)) for n in stage.loads if n in rings.statistics)
        return [(node, ir.Span(rings.statistics_in, slot, 1)) for node, slot in slots]

    def _finish_statistics(self, stage: Stage) -> Code:
        rings = self.rings
        inputs = {node: rings.operands[node] for node in stage.loads if node in rings.operands}
        nodes = ancestry([*stage.keeps, *(result.node for result in stage.results)], stage.loads)
        waited = inputs | {node: rings.constants[node] for node in nodes if node in rings.constants}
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
        ]

    def _sweep(self, stage: Stage) -> Code:
        rings = self.rings
        rows = [node for node in stage.loads if node in rings.operands]
        held = [node for node in rows if rings.is_held(node)]
        passing = [node for node in rows if node not in held]
        outputs = [rings.results[result] for result in stage.results]
        size, columns = rings.block(stage), self.share.columns

        def compute_block(block: Index, elements: int) -> Code:
            pages = ceil_div(elements, PAGE)
            loads = [(node, whole(rings.operands[node], pages)) for node in passing]
            loads += [(node, ir.Span(rings.operands[node], block * size, pages)) for node in held]
            loads += self._statistic_loads(stage)
            stores = [(r.node, whole(rings.results[r], pages)) for r in stage.results]
            stores += [(n, ir.Span(rings.operands[n], block * size, pages)) for n in stage.keeps]
            return [
                *(ir.Wait(rings.operands[node], pages) for node in passing),
                *(ir.Reserve(buffer, pages) for buffer in outputs),
                ir.Compute(tuple(loads), tuple(stores), stage.means, columns=pages, terms=elements),
                *(ir.Push(buffer, pages) for buffer in outputs),
                *(ir.Pop(rings.operands[node], pages) for node in passing),
            ]

        done = [n for n in held if rings.uses[n][-1] == stage and n not in rings.read_once]
        return [
            ir.Configure(),
            *(ir.Wait(rings.operands[node], columns) for node in held),
            *(ir.Reserve(rings.operands[node], columns) for node in stage.keeps),
            *in_chunks("block", self.width, size * PAGE, compute_block),
            *(ir.Push(rings.operands[node], columns) for node in stage.keeps),
            *(ir.Pop(rings.operands[node], columns) for node in done),
        ]

    def writer(self) -> Code:
        def write_band(band: Index) -> Code:
            return [step for stage in self.stages for step in self._write_stage(stage, band)]

        return repeat("band", self.share.bands, write_band)

    def _write_stage(self, stage: Stage, band: Index) -> Code:
        def write(column: Index, pages: int) -> Code:
            places = {r: self.shards.place(r.operand, band, column, pages) for r in stage.results}
            return drain([(self.rings.results[result], place) for result, place in places.items()])

        if not stage.is_sweep:
            return self._spread() * len(stage.keeps) + write(0, 1)
        size = self.rings.block(stage)
        return in_chunks(
            "block", self.share.columns, size, lambda i, n: write(FIRST_COLUMN + i * size, n)
        )
