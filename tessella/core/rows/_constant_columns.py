"""Writing the columns of a kcat operand that do not depend on x."""

from tessella.core.programs._building import Code, Share, in_chunks, repeat
from tessella.core.programs._layout import Operand
from tessella.core.rows._job import Job
from tessella.core.rows._shards import Shards
from tessella.numerics._expression import constant
from tessella.sim import _program as ir
from tessella.sim._index import Index


class ConstantColumns:
    """The tile with a band's first column writes them, `chunk` pages at a time."""

    def __init__(self, job: Job, share: Share, shards: Shards, chunk: int) -> None:
        self._share, self._shards, self._chunk = share, shards, chunk
        page = job.device._page_shape[1]
        # What is less than a page is padding, which is cleared as the page is stored.
        self._runs = [
            (operand, width // page, value)
            for operand, width, value in (job.constant_columns if share.leads else ())
            if width >= page
        ]
        self.sources = {
            value: ir.Buffer(
                "ones" if value else "zeros", operand.dtype, chunk, job.device.family == "tensix"
            )
            for operand, _, value in self._runs
        }

    @property
    def buffers(self) -> list[ir.Buffer]:
        return list(self.sources.values())

    def prepare(self) -> Code:
        return [
            ir.Compute(
                (), ((constant(value), ir.Span(buffer, 0, self._chunk)),), (), 1, self._chunk
            )
            for value, buffer in self.sources.items()
        ]

    def write(self) -> Code:
        def write_band(band: Index) -> Code:
            return [step for run in self._runs for step in self._write_run(band, *run)]

        return [*repeat("band", self._share.bands, write_band), ir.Barrier()] if self._runs else []

    def _write_run(self, band: Index, operand: Operand, pages: int, value: float) -> Code:
        def write_chunk(chunk: Index, count: int) -> Code:
            target = self._shards.place(operand, band, chunk * self._chunk, count)
            return [ir.Transfer(ir.Span(self.sources[value], 0, count), target)]

        return in_chunks("chunk", pages, self._chunk, write_chunk)
