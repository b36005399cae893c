"""The matrix unit's products as a native kernel. One serves every shape."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.numerics._alu import XlaAlu
from tessella.numerics._arrays import padded
from tessella.numerics.native._call import call_attribute, shared
from tessella.numerics.native._code import Code, Index
from tessella.numerics.native._library import TARGET, installed
from tessella.numerics.native._runtime import KERNEL, data_of
from tessella.numerics.native._vectors import Vector, VectorAlu
from tessella.numerics.tensix import _matrix_unit as matrix
from tessella.numerics.tensix._matrix_unit import GROUP, Factor, MatrixUnit, Term

_ROWS, _COLUMNS = 64, 16
"""Of the result, in a unit of work. A page of b is taken apart once for all those rows."""


def native_products(
    unit: MatrixUnit, dst: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array | None:
    """`Products`, on one CPU device. None if it is left to XLA."""
    if (key := installed(_source(unit))) is None:
        return None
    alu, (batch, m, k), n = XlaAlu(on_cpu=True), a.shape, b.shape[2]
    dst, b = (padded(alu, each, 2, _COLUMNS) for each in (dst, b))
    units = batch * ceil_div(m, _ROWS) * ceil_div(n, _COLUMNS)
    call = call_attribute(key, m, shared(units, dst.size * k * unit.phases), shared(0, 0), [0])
    run = jax.ffi.ffi_call(
        TARGET, jax.ShapeDtypeStruct(dst.shape, dst.dtype), input_output_aliases={0: 0}
    )
    sizes = jnp.array(b.shape[1:], np.int32)
    result: jax.Array = run(dst, b, sizes, *unit.factor(alu, a, matrix.LEFT), call=call)
    return result[..., :n]


@functools.cache
def _source(unit: MatrixUnit) -> str:
    code = Code()
    alu, dst = VectorAlu(code, _COLUMNS), data_of(code, "%results", 0)
    b, sizes, *left = (data_of(code, "%operands", place) for place in range(1, 6))
    k, n = (_size(code, sizes, place) for place in range(2))
    right = [code.floats(PAGE * _COLUMNS) for _ in Factor._fields]
    strips = code.integer("udiv", n, _COLUMNS)
    blocks = code.integer("udiv", code.integer("add", "%rows", _ROWS - 1), _ROWS)

    def at(array: str, index: Index) -> str:
        return code.address("float", array, index)

    def held(term: Index) -> list[str]:
        return [code.address(alu.type_of("float"), each, term) for each in right]

    with code.loop("%first", "%end") as work:
        column = code.integer("mul", code.integer("urem", work, strips), _COLUMNS)
        block = code.integer("udiv", work, strips)
        member = code.integer("udiv", block, blocks)
        first = code.integer("mul", code.integer("urem", block, blocks), _ROWS)
        end = code.least(code.integer("add", first, _ROWS), "%rows")
        with code.loop(0, k, PAGE) as page:
            with code.loop(0, PAGE) as term:
                line = code.offset(code.integer("add", page, term), member, k)
                factor = unit.right_factor(alu, alu.load(at(b, code.offset(column, line, n))))
                for part, address in zip(factor, held(term), strict=True):
                    alu.store(alu.bitcast(part, np.float32), address)
            with code.loop(first, end) as own:
                row = code.offset(own, member, "%rows")
                starts = [at(each, code.offset(page, row, k)) for each in left]
                lefts = [[at(each, term) for each in starts] for term in range(PAGE)]
                address = at(dst, code.offset(column, row, n))
                sums = _page(alu, unit, alu.load(address), lefts, list(map(held, range(PAGE))))
                alu.store(sums, address)
    return code.function(KERNEL)


def _size(code: Code, sizes: str, place: int) -> str:
    loaded = code.value(f"load i32, ptr {code.address('i32', sizes, place)}")
    return code.value(f"zext i32 {loaded} to i64")


def _page(
    alu: VectorAlu, unit: MatrixUnit, dst: Vector, lefts: list[list[str]], rights: list[list[str]]
) -> Vector:
    """Each term's factors are at those addresses. LLVM drops the loads that no phase needs."""

    def factor(parts: list[Vector]) -> Factor:
        return Factor(alu.bitcast(parts[0], np.int32), *parts[1:])

    def group(first: int) -> list[Term]:
        """For each phase."""
        terms = range(first, first + GROUP)
        left = [factor([alu.repeated(each, is_opaque=False) for each in lefts[t]]) for t in terms]
        right = [factor([alu.load(each) for each in rights[t]]) for t in terms]
        exponents = [x.exponent + y.exponent for x, y in zip(left, right, strict=True)]
        top, weights = matrix.alignment(alu, exponents)
        found = []
        for phase in range(unit.phases):
            pairs = (matrix.pieces(x, y, phase) for x, y in zip(left, right, strict=True))
            weighted = [(x * weight, y) for (x, y), weight in zip(pairs, weights, strict=True)]
            number = matrix.group_sum(alu, weighted)
            found.append(matrix.lowered(alu, number, top, matrix.BINADES_DOWN[phase]))
        return found

    for terms in zip(*map(group, range(0, PAGE, GROUP)), strict=True):
        dst = unit.accumulated(alu, unit.accumulated(alu, dst, terms[:2]), terms[2:])
    return dst
