"""The last phase of a backward kernel on Tensix: sums down strips one page wide."""

from collections.abc import Callable

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs._building import FIRST_STRIP, Code, Share, in_chunks, repeat
from tessella.core.programs._rings import BLOCK, drain, emptied, fetch, filled, ring, whole
from tessella.core.rows._job import ColumnSum, Job
from tessella.core.rows._shards import Shards
from tessella.sim import _program as ir
from tessella.sim._index import Index

_ROWS_DONE = "rows done"


class TensixColumnSums:
    """One core's buffers and code. Its reader starts once every core has written its terms."""

    def __init__(self, job: Job, share: Share, shards: Shards, tiles_with_rows: int) -> None:
        self.job, self.share, self.shards = job, share, shards
        self.tiles_with_rows = tiles_with_rows if job.row_results else 0
        self.columns = job.layout.columns
        self.rings = {
            total: (
                ring(f"{total.result.operand.name} in", total.terms.dtype, 2 * BLOCK),
                ring(f"{total.result.operand.name} out", total.result.operand.dtype, 2),
            )
            for total in (job.column_sums if share.strips else ())
        }

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [buffer for pair in self.rings.values() for buffer in pair]

    def reader(self) -> Code:
        if self.rings and self.tiles_with_rows:
            return [ir.Await(_ROWS_DONE, self.tiles_with_rows), *self._each(self._read)]
        return self._each(self._read)

    def compute(self) -> Code:
        return self._each(self._add_up)

    def writer(self) -> Code:
        if self.job.column_sums and self.tiles_with_rows and self.share.bands:
            return [ir.Signal(_ROWS_DONE), *self._each(self._write)]
        return self._each(self._write)

    def _each(self, code: Callable[[ColumnSum, Index], Code]) -> Code:
        def every_sum(strip: Index) -> Code:
            return [step for total in self.rings for step in code(total, strip)]

        return repeat("strip", self.share.strips, every_sum)

    def _read(self, total: ColumnSum, strip: Index) -> Code:
        tensor, strip = self.job.layout.summed_tensor(total.terms), FIRST_STRIP + strip
        bands = ceil_div(tensor.rows, PAGE)

        def read_block(block: Index, pages: int) -> Code:
            band = strip // self.columns * bands + block * BLOCK
            window = ir.Window(tensor, band, strip % self.columns, pages, 1)
            return fetch([(window, self.rings[total][0])])

        return in_chunks("block", bands, BLOCK, read_block)

    def _add_up(self, total: ColumnSum, strip: Index) -> Code:
        (terms, result), node = self.rings[total], total.result.node

        def add_block(block: Index, rows: int) -> Code:
            pages = ceil_div(rows, PAGE)
            loads = ((node.arguments[0], whole(terms, pages)),)
            add = ir.Compute(loads, accumulates=(node,), bands=pages, terms=rows)
            return emptied([terms], pages, [add])

        rows = self.job.layout.summed_tensor(total.terms).rows
        store = filled([result], 1, [ir.Compute(stores=((node, whole(result, 1)),))])
        return [ir.Configure(), *in_chunks("block", rows, BLOCK * PAGE, add_block), *store]

    def _write(self, total: ColumnSum, strip: Index) -> Code:
        operand, buffer = total.result.operand, self.rings[total][1]
        if self.job.is_resident(operand):
            return drain([(buffer, self.shards.span(operand, 0, strip, 1))])
        tensor, strip = self.job.layout.summed_tensor(operand), FIRST_STRIP + strip
        return drain(
            [(buffer, ir.Window(tensor, strip // self.columns, strip % self.columns, 1, 1))]
        )
