"""Simulated memory: each tile's bytes, and the tensors outside the tiles.

Fresh bytes are 0xFF, a NaN in every float format, and reading one that nothing wrote is an error.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tessella.chips._description import Device
from tessella.chips._formats import is_held_as_float32, value_dtype
from tessella.errors import TileMemoryError
from tessella.sim._index import ceil_div, resolve
from tessella.sim._program import Buffer, Cohort, Program, RowOrder, Tensor, Window

POISON = 0xFF


def poisoned(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    element: np.dtype[Any] = value_dtype(dtype)
    return np.full((*shape[:-1], shape[-1] * element.itemsize), POISON, np.uint8).view(element)


class TileMemory:
    """One tile's memory. Pages come and go as arrays of shape [pages, *page_shape]."""

    def __init__(self, tile: int, program: Program, cohort: Cohort, device: Device) -> None:
        size = program.tile_bytes(cohort)
        if size > device._usable_memory:
            raise TileMemoryError(
                f"tile {tile} allocates {size:,} bytes, and {device} has {device._usable_memory:,}"
            )
        self.bytes = np.full(size, POISON, np.uint8)
        self._pages: dict[str, np.ndarray] = {}
        self._written: dict[str, np.ndarray] = {}
        address = 0
        for buffer in cohort.buffers:
            end = address + buffer.pages * program.page_bytes(buffer.dtype)
            if is_held_as_float32(buffer.dtype):  # its bytes are too few for that
                elements = poisoned((buffer.pages, *program.page_shape), buffer.dtype)
            else:
                elements = self.bytes[address:end].view(value_dtype(buffer.dtype))
            self._pages[buffer.name] = elements.reshape(buffer.pages, *program.page_shape)
            self._written[buffer.name] = np.zeros(buffer.pages, bool)
            address += program.buffer_bytes(buffer)

    def read(self, who: object, name: str, pages: np.ndarray) -> np.ndarray:
        self._check_bounds(who, "reads", name, pages)
        written = self._written[name][pages]
        if not written.all():
            raise TileMemoryError(
                f"{who} reads page {pages[written.argmin()]} of buffer {name!r}, which is unwritten"
            )
        values: np.ndarray = self._pages[name][pages]
        return values

    def write(self, who: object, name: str, pages: np.ndarray, values: np.ndarray) -> None:
        self._check_bounds(who, "writes", name, pages)
        self._pages[name][pages] = values
        self._written[name][pages] = True

    def discard(self, buffer: Buffer, pages: np.ndarray) -> None:
        self._pages[buffer.name].view(np.uint8)[pages] = POISON
        self._written[buffer.name][pages] = False

    def _check_bounds(self, who: object, verb: str, name: str, pages: np.ndarray) -> None:
        size = len(self._pages[name])
        if pages[0] < 0 or pages[-1] >= size:
            raise TileMemoryError(
                f"{who} overflows buffer {name!r}: it {verb} pages {pages[0]} to {pages[-1]} "
                f"of {size}"
            )


class Storage:
    """The tensors outside the tiles, as matrices. They outlive a launch."""

    def __init__(self, inputs: Mapping[str, np.ndarray]) -> None:
        self._values = dict(inputs)
        self._written = {name: np.ones(values.shape, bool) for name, values in inputs.items()}
        self._ordered_rows = functools.cache(RowOrder.rows)

    def result(self, name: str) -> np.ndarray:
        if name not in self._written or not self._written[name].all():
            raise TileMemoryError(f"the program leaves some or all of {name!r} unwritten")
        return self._values[name]

    def read(
        self, who: object, window: Window, variables: Mapping[str, int], page: tuple[int, int]
    ) -> np.ndarray:
        """The window's pages, with their padding poisoned."""
        tensor = window.tensor
        present, rows, columns = self._locate(who, window, variables, page)
        if not self._written[tensor.name][rows, columns].all():
            raise TileMemoryError(f"{who} reads a part of {tensor.name!r} that is unwritten")
        matrix = poisoned((window.bands * page[0], window.columns * page[1]), tensor.dtype)
        matrix[present, : columns.stop - columns.start] = self._values[tensor.name][rows, columns]
        return to_pages(matrix, page)

    def write(
        self, who: object, window: Window, variables: Mapping[str, int], pages: np.ndarray
    ) -> None:
        present, rows, columns = self._locate(who, window, variables, pages.shape[1:])
        matrix = to_matrix(pages, window.bands)[present, : columns.stop - columns.start]
        self._values[window.tensor.name][rows, columns] = matrix
        self._written[window.tensor.name][rows, columns] = True

    def _locate(
        self, who: object, window: Window, variables: Mapping[str, int], page: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray, slice]:
        """Which of the window's rows are not padding, where they are stored, and its columns."""
        tensor, (height, width) = window.tensor, page
        self._allocate(tensor)
        band, column = resolve(window.band, variables), resolve(window.column, variables)
        group_bands = ceil_div(tensor.rows, height)
        bands, columns = tensor.groups * group_bands, ceil_div(tensor.width, width)
        if not (0 <= band <= bands - window.bands and 0 <= column <= columns - window.columns):
            raise TileMemoryError(
                f"{who} is out of bounds in {tensor.name!r}: {window.bands}x{window.columns} pages "
                f"at ({band}, {column}), of {bands}x{columns}"
            )
        padded_rows = np.arange(band * height, (band + window.bands) * height)
        group, row = np.divmod(padded_rows, group_bands * height)
        present = row < tensor.rows
        rows = (group * tensor.rows + row)[present]
        if tensor.order:
            rows = self._ordered_rows(tensor.order)[rows]
        end = min((column + window.columns) * width, tensor.width)
        return present, rows, slice(column * width, end)

    def _allocate(self, tensor: Tensor) -> None:
        if tensor.name not in self._values:
            shape = (tensor.groups * tensor.rows, tensor.width)
            self._values[tensor.name] = poisoned(shape, tensor.dtype)
            self._written[tensor.name] = np.zeros(shape, bool)


def to_matrix(pages: np.ndarray, bands: int) -> np.ndarray:
    _, height, width = pages.shape
    return pages.reshape(bands, -1, height, width).swapaxes(1, 2).reshape(bands * height, -1)


def to_pages(matrix: np.ndarray, page: tuple[int, int]) -> np.ndarray:
    height, width = page
    bands = matrix.shape[0] // height
    return matrix.reshape(bands, height, -1, width).swapaxes(1, 2).reshape(-1, height, width)
