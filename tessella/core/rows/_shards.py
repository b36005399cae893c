"""Where a tile finds the pages of each array: in its own memory, or outside it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from tessella._integers import ceil_div
from tessella.chips._formats import is_held_as_float32
from tessella.core.programs._building import FIRST_BAND, FIRST_COLUMN, Share
from tessella.core.programs._layout import Operand, l1_set_aside, tensor_bytes
from tessella.core.rows._job import Job
from tessella.numerics._expression import Extent
from tessella.sim import _program as ir
from tessella.sim._index import Index


class Shards:
    """The part of each resident array that is in one tile's memory.

    Bands and columns count from the tile's first, and are x's also for a transposed array.
    """

    def __init__(self, job: Job, share: Share) -> None:
        self._job, self._share, self._layout = job, share, job.layout
        self._page_shape = job.device._page_shape
        self._buffers = {
            array.name: ir.Buffer(f"shard of {array.name}", array.dtype, self._all(array).pages)
            for array in job.arrays
            if job.is_resident(array) and share.bands
        }

    @property
    def buffers(self) -> list[ir.Buffer]:
        homes = self._layout.homes
        arrays = (a for a in self._job.live if a.name in homes.keys() - self._job.aliases)
        held = [(_stored(self._job, array), homes[array.name]) for array in arrays]
        return [*self._buffers.values(), *l1_set_aside(held, self._buffers.values())]

    def span(self, operand: Operand, band: Index, column: Index, pages: int) -> ir.Span:
        buffer = self._buffers[operand.name]
        band, column = self._position(operand, band, column)
        stride = self._layout.matrix_bands if operand.name in self._layout.transposed else 1
        start = band * self._columns(operand) + column
        return ir.Span(buffer, start, pages, stride, self._shift(operand))

    def window(
        self, operand: Operand, band: Index, column: Index, columns: int, bands: int = 1
    ) -> ir.Window:
        band, column = FIRST_BAND + band * self._share.band_step, FIRST_COLUMN + column
        size = (columns, bands) if operand.name in self._layout.transposed else (bands, columns)
        tensor = self._layout.tensor(operand)
        return ir.Window(
            tensor, *self._position(operand, band, column), *size, self._shift(operand)
        )

    def place(
        self,
        operand: Operand,
        band: Index,
        column: Index,
        columns: int,
        *,
        has_one_row: bool = False,
    ) -> ir.Span | ir.Window:
        """Where pages of the tile's band are, resident or not."""
        if operand.name in self._buffers:
            return self.span(operand, band, column, columns)
        window = self.window(operand, band, column, columns)
        is_cut = has_one_row and not (window.shift or is_held_as_float32(operand.dtype))
        return dataclasses.replace(window, has_one_row=True) if is_cut else window

    def cohort(
        self,
        arguments: Mapping[int, Mapping[str, int]],
        buffers: Sequence[ir.Buffer],
        threads: Mapping[str, Sequence[ir.Instruction]],
    ) -> ir.Cohort:
        def ends(arrays: Iterable[Operand]) -> list[tuple[ir.Window, ir.Span]]:
            windows = (self._all(array) for array in arrays if array.name in self._buffers)
            return [(w, ir.Span(self._buffers[w.tensor.name], 0, w.pages)) for w in windows]

        return ir.Cohort(
            arguments,
            [*self.buffers, *buffers],
            threads,
            [ir.Transfer(window, span) for window, span in ends(self._job.inputs)],
            [ir.Transfer(span, window) for window, span in ends(self._job.outputs)],
        )

    def _position(self, operand: Operand, band: Index, column: Index) -> tuple[Index, Index]:
        """The operand's own band and column."""
        layout = self._layout
        if operand.extent == Extent.PER_COLUMN:
            return band // layout.group_bands, column
        if operand.extent == Extent.PER_ROW:
            return band, 0
        if operand.name in layout.transposed:
            return band // layout.matrix_bands * layout.columns + column, band % layout.matrix_bands
        return band, column + operand.first_column // self._page_shape[1]

    def _shift(self, operand: Operand) -> int:
        return operand.first_column % self._page_shape[1]

    def _all(self, array: Operand) -> ir.Window:
        layout, bands = self._layout, self._share.bands
        if array.extent == Extent.PER_COLUMN:
            bands //= layout.group_bands
        if array.name in layout.transposed:
            bands = bands // layout.matrix_bands * layout.columns
        first = self._position(array, FIRST_BAND, FIRST_COLUMN)
        return ir.Window(layout.tensor(array), *first, bands, self._columns(array))

    def _columns(self, operand: Operand) -> int:
        layout = self._layout
        if operand.extent == Extent.PER_ROW:
            return 1
        if operand.name in layout.transposed:
            return layout.matrix_bands
        if operand.name in layout.widths:
            return ceil_div(layout.widths[operand.name], self._page_shape[1])
        return self._share.columns


def bytes_outside(job: Job) -> int:
    """The size of the arrays that are in DRAM, or spread over an IPU, in whole pages."""
    outside = (a for a in job.arrays if not job.is_resident(a) and a.name not in job.layout.homes)
    return sum(tensor_bytes(_stored(job, array), job.device._page_shape) for array in outside)


def _stored(job: Job, array: Operand) -> ir.PagedArray:
    is_row = array.extent == Extent.PER_COLUMN
    return job.layout.summed_tensor(array) if is_row else job.layout.tensor(array)
