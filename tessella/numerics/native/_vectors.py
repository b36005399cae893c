"""An ALU whose values are LLVM vectors, so that running the arithmetic writes its code.

No instruction has a fast-math flag, so LLVM neither contracts nor reorders them. The code runs with
the processor set to flush denormals.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tessella.numerics._alu import SIGN_BIT, Alu, Values
from tessella.numerics.native._code import Code, Index

IN_MEMORY = {"float32": "float", "bfloat16": "i16", "float16": "half"}
_IN_REGISTERS = dict.fromkeys(IN_MEMORY, "float") | {"int32": "i32", "int16": "i16", "bool": "i1"}
_CACHE_LINE_BYTES = 64
_NAN = np.float32(np.nan)

Operator = Callable[["Vector", Any], "Vector"]


def _operator(on_floats: str, on_integers: str, *, is_reflected: bool = False) -> Operator:
    def apply(own: Vector, other: Any) -> Vector:
        a, b = (own, own.alu.lifted(other, own.dtype))[:: -1 if is_reflected else 1]
        operation = on_floats if own.dtype in IN_MEMORY else on_integers
        dtype = "bool" if "cmp" in operation else own.dtype
        return own.alu.computed(f"{operation} {a}, {b.name}", dtype)

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """Has the operators that the arithmetic uses. Every float is held as 32 bits."""

    alu: VectorAlu
    name: str
    dtype: str
    may_be_nan: bool = True
    __array_ufunc__ = None  # so that a NumPy scalar leaves an operator to this class

    __add__ = __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", is_reflected=True)
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", is_reflected=True)
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __ge__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp oge", "icmp sge")
    __eq__ = _operator("fcmp oeq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _operator("fcmp une", "icmp ne")  # type: ignore[assignment]
    either_is_nan = _operator("fcmp uno", "")

    @property
    def type(self) -> str:
        return self.alu.type_of(_IN_REGISTERS[self.dtype])

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> Vector:
        return 0 - self if self.dtype == "int32" else self.alu.computed(f"fneg {self}")

    def __abs__(self) -> Vector:
        if self.dtype == "int32":
            return self.alu.intrinsic("smax", self, -self)
        return self.alu.intrinsic("fabs", self)

    def astype(self, dtype: Any) -> Vector:
        alu, name = self.alu, np.dtype(dtype).name
        match self.dtype, name:
            case "bool", "int32":
                return alu.converted("zext", self, name)
            case "int32", "float32":
                return alu.converted("sitofp", self, name)
            case "float32", "int32":
                return alu.converted("fptosi", self, name)
            case "float32", "bfloat16":
                bits = alu.bitcast(self, np.int32)
                nearest = alu.bitcast((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000, np.float32)
                nearest = alu.where(self != self, _NAN, nearest) if self.may_be_nan else nearest
                return dataclasses.replace(nearest, dtype=name)
            case "float32", "float16":
                half = alu.code.value(f"fptrunc {self} to {alu.type_of('half')}")
                return alu.computed(f"fpext {alu.type_of('half')} {half} to {self.type}", name)
            case _, "float32":
                return dataclasses.replace(self, dtype=name)
        raise NotImplementedError(f"no conversion from {self.dtype} to {name}")


class Lanes(list[Vector]):
    """A sum's lanes, each a vector of several sums. Index it as an array's last axis."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index[-1].start)


