"""Evaluates a kernel's nodes on vectors that come from Dst, and stores them there."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tessella.chips._description import PAGE
from tessella.core.rows.generated._passes import is_rounded_by_packer
from tessella.core.rows.generated._registers import PARTS
from tessella.core.rows.generated._vectors import Vector, VectorUnitAlu
from tessella.numerics._alu import Values
from tessella.numerics._arithmetic import TensixArithmetic
from tessella.numerics._expression import Extent, Node, ancestry

_TAKES_ANY_BITS = ("add", "sub", "mul")
"""The multiply-add flushes a denormal and settles a NaN's bits by itself."""


class VectorUnitArithmetic(TensixArithmetic):
    alu: VectorUnitAlu

    def multiply_add(self, a: Values, b: Values, c: Values) -> Vector:
        return self.alu.multiply_add(a, b, c)

    def combine_lanes(self, lanes: Values) -> Vector:
        """A row's lanes lie in four parts. Addition commutes, so each lane ends with the sum."""
        return self._folded(self.alu.add, lanes)

    def _folded(self, combine: Values, parts: Sequence[Vector]) -> Vector:
        total = parts[-1]
        for part in reversed(parts[:-1]):
            total = combine(part, total)
        for lanes in (4, 2, 1):
            total = combine(total, self.alu.rotated(total, lanes))
        return total

    def finish(self, fold: Node, lanes: Values, width: int) -> Values:
        if fold.operation == "row_max":
            return self.alu.add(self._folded(self.alu.larger, lanes), 0.0)
        return super().finish(fold, lanes, width)

    def spread(self, first_part: Vector) -> Vector:
        """Returns each row's first column in all its lanes."""
        alone = self.alu.where(column_of(self.alu, "0").test("=="), first_part, 0)
        return self.alu.bitcast(self._folded(Vector.__or__, [alone]), np.float32)

    def apply(self, node: Node, *arguments: Values) -> Vector:
        alu = self.alu
        if node.operation == "round":
            rounded = self.packed(arguments[0], node.dtype)
            is_left = is_rounded_by_packer(node)
            return rounded if is_left else alu.emit("as_packed({0})", rounded)
        return alu.bitcast(super().apply(node, *arguments), np.float32)

    def packed(self, values: Vector, dtype: str) -> Vector:
        """Returns what the packer makes the right bits of. It would round ties away from zero."""
        values = self.alu.sealed(values)
        if dtype != "bfloat16":
            return values
        count = 5 + self.alu.is_wormhole
        return self.alu.emit("round_to_even({0})", values, instructions=count, scratch=1)


class Place(NamedTuple):
    slot: int
    part: int | None = None
    """For a value of each row, which shares its page with three others."""


def column_of(alu: VectorUnitAlu, offset: str) -> Vector:
    """Returns, as integers, 0, 2 and so on to 14 along each row, plus an offset."""
    lanes = alu.emit("even_columns()", instructions=2)
    return (lanes if offset == "0" else alu.emit(f"int_add({{0}}, {offset})", lanes)).integer


def load(alu: VectorUnitAlu, slot: int, part: object, name: str, *, by_row: bool = True) -> Vector:
    text = f"load({slot}, {'group' if by_row else 0}, {part})"
    return alu.emit(text, varies=by_row, name=name)


def store(alu: VectorUnitAlu, slot: int, part: object, values: Values) -> None:
    alu.emit(f"store({slot}, group, {part}, {{0}})", values, is_store=True, varies=True)


def identifier(node: Node) -> str:
    return re.sub(r"\W+", "_", node.name or node.operation).strip("_")


class Evaluation:
    """The values of nodes on some parts of one page. Each node is traced for all parts in turn."""

    def __init__(
        self,
        alu: VectorUnitAlu,
        places: Mapping[Node, Place],
        parts: Sequence[str],
        page: str = "page",
    ) -> None:
        self.arithmetic, self.parts = VectorUnitArithmetic(alu), parts
        self._alu, self._places, self._page = alu, places, page
        self.values: dict[Node, list[Vector]] = {}

    def of(self, root: Node) -> list[Vector]:
        for node in ancestry([root], {*self._places, *self.values}):
            if node not in self.values:
                self.values[node] = [self._value(node, i) for i in range(len(self.parts))]
                for vector in self.values[node]:
                    vector.step.name = vector.step.name or identifier(node)
        return self.values[root]

    def stored(self, node: Node, dtype: str) -> list[Vector]:
        """Returns what has to be in Dst for the packer to write the node in that format."""
        if node.operation == "round" and node.dtype == dtype and node not in self._places:
            return self.stored(node.arguments[0], dtype)
        values = self.of(node)
        if node.dtype == dtype == "bfloat16":
            return values
        return [self.arithmetic.packed(self._clean(node, each), dtype) for each in values]

    def cleared(self, values: Sequence[Vector], columns: int, padding: float) -> list[Vector]:
        """Returns the values in the page's first columns, and the padding in the rest."""
        if columns == PAGE:
            return list(values)
        beyond = (column_of(self._alu, f"first_column({part}) - {columns}") for part in self.parts)
        return [
            self._alu.where(column.test(">="), np.float32(padding), each)
            for column, each in zip(beyond, values, strict=True)
        ]

    def clean(self, node: Node) -> list[Vector]:
        return [self._clean(node, each) for each in self.of(node)]

    def _clean(self, node: Node, values: Vector) -> Vector:
        """An input may hold denormals, and NaNs of any sign."""
        is_input = (
            node.arguments[0] if node.operation == "transpose" else node
        ).operation == "input"
        return self._alu.widen(values) if is_input and node.dtype != "int32" else values

    def _value(self, node: Node, which: int) -> Vector:
        alu, part = self._alu, self.parts[which]
        if place := self._places.get(node):
            return self._loaded(node, place, part)
        if node.operation == "iota":
            first = alu.emit(f"bits({PAGE} * ({self._page}))", instructions=2, stalls=2 * PARTS)
            return (column_of(alu, f"first_column({part})") + first).astype(np.float32)
        arguments = [self.values[each][which] for each in node.arguments]
        if node.operation not in _TAKES_ANY_BITS:
            arguments = list(map(self._clean, node.arguments, arguments))
        return self.arithmetic.apply(node, *arguments)

    def _loaded(self, node: Node, place: Place, part: str) -> Vector:
        alu, name = self._alu, identifier(node)
        if place.part is not None:
            return load(alu, place.slot, place.part, name)
        if node.extent == Extent.PER_ROW:
            values = self.arithmetic.spread(load(alu, place.slot, 0, name))
        else:
            values = load(alu, place.slot, part, name, by_row=node.extent == Extent.FULL)
        return values.astype(np.float32) if node.dtype == "int32" else values
