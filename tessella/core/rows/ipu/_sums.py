"""The last phase of a backward kernel on an IPU: sums down strips of columns."""

from tessella._integers import ceil_div
from tessella.core.programs._building import FIRST_STRIP, Code, Share, in_chunks, repeat
from tessella.core.rows._job import ColumnSum, Job
from tessella.core.rows._shards import Shards
from tessella.numerics._arithmetic import IpuArithmetic
from tessella.sim import _program as ir
from tessella.sim._index import Index, at_most

_MOST_TERMS = 3072
"""Of one sum, in a tile's memory at a time."""


class IpuColumnSums:
    """Terms that are on the tile are summed there. Others are gathered through the exchange."""

    def __init__(self, job: Job) -> None:
        self.job, layout, lanes = job, job.layout, IpuArithmetic.lanes
        self.gathered = [] if layout.sums_stay_on_tile else job.column_sums
        self.strip_width, self.rows = layout.width, layout.group_rows
        if self.gathered:
            terms = layout.summed_tensor(self.gathered[0].terms)
            even = ceil_div(terms.groups * layout.width, len(layout.working_tiles))
            self.strip_width, self.rows = min(even, layout.width, _MOST_TERMS // lanes), terms.rows
        self.group_strips = ceil_div(layout.width, self.strip_width)
        self.strips = job.share_out_sums(self.group_strips)
        self.chunk = min(self.rows, _MOST_TERMS // self.strip_width // lanes * lanes)
        self.staging = {total: self._staging(total) for total in self.gathered}

    def _staging(self, total: ColumnSum) -> tuple[ir.Buffer, ir.Buffer]:
        result = total.result.operand
        return (
            ir.Buffer(f"{result.name} in", total.terms.dtype, self.chunk * self.strip_width),
            ir.Buffer(f"{result.name} out", result.dtype, self.strip_width),
        )

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [buffer for pair in self.staging.values() for buffer in pair]

    def code(self, share: Share, shards: Shards) -> Code:
        if not self.gathered:
            return repeat("strip", share.strips, lambda group: self._sum_in_place(group, shards))
        if not share.strips:
            return []
        return [ir.Sync(), *repeat("strip", share.strips, self._gather_and_sum), ir.Barrier()]

    def _sum_in_place(self, group: Index, shards: Shards) -> Code:
        code: Code = []
        band, width = group * self.rows, self.strip_width
        for total in self.job.column_sums:
            terms = shards.span(total.terms, band, 0, self.rows * width)
            code += [self._add(total, terms, self.rows)]
            code += [self._finish(total, shards.span(total.result.operand, band, 0, width))]
        return code

    def _gather_and_sum(self, own_strip: Index) -> Code:
        layout, width, strip = self.job.layout, self.strip_width, FIRST_STRIP + own_strip
        group = strip // self.group_strips
        # A group's last strip overlaps the one before, so that all are equally wide.
        column = at_most(strip % self.group_strips * width, layout.width - width)

        def superstep(chunk: Index, rows: int) -> Code:
            band = group * self.rows + chunk * self.chunk
            spans = {s: ir.Span(self.staging[s][0], 0, rows * width) for s in self.gathered}
            windows = {
                s: ir.Window(layout.summed_tensor(s.terms), band, column, rows, width)
                for s in spans
            }
            return [
                *(ir.Transfer(windows[total], span) for total, span in spans.items()),
                ir.Barrier(),
                *(self._add(total, span, rows) for total, span in spans.items()),
                ir.Sync(),
            ]

        results = {total: ir.Span(self.staging[total][1], 0, width) for total in self.gathered}
        tensors = {total: layout.summed_tensor(total.result.operand) for total in self.gathered}
        return [
            *in_chunks("chunk", self.rows, self.chunk, superstep),
            *(self._finish(total, span) for total, span in results.items()),
            ir.Sync(),
            *(
                ir.Transfer(span, ir.Window(tensors[total], group, column, 1, width))
                for total, span in results.items()
            ),
        ]

    def _add(self, total: ColumnSum, terms: ir.Span, rows: int) -> ir.Compute:
        node = total.result.node
        loads = ((node.arguments[0], terms),)
        return ir.Compute(loads, (), (node,), bands=rows, columns=self.strip_width, terms=rows)

    def _finish(self, total: ColumnSum, result: ir.Span) -> ir.Compute:
        return ir.Compute(stores=((total.result.node, result),), columns=self.strip_width)