class VectorAlu(Alu):
    """Only what is stored is sealed, since no other value depends on a NaN's bits."""

    def __init__(self, code: Code, size: int) -> None:
        self.code, self.size = code, size
        self.xp: Any = self

    def type_of(self, element: str) -> str:
        return f"<{self.size} x {element}>"

    def computed(self, instruction: str, dtype: str = "float32") -> Vector:
        return Vector(self, self.code.value(instruction), dtype)

    def converted(self, conversion: str, values: Vector, dtype: str) -> Vector:
        return self.computed(
            f"{conversion} {values} to {self.type_of(_IN_REGISTERS[dtype])}", dtype
        )

    def lifted(self, value: Any, dtype: str | None = None) -> Vector:
        if isinstance(value, Vector):
            return value
        dtype = dtype or value.dtype.name
        text = f"i32 {int(value)}" if dtype == "int32" else f"float {float_text(value)}"
        return Vector(self, f"splat ({text})", dtype)

    def intrinsic(self, name: str, *given: Vector) -> Vector:
        first = given[0]
        element = _IN_REGISTERS[first.dtype].replace("float", "f32")
        function = f"{first.type} @llvm.{name}.v{self.size}{element}"
        self.code.declarations[f"declare {function}({', '.join(x.type for x in given)})"] = None
        return self.computed(f"call {function}({', '.join(map(str, given))})", first.dtype)

    def shuffled(self, a: Vector, b: Vector, places: Iterable[int]) -> Vector:
        return self.computed(f"shufflevector {a}, {b}, {_mask(places)}")

    def any(self, conditions: Vector) -> str:
        """Returns one truth value, for a branch."""
        bits = self.code.value(f"bitcast {conditions} to i{self.size}")
        return self.code.value(f"icmp ne i{self.size} {bits}, 0")

    def counting_from(self, first: Index) -> Vector:
        one = self.code.value(f"trunc i64 {first} to i32")
        one = self.code.value(f"insertelement <1 x i32> poison, i32 {one}, i64 0")
        each = f"shufflevector <1 x i32> {one}, <1 x i32> poison, {_mask([0] * self.size)}"
        counted = f"add {_mask(range(self.size))}, {self.code.value(each)}"
        return self.computed(counted, "int32").astype(np.float32)

    # Memory

    def load(self, address: str, dtype: str = "float32", count: int | None = None) -> Vector:
        """The first `count` elements, and zeros."""
        code, element, count = self.code, IN_MEMORY[dtype], count or self.size
        part, whole = f"<{count} x {element}>", self.type_of(element)
        name = code.value(f"load {part}, ptr {address}, align 2")
        if count < self.size:
            places = _mask(min(place, count) for place in range(self.size))
            name = code.value(f"shufflevector {part} {name}, {part} zeroinitializer, {places}")
        if dtype == "bfloat16":
            bits = self.computed(f"zext {whole} {name} to {self.type_of('i32')}", "int32")
            return self.bitcast(bits << 16, np.float32)
        if dtype == "float16":
            return self.computed(f"fpext {whole} {name} to {self.type_of('float')}")
        return Vector(self, name, dtype)

    def store(self, values: Vector, address: str, count: int | None = None) -> None:
        code, element, count = self.code, IN_MEMORY[values.dtype], count or self.size
        name, whole = values.name, self.type_of(element)
        if values.dtype == "bfloat16":
            name = code.value(f"trunc {self.bitcast(values, np.int32) >> 16} to {whole}")
        elif values.dtype == "float16":
            name = code.value(f"fptrunc {values} to {whole}")
        if count < self.size:
            name = code.value(
                f"shufflevector {whole} {name}, {whole} poison, {_mask(range(count))}"
            )
        code.emit(f"store <{count} x {element}> {name}, ptr {address}, align 2")

    def prefetch(self, address: str, dtype: str, count: int) -> None:
        """Brings so many elements to the second level of cache."""
        self.code.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        for start in range(0, count * np.dtype(dtype).itemsize, _CACHE_LINE_BYTES):
            line = self.code.address("i8", address, start)
            self.code.emit(f"call void @llvm.prefetch.p0(ptr {line}, i32 0, i32 2, i32 1)")

    def repeated(self, address: str, *, is_opaque: bool = True) -> Vector:
        """One float. If LLVM could know it, it would drop `x * 1`, and with it the flush of x."""
        one = self.code.value(f"load {'volatile ' * is_opaque}<1 x float>, ptr {address}, align 4")
        places = _mask([0] * self.size)
        return self.computed(f"shufflevector <1 x float> {one}, <1 x float> poison, {places}")

    # The ALU

    def bitcast(self, values: Values, dtype: type) -> Vector:
        return self.converted("bitcast", self.lifted(values), np.dtype(dtype).name)

    def add(self, a: Values, b: Values) -> Values:
        return a + b

    def sub(self, a: Values, b: Values) -> Values:
        return a - b

    def mul(self, a: Values, b: Values) -> Values:
        return a * b

    def loose_multiply_add(self, a: Values, b: Values, c: Values) -> Values:
        return self.intrinsic("fmuladd", a, b, self.lifted(c))

    def shifted_right(self, values: Values, distance: Values) -> Values:
        """With an unsigned minimum, LLVM sees that x86's shift needs none."""
        return values >> self.intrinsic("umin", distance, self.lifted(31, "int32"))

    def widen(self, values: Values) -> Values:
        return values.astype(np.float32)

    def flush(self, values: Values) -> Values:
        bits = self.bitcast(values, np.int32)
        return self.bitcast(self.where(bits & 0x7F800000 == 0, bits & SIGN_BIT, bits), np.float32)

    def without_nan_or_minus_zero(self, values: Values) -> Values:
        """In two instructions on x86, whose minimum gives its second operand for a NaN."""
        number = self.where(values < np.inf, values, np.inf) + 0
        return dataclasses.replace(number, may_be_nan=False)

    def seal(self, values: Values) -> Values:
        is_sealed = values.dtype == "bfloat16"  # by its rounding
        return values if is_sealed else self.where(values != values, _NAN, values)

    def maximum(self, *values: Values) -> Values:
        """Of some `Lanes`, or as NumPy's, of two vectors."""
        return functools.reduce(self._larger, values[0] if len(values) == 1 else values)

    def _larger(self, a: Vector, b: Any) -> Vector:
        if "int" in a.dtype:
            return self.intrinsic("smax", a, self.lifted(b, a.dtype))
        return self.where((a >= b) | (a != a), a, b)

    # As `xp`, the functions of NumPy that the arithmetic uses

    def where(self, condition: Vector, a: Any, b: Any) -> Vector:
        dtype = next((each.dtype for each in (a, b) if isinstance(each, Vector)), None)
        a, b = self.lifted(a, dtype), self.lifted(b, dtype)
        return self.computed(f"select {condition}, {a}, {b}", a.dtype)

    def minimum(self, a: Vector, b: Any) -> Vector:
        if a.dtype == "int32":
            return self.intrinsic("smin", a, self.lifted(b, a.dtype))
        return self.where(a >= b, b, a)

    def clip(self, values: Vector, low: Any, high: Any) -> Vector:
        return self.minimum(self.where(values < low, low, values), high)

    def isfinite(self, values: Vector) -> Vector:
        return abs(values) < np.inf

    def round(self, values: Vector) -> Vector:
        return self.intrinsic("rint", values)

    def sqrt(self, values: Vector) -> Vector:
        return self.intrinsic("sqrt", values)


