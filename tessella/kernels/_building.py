"""Pieces that the tile programs of both chip families are built from."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp

from tessella.kernels._job import Job
from tessella.kernels._layout import Operand
from tessella.numerics._expression import Extent
from tessella.sim import _program as ir
from tessella.sim._index import Index, Variable, ceil_div

Code = list[ir.Instruction]

FIRST_BAND = Variable("first band")
FIRST_COLUMN = Variable("first column")
FIRST_STRIP = Variable("first strip")


@dataclasses.dataclass(frozen=True)
class Share:
    """How much a tile does: bands of so many columns, then strips of a column sum."""

    bands: int
    columns: int
    strips: int


def group_by_share(
    blocks: Mapping[int, tuple[range, range]], strips: Mapping[int, range]
) -> dict[Share, dict[int, dict[str, int]]]:
    """Each share's tiles and their arguments, from each tile's (bands, columns) and strips."""
    groups: dict[Share, dict[int, dict[str, int]]] = collections.defaultdict(dict)
    nothing = range(0)
    for tile in sorted({*blocks, *strips}):
        bands, columns = blocks.get(tile, (nothing, nothing))
        summed = strips.get(tile, nothing)
        groups[Share(len(bands), len(columns), len(summed))][tile] = {
            FIRST_BAND.name: bands.start,
            FIRST_COLUMN.name: columns.start,
            FIRST_STRIP.name: summed.start,
        }
    return groups


def repeat(name: str, count: int, body: Callable[[Index], Code]) -> Code:
    if count <= 1:
        return body(0) if count == 1 else []
    return [ir.Loop(name, count, body(Variable(name)))]


def in_chunks(name: str, total: int, size: int, body: Callable[[Index, int], Code]) -> Code:
    """Calls `body(which chunk, its length)`. The last chunk may be short."""
    whole, rest = divmod(total, size)
    return repeat(name, whole, lambda chunk: body(chunk, size)) + (
        body(whole, rest) if rest else []
    )


class Shards:
    """The part of each resident array that is in one tile's memory."""

    def __init__(self, job: Job, bands: int, page_shape: tuple[int, int]) -> None:
        self._job, self._bands, self._page_shape = job, bands, page_shape
        self._group_bands = ceil_div(job.layout.rows, page_shape[0])
        self._buffers = {
            operand: ir.Buffer(f"shard of {operand.name}", operand.dtype, self._all(operand).pages)
            for operand in job.arrays
            if job.is_resident(operand) and bands
        }

    @property
    def buffers(self) -> list[ir.Buffer]:
        return list(self._buffers.values())

    def span(self, operand: Operand, band: Index, column: Index, pages: int) -> ir.Span:
        """`band` counts from the tile's first."""
        start = self._band_of(operand, band) * self._columns(operand) + column
        return ir.Span(self._buffers[operand], start, pages)

    def place(
        self, operand: Operand, band: Index, column: Index, columns: int
    ) -> ir.Span | ir.Window:
        """Where pages of the tile's band are, resident or not."""
        if operand in self._buffers:
            return self.span(operand, band, column, columns)
        tensor = self._job.layout.tensor(operand)
        return ir.Window(tensor, self._band_of(operand, FIRST_BAND + band), column, 1, columns)

    def cohort(
        self,
        arguments: Mapping[int, Mapping[str, int]],
        buffers: Sequence[ir.Buffer],
        threads: Mapping[str, Code],
    ) -> ir.Cohort:
        whole = {o: ir.Span(buffer, 0, buffer.pages) for o, buffer in self._buffers.items()}
        return ir.Cohort(
            arguments,
            [*self.buffers, *buffers],
            threads,
            [ir.Transfer(self._all(o), whole[o]) for o in self._job.inputs if o in whole],
            [ir.Transfer(whole[o], self._all(o)) for o in self._job.outputs if o in whole],
        )

    def _all(self, operand: Operand) -> ir.Window:
        bands = (
            self._bands if Extent.PER_ROW in operand.extent else self._bands // self._group_bands
        )
        first = self._band_of(operand, FIRST_BAND)
        return ir.Window(self._job.layout.tensor(operand), first, 0, bands, self._columns(operand))

    def _band_of(self, operand: Operand, band: Index) -> Index:
        return band if Extent.PER_ROW in operand.extent else band // self._group_bands

    def _columns(self, operand: Operand) -> int:
        has_columns = Extent.PER_COLUMN in operand.extent
        return ceil_div(self._job.layout.width, self._page_shape[1]) if has_columns else 1


def bytes_outside(job: Job, page_shape: tuple[int, int]) -> int:
    """The size of the arrays that are not resident, in whole pages."""
    layout, (height, width) = job.layout, page_shape

    def size(array: Operand) -> int:
        is_row = array.extent == Extent.PER_COLUMN
        tensor = layout.summed_tensor(array) if is_row else layout.tensor(array)
        pages = tensor.groups * ceil_div(tensor.rows, height) * ceil_div(tensor.width, width)
        return pages * height * width * jnp.dtype(array.dtype).itemsize

    return sum(size(array) for array in job.arrays if not job.is_resident(array))
