"""The tensors outside the tiles, as matrices. They outlive a launch."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.errors import TileMemoryError
from tessella.sim._index import Variables, resolve
from tessella.sim._memory import poisoned, to_matrix, to_pages
from tessella.sim._program import PagedArray, RowOrder, Window


class _Runs(Frozen):
    """Stretches of `length` elements, each in one row of a tensor."""

    present: np.ndarray
    """Which rows of which tiles' windows they are."""
    rows: np.ndarray
    columns: np.ndarray
    length: int

    def get(self, matrix: np.ndarray) -> np.ndarray:
        found: np.ndarray = sliding_window_view(matrix, self.length, 1)[self.rows, self.columns]
        return found

    def set(self, matrix: np.ndarray, values: np.ndarray | bool) -> None:
        sliding_window_view(matrix, self.length, 1, writeable=True)[self.rows, self.columns] = (
            values
        )


class Storage:
    def __init__(self, inputs: Mapping[str, np.ndarray]) -> None:
        self._values = dict(inputs)
        self._written: dict[str, np.ndarray] = {}
        """Of the tensors that are not inputs."""
        self._ordered_rows = functools.cache(RowOrder.rows)

    def result(self, name: str) -> np.ndarray:
        if name not in self._written or not self._written[name].all():
            raise TileMemoryError(f"the program leaves some or all of {name!r} unwritten")
        return self._values[name]

    def read(
        self, who: object, window: Window, variables: Variables, tiles: int, page: tuple[int, int]
    ) -> np.ndarray:
        """Each tile's pages, with their padding poisoned."""
        name, shape = window.tensor.name, (tiles, window.bands * page[0], window.columns * page[1])
        matrix = None
        for runs in self._locate(who, window, variables, tiles, page):
            if name in self._written and not runs.get(self._written[name]).all():
                raise TileMemoryError(f"{who} reads a part of {name!r} that is unwritten")
            found = runs.get(self._values[name])
            if found.shape == (tiles * shape[1], shape[2]):
                return to_pages(found.reshape(shape), page)
            matrix = poisoned(shape, window.tensor.dtype) if matrix is None else matrix
            matrix[runs.present, : runs.length] = found
        return to_pages(poisoned(shape, window.tensor.dtype) if matrix is None else matrix, page)

    def write(self, who: object, window: Window, variables: Variables, pages: np.ndarray) -> None:
        name, matrix = window.tensor.name, to_matrix(pages, window.bands)
        if name in self._values and name not in self._written:
            raise TileMemoryError(f"{who} writes to {name!r}, which is an input")
        for runs in self._locate(who, window, variables, len(pages), pages.shape[2:]):
            runs.set(self._values[name], matrix[runs.present, : runs.length])
            runs.set(self._written[name], True)

    def _locate(
        self, who: object, window: Window, variables: Variables, tiles: int, page: tuple[int, ...]
    ) -> Iterator[_Runs]:
        """What is not padding. Windows at the tensor's right edge have shorter runs."""
        tensor, (height, width) = window.tensor, page
        self._allocate(tensor)
        band, column = np.empty((2, tiles, 1), int)
        band[:], column[:] = resolve(window.band, variables), resolve(window.column, variables)
        bands, columns = tensor.pages((height, width))
        outside = (band < 0) | (band > bands - window.bands)
        outside |= (column < 0) | (column > columns - window.columns)
        if outside.any():
            raise TileMemoryError(
                f"{who} is out of bounds in {tensor.name!r}: {window.bands}x{window.columns} pages "
                f"at ({band[outside][0]}, {column[outside][0]}), of {bands}x{columns}"
            )
        padded_rows = band * height + np.arange(window.bands * height)
        group, row = np.divmod(padded_rows, ceil_div(tensor.rows, height) * height)
        first = column * width + window.shift
        lengths = np.minimum(window.columns * width, tensor.width - first)
        for length in set(lengths.ravel().tolist()):
            present = (row < tensor.rows) & (lengths == length)
            rows = (group * tensor.rows + row)[present]
            rows = self._ordered_rows(tensor.order)[rows] if tensor.order else rows
            yield _Runs(present, rows, first[present.nonzero()[0], 0], length)

    def _allocate(self, tensor: PagedArray) -> None:
        if tensor.name not in self._values:
            shape = (tensor.groups * tensor.rows, tensor.width)
            self._values[tensor.name] = poisoned(shape, tensor.dtype)
            self._written[tensor.name] = np.zeros(shape, bool)