class Avx512Alu(VectorAlu):
    """For one register of a processor that has AVX-512."""

    def __init__(self, code: Code) -> None:
        super().__init__(code, 16)

    def shifted_right(self, values: Values, distance: Values) -> Values:
        return self._called("psrav.d.512", values, distance)

    def scaled(self, bits: Values, binades: Values) -> Values:
        """Its instruction for that takes the place of ten."""
        number, power = self.bitcast(bits, np.float32), binades.astype(np.float32)
        all_lanes, usual_rounding = "i16 -1", "i32 4"
        return (
            self._called("mask.scalef.ps.512", number, power, number, all_lanes, usual_rounding) + 0
        )

    def _called(self, name: str, first: Vector, *others: Vector | str) -> Vector:
        given, function = (first, *others), f"{first.type} @llvm.x86.avx512.{name}"
        types = (each.type if isinstance(each, Vector) else each.split()[0] for each in given)
        self.code.declarations[f"declare {function}({', '.join(types)})"] = None
        return self.computed(f"call {function}({', '.join(map(str, given))})", first.dtype)


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Of eight vectors of eight, by the three kinds of shuffle that AVX has for it."""
    vectors = list(rows)
    for distance, low in ((1, (0, 8, 1, 9)), (2, (0, 1, 8, 9)), (4, (0, 1, 2, 3))):
        first = (*low, *(place + (8 if distance == 4 else 4) for place in low))
        second = [place + (4 if distance == 4 else 2) for place in first]
        for i in (i for i in range(8) if not i & distance):
            a, b = vectors[i], vectors[i + distance]
            vectors[i], vectors[i + distance] = (a.alu.shuffled(a, b, p) for p in (first, second))
    return [vectors[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]


def joined(parts: Sequence[Vector]) -> Vector:
    """One vector of them all. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    alu = VectorAlu(low.alu.code, 2 * low.alu.size)
    return alu.shuffled(low, high, range(alu.size))


def float_text(value: Any) -> str:
    """LLVM writes a float as the bits of the equal double."""
    return f"0x{np.float64(np.float32(value)).view(np.uint64):016X}"


def _mask(places: Iterable[int]) -> str:
    items = [f"i32 {place}" for place in places]
    return f"<{len(items)} x i32> <{', '.join(items)}>"
