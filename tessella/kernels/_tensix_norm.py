"""Norm kernels on Tensix: a reader, a compute and a writer thread on each core.

The compute thread can only leave a row's statistic in a page's first column. The writer spreads
it over the page and hands it back.
"""

import math

import jax.numpy as jnp

from tessella.kernels._building import (
    FIRST_COLUMN,
    Code,
    Shards,
    Share,
    group_by_share,
    in_chunks,
    pages_outside,
    repeat,
)
from tessella.kernels._job import Job, as_operand
from tessella.kernels._layout import ceil_div, deal
from tessella.kernels._stages import Stage, stages
from tessella.kernels._tensix_rings import BLOCK, PAGE, PAGE_SHAPE, drain, fetch, ring, whole
from tessella.kernels._tensix_sums import ColumnSums
from tessella.numerics._expression import Extent, Node, ancestry
from tessella.sim import _program as ir
from tessella.sim._index import Index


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
        cohorts.append(shards.cohort(arguments, rows.buffers + sums.buffers, threads))
    in_dram = sum(
        pages_outside(job, array, PAGE_SHAPE) * jnp.dtype(array.dtype).itemsize
        for array in job.arrays
        if not job.is_resident(array)
    )
    is_plain = job.layout.tiles is None
    return ir.Program(PAGE_SHAPE, cohorts, is_plain, dram_bytes=in_dram * math.prod(PAGE_SHAPE))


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
    """One core's buffers and code for its bands."""

    def __init__(
        self, job: Job, row_stages: list[Stage], share: Share, shards: Shards, keep_rows: bool
    ) -> None:
        self.stages = row_stages if share.bands else []
        self.share, self.shards, self.keep_rows = share, shards, keep_rows
        self.width = min(job.layout.width, share.columns * PAGE)
        sweeps = [stage for stage in self.stages if stage.is_sweep]
        loaded = list(dict.fromkeys(node for stage in self.stages for node in stage.loads))

        given = (n for s in sweeps for n in s.loads if _is_statistic(n) and n.operation == "input")
        kept = (node for stage in self.stages if not stage.is_sweep for node in stage.keeps)
        self.statistics = [*given, *kept]
        self.statistics_out = ring("statistics out", "float32", max(2, len(self.statistics)))
        self.statistics_in = ring("statistics in", "float32", max(2, len(self.statistics)))

        nodes = ancestry(result.node for stage in self.stages for result in stage.results)
        self.constants = {n: ring("eps", "float32", 1) for n in nodes if n.operation == "constant"}
        self.uses = {
            node: [stage for stage in self.stages if node in stage.loads]
            for node in loaded
            if node not in self.statistics
        }
        one_group = job.layout.groups == 1 or (
            job.layout.tiles is not None and share.bands * PAGE < job.layout.rows + PAGE
        )
        self.read_once = {
            node
            for node in self.uses
            if keep_rows and one_group and node.extent == Extent.PER_COLUMN
        }
        self.rings = {node: self._input_ring(i, node) for i, node in enumerate(self.uses)}
        main = sweeps[-1].results[:1] if sweeps else ()
        self.outputs = {
            result: ring(
                f"{result.operand.name} out",
                result.operand.dtype,
                self._output_pages(is_main=result in main),
            )
            for stage in self.stages
            for result in stage.results
        }

    @property
    def buffers(self) -> list[ir.Buffer]:
        statistics = [self.statistics_out, self.statistics_in] if self.statistics else []
        return [*self.rings.values(), *self.constants.values(), *statistics, *self.outputs.values()]

    def _input_ring(self, number: int, node: Node) -> ir.Buffer:
        pages = 2 * min(BLOCK, self.share.columns)
        if self.keep_rows:
            pages = self.share.columns * (2 if node.name == "x" else 1)
        return ring(node.name or f"kept row {number}", node.dtype, pages)

    def _output_pages(self, is_main: bool) -> int:
        if not self.keep_rows or (is_main and self.share.columns <= BLOCK):
            return 2 * min(BLOCK, self.share.columns)
        return self.share.columns if is_main else 2

    def _is_held(self, node: Node) -> bool:
        """Whether a whole band of it stays in L1, rather than passing through block by block."""
        reused = node.operation != "input" or len(self.uses[node]) > 1
        return self.keep_rows and (reused or node in self.read_once)

    def _block(self, stage: Stage) -> int:
        return min([BLOCK, *(self.outputs[result].pages for result in stage.results)])

    def reader(self) -> Code:
        if not self.stages:
            return []
        code: Code = []
        for node, buffer in self.constants.items():
            code += [ir.Reserve(buffer, 1), ir.Fill(whole(buffer, 1), node.value)]
            code += [ir.Push(buffer, 1)]
        code += self._read_band(0, skip=set())
        rest = self.share.bands - 1
        return code + repeat("band", rest, lambda i: self._read_band(i + 1, skip=self.read_once))

    def _read_band(self, band: Index, skip: set[Node]) -> Code:
        code: Code = []
        for stage in self.stages:
            inputs = [n for n in stage.loads if n.operation == "input" and n not in skip]
            for node in filter(_is_statistic, inputs):
                source = self.shards.place(as_operand(node), band, 0, 1)
                code += fetch([(source, self.rings.get(node, self.statistics_out))])
                code += self._spread() if node in self.statistics else []
            nodes = [
                node
                for node in inputs
                if not _is_statistic(node) and not (self.keep_rows and self.uses[node][0] != stage)
            ]
            code += self._read_row(nodes, band) if nodes else []
        return code

    def _read_row(self, nodes: list[Node], band: Index) -> Code:
        def read_block(block: Index, pages: int) -> Code:
            column = FIRST_COLUMN + block * BLOCK
            places = (self.shards.place(as_operand(n), band, column, pages) for n in nodes)
            return fetch(list(zip(places, (self.rings[node] for node in nodes), strict=True)))

        return in_chunks("block", self.share.columns, BLOCK, read_block)

    def _spread(self) -> Code:
        source, target = self.statistics_out, self.statistics_in
        return [
            ir.Wait(source, 1),
            ir.Reserve(target, 1),
            ir.Spread(whole(source, 1), whole(target, 1)),
            ir.Push(target, 1),
            ir.Pop(source, 1),
        ]

    def compute(self) -> Code:
        band: Code = []
        for stage in self.stages:
            slots = [self.statistics.index(n) for n in stage.loads if n in self.statistics]
            band += [ir.Wait(self.statistics_in, max(slots) + 1)] if slots else []
            band += self._sweep(stage) if stage.is_sweep else self._finish_statistics(stage)
        band += [ir.Pop(self.statistics_in, len(self.statistics))] if self.statistics else []
        return repeat("band", self.share.bands, lambda _: band)

    def _statistic_loads(self, stage: Stage) -> list[tuple[Node, ir.Span]]:
        slots = ((n, self.statistics.index(n)) for n in stage.loads if n in self.statistics)
        return [(node, ir.Span(self.statistics_in, slot, 1)) for node, slot in slots]

    def _finish_statistics(self, stage: Stage) -> Code:
        inputs = {node: self.rings[node] for node in stage.loads if node in self.rings}
        nodes = ancestry([*stage.keeps, *(result.node for result in stage.results)], stage.loads)
        waited = inputs | {node: self.constants[node] for node in nodes if node in self.constants}
        outputs = [(self.outputs[result], 1) for result in stage.results]
        outputs += [(self.statistics_out, len(stage.keeps))] if stage.keeps else []
        loads = [(node, whole(buffer, 1)) for node, buffer in waited.items()]
        stores = [(result.node, whole(self.outputs[result], 1)) for result in stage.results]
        stores += [(node, ir.Span(self.statistics_out, i, 1)) for i, node in enumerate(stage.keeps)]
        return [
            ir.Configure(),
            *(ir.Wait(buffer, 1) for buffer in waited.values()),
            *(ir.Reserve(buffer, pages) for buffer, pages in outputs),
            ir.Compute((*loads, *self._statistic_loads(stage)), tuple(stores)),
            *(ir.Push(buffer, pages) for buffer, pages in outputs),
            *(ir.Pop(buffer, 1) for buffer in inputs.values()),
        ]

    def _sweep(self, stage: Stage) -> Code:
        rows = [node for node in stage.loads if node in self.rings]
        held = [node for node in rows if self._is_held(node)]
        passing = [node for node in rows if node not in held]
        outputs = [self.outputs[result] for result in stage.results]
        size, columns = self._block(stage), self.share.columns

        def compute_block(block: Index, elements: int) -> Code:
            pages = ceil_div(elements, PAGE)
            loads = [(node, whole(self.rings[node], pages)) for node in passing]
            loads += [(node, ir.Span(self.rings[node], block * size, pages)) for node in held]
            loads += self._statistic_loads(stage)
            stores = [(r.node, whole(self.outputs[r], pages)) for r in stage.results]
            stores += [(n, ir.Span(self.rings[n], block * size, pages)) for n in stage.keeps]
            return [
                *(ir.Wait(self.rings[node], pages) for node in passing),
                *(ir.Reserve(buffer, pages) for buffer in outputs),
                ir.Compute(tuple(loads), tuple(stores), stage.means, columns=pages, terms=elements),
                *(ir.Push(buffer, pages) for buffer in outputs),
                *(ir.Pop(self.rings[node], pages) for node in passing),
            ]

        done = [n for n in held if self.uses[n][-1] == stage and n not in self.read_once]
        return [
            ir.Configure(),
            *(ir.Wait(self.rings[node], columns) for node in held),
            *(ir.Reserve(self.rings[node], columns) for node in stage.keeps),
            *in_chunks("block", self.width, size * PAGE, compute_block),
            *(ir.Push(self.rings[node], columns) for node in stage.keeps),
            *(ir.Pop(self.rings[node], columns) for node in done),
        ]

    def writer(self) -> Code:
        def write_band(band: Index) -> Code:
            return [step for stage in self.stages for step in self._write_stage(stage, band)]

        return repeat("band", self.share.bands, write_band)

    def _write_stage(self, stage: Stage, band: Index) -> Code:
        def write(column: Index, pages: int) -> Code:
            places = (self.shards.place(r.operand, band, column, pages) for r in stage.results)
            return drain(list(zip((self.outputs[r] for r in stage.results), places, strict=True)))

        if not stage.is_sweep:
            return self._spread() * len(stage.keeps) + write(0, 1)
        size = self._block(stage)
        return in_chunks(
            "block", self.share.columns, size, lambda i, n: write(FIRST_COLUMN + i * size, n)
        )


def _is_statistic(node: Node) -> bool:
    return node.extent == Extent.PER_ROW
