"""Writes the LLVM function that runs some units of a call's work."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import Family
from tessella.numerics._arithmetic import Arithmetic, arithmetic_of
from tessella.numerics._expression import Extent, Node, ancestry
from tessella.numerics.native._code import Carried, Code, Index
from tessella.numerics.native._passes import COLUMNS, Passes, RowPass
from tessella.numerics.native._runtime import KERNEL, data_of
from tessella.numerics.native._vectors import (
    IN_MEMORY,
    Lanes,
    Vector,
    VectorAlu,
    float_text,
    joined,
    transposed,
)

_CACHE_LINE = 16
"""Floats."""
_ROWS_TOGETHER = 2
"""They share the loads of parameters, and hide the latency of each other's sums."""

Known = dict[Node, Vector]


class _Array(NamedTuple):
    address: str
    dtype: str
    is_held: bool = False
    """Whether it is on the stack. Then it has a block's rows or one group's, as they are used."""


class _Row(NamedTuple):
    """One row in one pass: where its arrays start, and its sums so far."""

    place: Index
    fixed: Known
    given: Mapping[Node, _Array]
    made: Sequence[tuple[Node, _Array]]
    kept: Mapping[Node, _Array]
    ahead: Sequence[_Array]
    partial_sums: Mapping[Node, _Array]
    totals: Mapping[Node, Carried]


def kernel_source(passes: Passes, dtypes: Mapping[str, str], family: Family) -> str:
    """Its results are those of `passes`, and then each column sum's lanes."""
    return _Writer(passes, dtypes, family).source()


