"""The matrix unit's products as a native kernel. One serves every shape.

A unit of work is a block of the result. For each page of K it takes the operands apart on the
stack, works out each group's terms for a few rows, and then adds those into the rows. The loops are
small, so that a group of b stays in registers and neighbouring rows hide each other's latency.

Nearly all pages have only moderate values, whose products need no weights.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.numerics._alu import XlaAlu
from tessella.numerics._arrays import padded
from tessella.numerics.native._call import call_attribute, shared
from tessella.numerics.native._code import Carried, Code, Index
from tessella.numerics.native._library import TARGET, has_avx512, installed
from tessella.numerics.native._runtime import KERNEL, data_of
from tessella.numerics.native._vectors import Avx512Alu, Vector, VectorAlu
from tessella.numerics.tensix import _matrix_unit as matrix
from tessella.numerics.tensix._matrix_unit import GROUP, Factor, MatrixUnit

_ROWS, _COLUMNS = 64, 128
"""Of the result, in a unit of work."""
_FEW_ROWS, _STRIP = 16, 16
"""The rows and the columns whose terms are held at once."""
_GROUPS = PAGE // GROUP
_Range = tuple[Index, Index, Index]


def native_products(
    unit: MatrixUnit, dst: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array | None:
    """`Products`, on one CPU device. None if it is left to XLA."""
    if (key := installed(_source(unit, has_avx512()))) is None:
        return None
    alu, (batch, m, k), n = XlaAlu(on_cpu=True), a.shape, b.shape[2]
    dst, b = (padded(alu, each, 2, _STRIP) for each in (dst, b))
    units = batch * ceil_div(m, _ROWS) * ceil_div(n, _COLUMNS)
    call = call_attribute(key, m, shared(units, 4 * dst.size * k * unit.phases), shared(0, 0), [0])
    run = jax.ffi.ffi_call(
        TARGET, jax.ShapeDtypeStruct(dst.shape, dst.dtype), input_output_aliases={0: 0}
    )
    result: jax.Array = run(dst, a, b, jnp.array(b.shape[1:], np.int32), call=call)
    return result[..., :n]


@functools.cache
def _source(unit: MatrixUnit, has_avx512: bool) -> str:
    return _Writer(unit, has_avx512).source()


class _Writer:
    def __init__(self, unit: MatrixUnit, has_avx512: bool) -> None:
        self.unit, self.code = unit, Code()
        code = self.code
        self.alu = Avx512Alu(code) if has_avx512 else VectorAlu(code, _STRIP)
        self.along = VectorAlu(code, PAGE)
        self.dst = data_of(code, "%results", 0)
        self.a, self.b, sizes = (data_of(code, "%operands", place) for place in (1, 2, 3))
        self.k, self.n = (_size(code, sizes, place) for place in range(2))
        self.left = [code.floats(_ROWS * PAGE) for _ in Factor._fields]
        self.right = [code.floats(PAGE * _STRIP) for _ in Factor._fields]
        self.tops, *self.numbers = (
            code.floats(_GROUPS * _FEW_ROWS * _STRIP) for _ in range(1 + unit.phases)
        )

    def source(self) -> str:
        code = self.code
        across = code.integer("udiv", code.integer("add", self.n, _COLUMNS - 1), _COLUMNS)
        down = code.integer("udiv", code.integer("add", "%rows", _ROWS - 1), _ROWS)
        with code.loop("%first", "%end") as work:
            self.first_column = code.integer("mul", code.integer("urem", work, across), _COLUMNS)
            self.last_column = code.least(code.integer("add", self.first_column, _COLUMNS), self.n)
            block = code.integer("udiv", work, across)
            self.member = code.integer("udiv", block, down)
            first = code.integer("mul", code.integer("urem", block, down), _ROWS)
            self.count = code.least(code.integer("sub", "%rows", first), _ROWS)
            self.first_row = code.offset(first, self.member, "%rows")
            with code.loop(0, self.k, PAGE) as self.page:
                self._page()
        return code.function(KERNEL)

    def _page(self) -> None:
        code, self.is_extreme = self.code, self._has_extreme_values()
        self._take_a_apart()
        with code.loop(self.first_column, self.last_column, _STRIP) as column:
            self._take_b_apart(column)
            with code.loop(0, self.count, _FEW_ROWS) as first:
                count = code.least(code.integer("sub", self.count, first), _FEW_ROWS)
                with code.only_if(self.is_extreme):
                    self._terms(first, count, is_extreme=True)
                with code.only_if(code.value(f"xor i1 {self.is_extreme}, true")):
                    self._terms(first, count, is_extreme=False)
                self._accumulate(first, count, column)

    # The operands

    def _of_a(self, row: Index) -> Vector:
        start = self.code.offset(self.page, self.code.integer("add", self.first_row, row), self.k)
        return self.along.load(self.code.address("float", self.a, start))

    def _of_b(self, column: Index, term: Index) -> Vector:
        line = self.code.offset(self.code.integer("add", self.page, term), self.member, self.k)
        return self.alu.load(
            self.code.address("float", self.b, self.code.offset(column, line, self.n))
        )

    def _has_extreme_values(self) -> str:
        code, found = self.code, Carried("i1", "false")

        def look(alu: VectorAlu, steps: _Range, load: Callable[[Index], Vector]) -> None:
            largest = Carried(alu.type_of("i32"), "zeroinitializer")
            with code.loop(*steps, carried=[largest]) as place:
                size = alu.bitcast(abs(load(place)), np.int32)
                largest.value = alu.maximum(Vector(alu, largest.value, "int32"), size).name
            is_over = Vector(alu, largest.value, "int32") >= matrix.MODERATE.view(np.int32)
            found.value = code.value(f"or i1 {found.value}, {alu.any(is_over)}")

        look(self.along, (0, self.count, 1), self._of_a)
        with code.loop(0, PAGE, carried=[found]) as term:
            columns = self.first_column, self.last_column, _STRIP
            look(self.alu, columns, lambda column: self._of_b(column, term))
        return found.value

    def _take_a_apart(self) -> None:
        """The exponents of two rows share their words, so that one instruction serves both."""
        code, last = self.code, self.code.integer("sub", self.count, 1)
        with code.loop(0, self.count, 2) as row:
            exponents = []
            for own in (row, code.integer("add", row, 1)):
                values = self._of_a(code.least(own, last))
                factor = self.unit.factor(self.along, values, matrix.LEFT)
                self._store_pieces(factor, self._at(self.left, own, PAGE))
                exponents.append(factor.exponent)
            _store(_paired(*exponents), self._at(self.left, row, PAGE)[0])

    def _take_b_apart(self, column: Index) -> None:
        with self.code.loop(0, PAGE) as term:
            factor = self.unit.right_factor(self.alu, self._of_b(column, term))
            self._store_pieces(factor, addresses := self._at(self.right, term, _STRIP))
            _store(_paired(factor.exponent, factor.exponent), addresses[0])

    def _store_pieces(self, factor: Factor, addresses: Sequence[str]) -> None:
        alu = factor.high.alu
        weighted = matrix.with_own_weight(alu, factor)
        count = 1 + (self.unit.phases > (2 if alu is self.along else 1))
        for place in range(1, 1 + count):
            chosen = f"select i1 {self.is_extreme}, {factor[place]}, {weighted[place]}"
            _store(alu.computed(chosen), addresses[place])

    # The products

    def _terms(self, first_row: Index, count: Index, *, is_extreme: bool) -> None:
        code, alu = self.code, self.alu
        with code.loop(0, _GROUPS) as group:
            first = code.integer("mul", group, GROUP)
            held = self._at(self.right, first, _STRIP)
            right = [Factor(*map(alu.load, self._at(held, t, _STRIP))) for t in range(GROUP)]
            with code.loop(0, count, 2) as row:
                start = code.offset(first, code.integer("add", first_row, row), PAGE)
                upper, lower = (self._left(code.integer("add", start, at)) for at in (0, PAGE))
                exponents = [
                    _halves(x.exponent) + _halves(y.exponent)
                    for x, y in zip(upper, right, strict=True)
                ]
                tops = _unpaired(functools.reduce(exponents[0].alu.maximum, exponents), alu)
                for half, left in enumerate((upper, lower)):
                    place = code.offset(code.integer("add", row, half), group, _FEW_ROWS)
                    own = [_unpaired(each, alu)[half] for each in exponents] * is_extreme
                    numbers = self._group_sums(left, right, tops[half], own)
                    addresses = self._at([self.tops, *self.numbers], place, _STRIP)
                    for each in zip((tops[half], *numbers), addresses, strict=True):
                        _store(*each)

    def _left(self, start: Index) -> list[Factor]:
        """Returns a group of one row. LLVM drops the loads that no phase needs."""
        load = functools.partial(self.alu.repeated, is_opaque=False)
        first = self._at(self.left, start, 1)
        return [Factor(*map(load, self._at(first, term, 1))) for term in range(GROUP)]

    def _group_sums(
        self, left: list[Factor], right: list[Factor], top: Vector, exponents: list[Vector]
    ) -> list[Vector]:
        """Returns one for each phase. Without `exponents`, the pieces have their own weights."""
        alu, found = self.alu, []
        weights = matrix.alignment(alu, exponents)[1] if exponents else []
        for phase in range(self.unit.phases):
            pairs = [matrix.pieces(x, y, phase) for x, y in zip(left, right, strict=True)]
            if weights:
                weighted = [(x * weight, y) for (x, y), weight in zip(pairs, weights, strict=True)]
                found.append(matrix.group_sum(alu, weighted))
            else:
                found.append(matrix.group_sum(alu, pairs, matrix.whole_numbers_at(alu, top)))
        return found

    def _accumulate(self, first_row: Index, count: Index, column: Index) -> None:
        code, alu = self.code, self.alu
        top_row = code.integer("add", self.first_row, first_row)
        for numbers, binades in zip(self.numbers, matrix.BINADES_DOWN, strict=False):
            with code.loop(0, _GROUPS, 2) as group, code.loop(0, count) as row:
                terms = []
                for own in (group, code.integer("add", group, 1)):
                    held = self._at([numbers, self.tops], code.offset(row, own, _FEW_ROWS), _STRIP)
                    number, top = (alu.bitcast(alu.load(each), np.int32) for each in held)
                    terms.append(matrix.lowered(alu, number, top, binades))
                start = code.offset(column, code.integer("add", top_row, row), self.n)
                address = code.address("float", self.dst, start)
                alu.store(self.unit.accumulated(alu, alu.load(address), terms), address)

    def _at(self, arrays: Sequence[str], index: Index, stride: int) -> list[str]:
        return [self.code.address(f"[{stride} x float]", each, index) for each in arrays]


def _store(values: Vector, address: str) -> None:
    values.alu.store(values.alu.bitcast(values, np.float32), address)


def _paired(low: Vector, high: Vector) -> Vector:
    """Returns words whose halves are those small integers."""
    return high << 16 | low & 0xFFFF


def _halves(words: Vector) -> Vector:
    return VectorAlu(words.alu.code, 2 * words.alu.size).bitcast(words, np.int16)


def _unpaired(halves: Vector, alu: VectorAlu) -> tuple[Vector, Vector]:
    words = alu.bitcast(halves, np.int32)
    return words << 16 >> 16, words >> 16


def _size(code: Code, sizes: str, place: int) -> str:
    loaded = code.value(f"load i32, ptr {code.address('i32', sizes, place)}")
    return code.value(f"zext i32 {loaded} to i64")
