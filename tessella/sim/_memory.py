"""Each tile's simulated bytes.

Fresh bytes are 0xFF, a NaN in every float format, and reading one that nothing wrote is an error.
Tiles that do the same at the same time are served together, so arrays have a leading axis of tiles.
"""

from typing import Any

import numpy as np

from tessella.chips._formats import is_held_as_float32, value_dtype
from tessella.errors import TileMemoryError
from tessella.sim._program import Program
from tessella.sim._state import Tile

_POISON = 0xFF

Pages = range | np.ndarray
"""Places in a buffer, in ascending order unless they wrap round a ring. A matrix has a row for each
tile."""


def poisoned(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    element: np.dtype[Any] = value_dtype(dtype)
    return np.full((*shape[:-1], shape[-1] * element.itemsize), _POISON, np.uint8).view(element)


def bounds(pages: Pages) -> tuple[int, int]:
    return (pages[0], pages[-1]) if isinstance(pages, range) else (pages.min(), pages.max())


class TileMemory:
    """Pages come and go as arrays of shape [tiles, pages, *page_shape].

    `among` picks tiles by their place in `tile.ids`, and is broadcast against `pages`.
    """

    def __init__(self, tile: Tile, program: Program, usable: int) -> None:
        tiles, size = len(tile.ids), program.tile_bytes(tile.cohort)
        if size > usable:
            raise TileMemoryError(
                f"tile {tile.ids[0]} allocates {size:,} bytes, and has {usable:,}"
            )
        self.bytes = np.full((tiles, size), _POISON, np.uint8)
        self._every_tile = np.arange(tiles)[:, None]
        self._pages: dict[str, np.ndarray] = {}
        self._written: dict[str, np.ndarray] = {}
        address = 0
        for buffer in tile.cohort.buffers:
            end = address + buffer.pages * program.page_bytes(buffer.dtype)
            shape = (tiles, buffer.pages, *program.page_shape)
            if is_held_as_float32(buffer.dtype):  # its bytes are too few for that
                elements = poisoned(shape, buffer.dtype)
            else:
                elements = self.bytes[:, address:end].view(value_dtype(buffer.dtype))
            self._pages[buffer.name] = elements.reshape(shape)
            self._written[buffer.name] = np.zeros(shape[:2], bool)
            address += program.buffer_bytes(buffer)

    def read(
        self, who: object, name: str, pages: Pages, among: np.ndarray | None = None
    ) -> np.ndarray:
        """May be a view."""
        index = self._index(who, "reads", name, pages, among)
        written = self._written[name][index]
        if not written.all():
            page = np.broadcast_to(pages, written.shape)[~written][0]
            raise TileMemoryError(f"{who} reads page {page} of buffer {name!r}, which is unwritten")
        values: np.ndarray = self._pages[name][index]
        return values

    def write(
        self,
        who: object,
        name: str,
        pages: Pages,
        values: np.ndarray,
        among: np.ndarray | None = None,
    ) -> None:
        index = self._index(who, "writes", name, pages, among)
        self._pages[name][index] = values
        self._written[name][index] = True

    def discard(self, name: str, pages: np.ndarray) -> None:
        self._written[name][:, pages] = False

    def _index(
        self, who: object, verb: str, name: str, pages: Pages, among: np.ndarray | None
    ) -> tuple[slice | np.ndarray, slice | np.ndarray]:
        size, (first, last) = self._written[name].shape[1], bounds(pages)
        if first < 0 or last >= size:
            raise TileMemoryError(
                f"{who} overflows buffer {name!r}: it {verb} pages {first} to {last} of {size}"
            )
        if isinstance(pages, range) and among is None:
            return slice(None), slice(pages.start, pages.stop, pages.step)
        return self._every_tile if among is None else among, np.asarray(pages)


def to_matrix(pages: np.ndarray, bands: int) -> np.ndarray:
    """Always a copy."""
    tiles, _, height, width = pages.shape
    rows = pages.reshape(tiles, bands, -1, height, width).swapaxes(2, 3)
    return rows.copy().reshape(tiles, bands * height, -1)


def to_pages(matrix: np.ndarray, page: tuple[int, ...]) -> np.ndarray:
    (tiles, rows, _), (height, width) = matrix.shape, page
    pages = matrix.reshape(tiles, rows // height, height, -1, width).swapaxes(2, 3)
    return pages.reshape(tiles, -1, height, width)