class _Writer:
    def __init__(self, passes: Passes, dtypes: Mapping[str, str], family: Family) -> None:
        self.passes, self.family, self.code = passes, family, Code()
        code = self.code
        given = {
            name: _Array(data_of(code, "%operands", place), dtypes[name])
            for place, name in enumerate(passes.inputs)
        }
        self.inputs = {n: given[n.name] for n in passes.nodes if n.operation == "input"}
        made = [*passes.results, *((node, "float32") for node in passes.column_sums)]
        arrays = [
            (node, _Array(data_of(code, "%results", place), dtype))
            for place, (node, dtype) in enumerate(made)
        ]
        self.results = arrays[: len(passes.results)]
        self.partial_sums = dict(arrays[len(passes.results) :])
        self.constants = {n: code.floats(1) for n in passes.nodes if n.operation == "constant"}
        for node, address in self.constants.items():
            value = float_text(self._arithmetic(1)[1].apply(node))
            code.emit(f"store float {value}, ptr {address}")
        self.lanes_in_use = code.least("%rows", passes.lanes)
        self.held_width = ceil_div(passes.width, _CACHE_LINE) * _CACHE_LINE
        sizes = {Extent.FULL: passes.block * self.held_width, Extent.PER_COLUMN: self.held_width}
        self.held = {n: _Array(code.floats(sizes[n.extent]), "float32", True) for n in passes.held}
        self.held_group = code.floats(2)
        code.emit(f"store i64 -1, ptr {self.held_group}")

    def source(self) -> str:
        code, passes = self.code, self.passes
        rows = self.lanes_in_use if passes.column_sums else "%rows"
        blocks = code.integer("udiv", code.integer("add", rows, passes.block - 1), passes.block)
        self._phase(0, blocks, self._rows)
        if passes.column_units:
            self._phase(1, passes.column_units, self._columns)
        return code.function(KERNEL)

    def _phase(self, number: int, per_group: Index, run: Callable[[Index], None]) -> None:
        code = self.code
        is_asked = code.integer("icmp eq", "%phase", number)
        with code.only_if(is_asked), code.loop("%first", "%end") as unit:
            self.group = code.integer("udiv", unit, per_group)
            run(code.integer("urem", unit, per_group))

    # The first phase

    def _rows(self, part: Index) -> None:
        code, passes = self.code, self.passes
        self._hold_parameters()
        self.first_lane = code.integer("mul", part, passes.block)
        step = passes.lanes if passes.column_sums else "%rows"
        with code.loop(self.first_lane, "%rows", step) as self.first_row:
            self.count = code.least(code.integer("sub", "%rows", self.first_row), passes.block)
            self._block()

    def _hold_parameters(self) -> None:
        """Widens those of this group, unless the unit before had the same."""
        code, alu = self.code, VectorAlu(self.code, _CACHE_LINE)
        if not (nodes := [node for node in self.held if node.extent == Extent.PER_COLUMN]):
            return
        before = code.value(f"load i64, ptr {self.held_group}")
        with code.only_if(code.integer("icmp ne", before, self.group)):
            code.emit(f"store i64 {self.group}, ptr {self.held_group}")
            given = {node: self._from(self.inputs[node], self.group) for node in nodes}

            def step(column: Index, count: int) -> None:
                loaded = self._loaded(given, alu, column, count)
                for node in nodes:
                    alu.store(loaded[node], self._at(self.held[node], column))

            self._over_columns(0, self.passes.width, step)

    def _block(self) -> None:
        code, passes = self.code, self.passes
        alu, arithmetic = self._arithmetic(passes.statistics)
        statistics = self._constants(alu)
        for node in (node for node in self.inputs if node.extent == Extent.PER_ROW):
            statistics[node] = self._load_statistic(node, alu)
        parameters = {n: a for n, a in self.held.items() if n.extent == Extent.PER_COLUMN}
        readable = self.inputs | parameters
        for each in passes.over_rows:
            for node in each.statistics:
                self._value(node, arithmetic, statistics)
            kept = {n: a for n, a in self.held.items() if n in each.needed and readable.get(n) != a}
            if each.needed:
                for node, address in self._pass(each, statistics, readable, kept).items():
                    statistics[node] = arithmetic.finish(
                        node, self._lanes_of_block(address, alu), passes.width
                    )
            stored = (self.results[place] for place in each.stored)
            readable = {n: a for n, a in stored if a.dtype == n.dtype} | readable | kept
        for node, array in self.results:
            if node.extent == Extent.PER_ROW:
                spilled, (one, arithmetic) = self._spilled(statistics[node]), self._arithmetic(1)
                with code.loop(0, self.count) as row:
                    value = one.load(code.address("float", spilled, row))
                    one.store(
                        arithmetic.narrow(value, array.dtype), self._at(array, self._row(row))
                    )

    def _pass(
        self,
        which: RowPass,
        statistics: Known,
        readable: Mapping[Node, _Array],
        kept: Mapping[Node, _Array],
    ) -> dict[Node, str]:
        """Gives the address of each fold's lanes, row after row."""
        code, passes, folds, sums = self.code, self.passes, which.folds, which.sums
        alu, arithmetic = self._arithmetic(passes.lanes if folds else 2 * _CACHE_LINE)
        rowwise = (node for node in which.needed if node.extent == Extent.PER_ROW)
        spilled = {node: self._spilled(statistics[node]) for node in rowwise}
        arrays = {n: readable[n] for n in which.needed if n in readable and n not in spilled}
        lanes = {node: code.floats(passes.statistics * passes.lanes) for node in folds}
        by_column = {n: a for n, a in arrays.items() if n.extent == Extent.PER_COLUMN}
        parameters = {node: self._of_row(node, array, 0) for node, array in by_column.items()}
        by_row = {node: array for node, array in arrays.items() if node not in by_column}
        together = 1 if sums else _ROWS_TOGETHER

        def begun(row: Index) -> _Row:
            stored = (self.results[place] for place in which.stored)
            lane = self._lane(code.integer("add", self.first_lane, row))
            partial_sums = {node: self._from(self.partial_sums[node], lane) for node in sums}
            self._clear([*partial_sums.values()])
            return _Row(
                place=row,
                fixed={n: alu.repeated(code.address("float", a, row)) for n, a in spilled.items()},
                given={node: self._of_row(node, array, row) for node, array in by_row.items()},
                made=[(node, self._of_row(node, array, row)) for node, array in stored],
                kept={node: self._of_row(node, array, row) for node, array in kept.items()},
                ahead=self._ahead(which, row),
                partial_sums=partial_sums,
                totals={
                    n: Carried(alu.type_of("float"), alu.lifted(_first(n)).name) for n in folds
                },
            )

        with code.loop(0, self.count, together) as first:
            last, constants = code.integer("sub", self.count, 1), self._constants(alu)
            # Past the block's end, its last row is taken again.
            rows = [begun(code.least(code.integer("add", first, i), last)) for i in range(together)]

            def step(column: Index, count: int) -> None:
                shared = constants | self._loaded(parameters, alu, column, count)
                for row in rows:
                    self._step(row, shared, arithmetic, column, count)

            whole, rest = divmod(passes.width, alu.size)
            if whole:
                totals = [total for row in rows for total in row.totals.values()]
                with code.loop(0, whole * alu.size, alu.size, totals) as column:
                    step(column, alu.size)
            if rest:
                step(whole * alu.size, rest)
            for row in rows:
                for node, total in row.totals.items():
                    address = code.address(f"[{passes.lanes} x float]", lanes[node], row.place)
                    alu.store(Vector(alu, total.value, "float32"), address)
        return lanes

    def _step(
        self, row: _Row, shared: Known, arithmetic: Arithmetic, column: Index, count: int
    ) -> None:
        """Takes one vector of a row through a pass."""
        alu = cast(VectorAlu, arithmetic.alu)
        known = shared | row.fixed | self._loaded(row.given, alu, column, count)
        for array in row.ahead:
            alu.prefetch(self._at(array, column), array.dtype, count)
        for node, array in row.kept.items():
            alu.store(self._value(node, arithmetic, known), self._at(array, column), count)
        for node, array in row.made:
            result = self._result(node, array.dtype, arithmetic, known)
            alu.store(result, self._at(array, column), count)
        for node, array in row.partial_sums.items():
            address = self._at(array, column)
            term = self._value(node.arguments[0], arithmetic, known)
            alu.store(alu.load(address, count=count) + term, address, count)
        for node, total in row.totals.items():
            term = self._value(node.arguments[0], arithmetic, known)
            total.value = _folded(node, Vector(alu, total.value, "float32"), term, count)

    def _ahead(self, which: RowPass, row: Index) -> list[_Array]:
        """Returns the rows to prefetch in this pass, so that memory is busy while it computes.

        The last pass asks for the next block's inputs, and the one before it for its results.
        """
        code, working = self.code, [each for each in self.passes.over_rows if each.needed]
        passes_left = len(working) - 1 - working.index(which)
        if passes_left == 1:
            return [self._of_row(*self.results[place], row) for place in working[-1].stored]
        if passes_left or len(working) == 1:
            return []
        last = code.integer("sub", code.integer("sub", "%rows", 1), self.first_row)
        step = self.passes.lanes if self.passes.column_sums else self.passes.block
        following = code.least(code.integer("add", row, step), last)
        full = (each for each in self.inputs.items() if each[0].extent == Extent.FULL)
        return [self._of_row(*each, following) for each in full]

    def _clear(self, partial_sums: Sequence[_Array]) -> None:
        """Before a lane's first term."""
        if partial_sums:
            with self.code.only_if(self.code.less(self.first_row, self.passes.lanes)):
                alu = VectorAlu(self.code, _CACHE_LINE)

                def step(column: Index, count: int) -> None:
                    for array in partial_sums:
                        alu.store(alu.lifted(np.float32(-0.0)), self._at(array, column), count)

                self._over_columns(0, self.passes.width, step)

    def _lanes_of_block(self, address: str, alu: VectorAlu) -> Lanes:
        lanes, eight = self.passes.lanes, VectorAlu(self.code, 8)

        def of_eight(row: int, first: int) -> list[Vector]:
            starts = range(row * lanes + first, (row + 8) * lanes, lanes)
            return transposed([eight.load(self.code.address("float", address, s)) for s in starts])

        found = Lanes()
        for first in range(0, lanes, 8):
            parts = [of_eight(row, first) for row in range(0, alu.size, 8)]
            found += map(joined, zip(*parts, strict=True))
        return found

    def _load_statistic(self, node: Node, alu: VectorAlu) -> Vector:
        code, array, one = self.code, self.inputs[node], VectorAlu(self.code, 1)
        spilled = code.floats(alu.size)
        with code.loop(0, self.count) as row:
            value = self._operand(node, one.load(self._at(array, self._row(row)), array.dtype))
            one.store(one.flush(value), code.address("float", spilled, row))
        return alu.load(spilled)

    def _spilled(self, statistic: Vector) -> str:
        address = self.code.floats(statistic.alu.size)
        statistic.alu.store(statistic, address)
        return address

    # The second phase

    def _columns(self, part: Index) -> None:
        code, passes = self.code, self.passes
        alu, arithmetic = self._arithmetic(_CACHE_LINE)
        own = ((node, a) for node, a in self.results if node.extent == Extent.PER_COLUMN)
        results = [(node, self._from(array, self.group)) for node, array in own]
        needed = ancestry((node for node, _ in results), passes.column_sums)
        arrays = {n: self._from(self.inputs[n], self.group) for n in needed if n in self.inputs}

        def step(column: Index, count: int) -> None:
            known = self._constants(alu) | self._loaded(arrays, alu, column, count)
            for node, array in self.partial_sums.items():
                known[node] = arithmetic.combine_lanes(self._padded(array, alu, column, count))
            for node, array in results:
                result = self._result(node, array.dtype, arithmetic, known)
                alu.store(result, self._at(array, column), count)

        first = code.integer("mul", part, COLUMNS)
        self._over_columns(first, code.integer("add", first, COLUMNS), step)

    def _padded(self, array: _Array, alu: VectorAlu, column: Index, count: int) -> Lanes:
        """The lanes, once zeros have filled up the last rows."""
        code, lanes = self.code, self.passes.lanes
        spilled, vector = code.floats(lanes * alu.size), alu.type_of("float")
        last = code.integer("sub", "%rows", 1)
        zero, minus_zero = (alu.lifted(np.float32(value)) for value in (0.0, -0.0))
        with code.loop(0, lanes) as lane:
            own = self._from(array, self._lane(code.least(lane, last)))
            total = alu.load(self._at(own, column), count=count)
            total = alu.computed(f"select i1 {code.less(last, lane)}, {zero}, {total}")
            is_short = code.less(code.integer("urem", last, lanes), lane)
            total += alu.computed(f"select i1 {is_short}, {zero}, {minus_zero}")
            alu.store(total, code.address(vector, spilled, lane))
        return Lanes(alu.load(code.address(vector, spilled, lane)) for lane in range(lanes))

    def _over_columns(self, first: Index, end: Index, step: Callable[[Index, int], None]) -> None:
        code, rest = self.code, self.passes.width % _CACHE_LINE
        if whole := self.passes.width - rest:
            stop = code.least(end, whole)
            with (
                code.only_if(code.less(first, stop)),
                code.loop(first, stop, _CACHE_LINE) as column,
            ):
                step(column, _CACHE_LINE)
        if rest:
            with code.only_if(code.less(whole, end)):
                step(whole, rest)

    # Values and their places

    def _arithmetic(self, size: int) -> tuple[VectorAlu, Arithmetic]:
        alu = VectorAlu(self.code, size)
        return alu, arithmetic_of(self.family, alu)

    def _constants(self, alu: VectorAlu) -> Known:
        return {node: alu.repeated(address) for node, address in self.constants.items()}

    def _loaded(
        self, arrays: Mapping[Node, _Array], alu: VectorAlu, column: Index, count: int
    ) -> Known:
        known = {n: alu.counting_from(column) for n in self.passes.nodes if n.operation == "iota"}
        loaded = {n: alu.load(self._at(a, column), a.dtype, count) for n, a in arrays.items()}
        fresh = {n: self._operand(n, loaded[n]) for n, a in arrays.items() if not a.is_held}
        return known | loaded | fresh

    def _operand(self, node: Node, values: Vector) -> Vector:
        """What the kernel itself has stored needs no care."""
        arithmetic = arithmetic_of(self.family, values.alu)
        return arithmetic.operand(values, node.dtype) if node in self.inputs else values

    def _value(self, root: Node, arithmetic: Arithmetic, known: Known) -> Vector:
        for node in (node for node in ancestry([root], known) if node not in known):
            # The processor flushes what it adds or multiplies, but not what is read as bits.
            reads_bits = node.operation in ("rsqrt", "sqrt", "log", "round")
            arguments: Iterable[Vector] = (
                arithmetic.alu.flush(known[a]) if reads_bits and a in self.inputs else known[a]
                for a in node.arguments
            )
            known[node] = arithmetic.apply(node, *arguments)
        return known[root]

    def _result(self, node: Node, dtype: str, arithmetic: Arithmetic, known: Known) -> Vector:
        value = self._value(node, arithmetic, known)
        if node.operation == "round" and node.dtype == dtype:
            return dataclasses.replace(value, dtype=dtype)
        if node.stored_as_is and dtype == "float32":  # as if its terms had been sealed
            first, second = (known[argument] for argument in node.arguments)
            return value.alu.where(first.either_is_nan(second), np.nan, value)
        stored: Vector = arithmetic.narrow(value, dtype)
        return stored

    def _row(self, in_block: Index) -> str:
        return self.code.offset(
            self.code.integer("add", self.first_row, in_block), self.group, "%rows"
        )

    def _lane(self, lane: Index) -> str:
        """Its row of the partial sums."""
        return self.code.offset(lane, self.group, self.lanes_in_use)

    def _of_row(self, node: Node, array: _Array, in_block: Index) -> _Array:
        is_full = node.extent == Extent.FULL
        if not array.is_held:
            return self._from(array, self._row(in_block) if is_full else self.group)
        start = self.code.integer("mul", in_block, self.held_width * is_full)
        return array._replace(address=self._at(array, start))

    def _from(self, array: _Array, row: Index) -> _Array:
        return _Array(
            self._at(array, self.code.integer("mul", row, self.passes.width)), array.dtype
        )

    def _at(self, array: _Array, index: Index) -> str:
        return self.code.address(IN_MEMORY[array.dtype], array.address, index)


def _first(fold: Node) -> np.float32:
    return np.float32(-np.inf if fold.operation == "row_max" else -0.0)


def _folded(fold: Node, total: Vector, term: Vector, count: int) -> str:
    alu, is_maximum = total.alu, fold.operation == "row_max"
    if count < alu.size:
        padding = alu.lifted(np.float32(-np.inf if is_maximum else 0))
        term = alu.shuffled(term, padding, (i if i < count else alu.size for i in range(alu.size)))
    folded: Vector = alu.maximum(total, term) if is_maximum else total + term
    return folded.name
