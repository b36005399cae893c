"""Carries out a `Compute` instruction on the pages of alike tiles, the leading axis."""

from collections.abc import Hashable, Sequence

import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import Family
from tessella.chips._formats import BLOCK_FLOATS
from tessella.errors import TileMemoryError
from tessella.numerics._alu import NumpyAlu, Values
from tessella.numerics._arithmetic import arithmetic_of
from tessella.numerics._expression import Extent, Node
from tessella.sim._index import Address
from tessella.sim._memory import poisoned, to_matrix, to_pages
from tessella.sim._program import Compute, Turn


class VectorUnit:
    def __init__(self, family: Family, tiles: int, page_shape: tuple[int, int]) -> None:
        self._alu = NumpyAlu()
        self._arithmetic = arithmetic_of(family, self._alu)
        self._tiles, self._page_shape = tiles, page_shape
        self._accumulators: dict[Node, tuple[Values, int]] = {}

    def run(
        self, who: object, compute: Compute, loaded: Sequence[np.ndarray], first_column: Address
    ) -> list[np.ndarray]:
        """Takes the pages of each load, and returns those of each store."""
        height, width = self._page_shape
        shape = (self._tiles, compute.bands * height, compute.columns * width)
        with np.errstate(all="ignore"):
            values = {
                node: self._operand(node, pages, compute)
                for (node, _), pages in zip(compute.loads, loaded, strict=True)
            }
            for node in compute.steps:
                if node.is_sum:
                    values[node] = self._finish(who, node)
                elif node.operation == "iota":
                    first = np.reshape(first_column, (-1, 1, 1)) * width
                    values[node] = (first + np.arange(shape[-1])).astype(np.float32)
                elif node.operation == "transpose":
                    pages = to_pages(values[node.arguments[0]], self._page_shape)
                    values[node] = to_matrix(pages.mT, compute.bands)
                else:
                    arguments = (_storable(node.dtype, values[a], compute) for a in node.arguments)
                    values[node] = self._arithmetic.apply(node, *arguments)
            for total in compute.accumulates:
                terms = np.broadcast_to(values[total.arguments[0]], shape)
                self._accumulate(total, terms, compute.terms)
            stored = [
                self._arithmetic.result(
                    node, _storable(span.buffer.dtype, values[node], compute), span.buffer.dtype
                )
                for node, span in compute.stores
            ]
        stored = [np.broadcast_to(matrix, shape) for matrix in stored]
        if compute.actions:
            stored = _with_shared_pages(compute, stored)
        if compute.clears_padding:
            pairs = zip(compute.stores, stored, strict=True)
            stored = [self._without_padding(compute, node, each) for (node, _), each in pairs]
        return [to_pages(matrix, self._page_shape) for matrix in stored]

    def _without_padding(self, compute: Compute, node: Node, matrix: np.ndarray) -> np.ndarray:
        """A result is cleared before it is transposed."""
        *_, before_packing, _ = (None, None, *compute.actions)
        if node.operation != "transpose" or not isinstance(before_packing, Turn):
            return _cleared(matrix, compute.terms)

        def turned(matrix: np.ndarray) -> np.ndarray:
            return to_matrix(to_pages(matrix, self._page_shape).mT, compute.bands)

        return turned(_cleared(turned(matrix), compute.terms))

    def _operand(self, node: Node, pages: np.ndarray, compute: Compute) -> np.ndarray:
        if node.extent == Extent.FULL:
            matrix: np.ndarray = self._alu.widen(to_matrix(pages, compute.bands))
        elif node.extent == Extent.PER_COLUMN:  # the first row serves every row
            matrix = self._alu.widen(to_matrix(pages[:, :, :1], 1))
        elif compute.actions:
            matrix = self._alu.widen(pages[:, 0, :, :1])
        else:  # one page serves every page
            matrix = np.tile(self._alu.widen(pages[:, 0]), compute.columns)
        read: np.ndarray = self._arithmetic.operand(matrix, node.dtype)
        return read

    def _accumulate(self, total: Node, matrix: np.ndarray, count: int) -> None:
        lanes = self._arithmetic.lanes
        terms = (matrix if total.folds_row else matrix.mT)[..., :count]
        if total.operation == "row_max":
            earlier = [self._accumulators[total][0]] if total in self._accumulators else []
            largest = np.concatenate([*earlier, terms], -1).max(-1, keepdims=True)
            self._accumulators[total] = largest, 0
            return
        terms = _padded(terms, ceil_div(count, lanes) * lanes)
        partial, so_far = self._accumulators.get(total, (np.float32(-0.0), 0))
        blocks = np.moveaxis(terms.reshape(*terms.shape[:-1], -1, lanes), -2, 0)
        self._accumulators[total] = self._alu.fold(partial, blocks), so_far + count

    def _finish(self, who: object, total: Node) -> np.ndarray:
        """A row's mean lands in a page's first column, a column's sum in its first row."""
        if total not in self._accumulators:
            raise TileMemoryError(f"{who} reads an accumulator that is unwritten")
        lanes, count = self._accumulators.pop(total)
        height, width = self._page_shape
        if total.folds_row:
            matrix = poisoned((self._tiles, height, width), "float32")
            matrix[..., :1] = self._arithmetic.finish(total, lanes, count)
        else:
            matrix = poisoned((self._tiles, height, lanes.shape[1]), "float32")
            matrix[:, :1] = self._arithmetic.combine_lanes(lanes).mT
        return matrix


def _with_shared_pages(compute: Compute, stored: list[np.ndarray]) -> list[np.ndarray]:
    """Values for each row that go to the same page each take the column that their span names."""
    shared: dict[Hashable, np.ndarray] = {}
    pages = []
    for (node, span), matrix in zip(compute.stores, stored, strict=True):
        page = matrix
        if node.extent == Extent.PER_ROW:
            page = shared.setdefault((span.buffer, span.start), np.zeros_like(matrix))
            page[..., span.shift] = matrix[..., 0]
        pages.append(page)
    return pages


def _padded(matrix: np.ndarray, columns: int) -> np.ndarray:
    if matrix.shape[-1] == columns:
        return matrix
    padded = np.zeros((*matrix.shape[:-1], columns), matrix.dtype)
    padded[..., : matrix.shape[-1]] = matrix
    return padded


def _cleared(matrix: np.ndarray, columns: int) -> np.ndarray:
    return _padded(matrix[..., :columns], matrix.shape[-1])


def _storable(dtype: str, matrix: np.ndarray, compute: Compute) -> np.ndarray:
    """Padding must not have a say in a block float's shared exponent."""
    return _cleared(matrix, compute.terms) if dtype in BLOCK_FLOATS else matrix
