"""An ALU whose values are the vector unit's registers. Using it records instructions.

The functions that the steps call are in `tessella/porting/kernels/vector_unit.h`. What each
instruction does is from tenstorrent/tt-isa-documentation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tessella.core.rows.generated._correctly_rounded import quotient, root
from tessella.numerics._alu import Alu, Values

_WORD, _SIGN, _INFINITY = 2**32, 2**31, 0x7F800000
_ALWAYS_IN_REGISTERS = (0, 0x3F800000, 0xBF800000)
_IMMEDIATES = range(-2048, 2048)
_ROUNDER = np.float32(1.5 * 2**23)
"""Adding it leaves no bits for a fraction."""


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One statement of a routine, which is one instruction or a few."""

    text: str
    """C++, with {0} and so on for the arguments."""
    arguments: tuple[Step, ...] = ()
    instructions: int = 1
    stalls: int = 0
    is_slow: bool = False
    """Whether the next instruction has to wait a cycle if it reads the result."""
    overwrites: tuple[int, ...] = ()
    """The result takes the register of one of these arguments, which is first copied if in use."""
    spends_both: bool = False
    """Whether it overwrites both its arguments."""
    scratch: int = 0
    """How many more registers it needs while it runs."""
    varies: bool = False
    """Whether its value depends on the row."""
    condition: str = ""
    """With one, the result is the first argument, or the second where the condition holds."""
    is_store: bool = False
    bits: int | None = None
    """A constant has these. It is loaded wherever it is used."""
    name: str = ""


class Test(NamedTuple):
    """A comparison of a register's bits, as an integer, with 0."""

    step: Step
    relation: str


@dataclasses.dataclass(frozen=True)
class Condition:
    """It holds where all the tests of any one case do."""

    cases: tuple[tuple[Test, ...], ...]

    def __or__(self, other: Condition) -> Condition:
        return Condition((*self.cases, *other.cases))

    def __and__(self, other: Condition) -> Condition:
        return Condition(tuple((*a, *b) for a in self.cases for b in other.cases))


_ALWAYS = Condition(((),))


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """It has the operators that `numerics` uses on arrays, with IEEE's meaning."""

    alu: VectorUnitAlu
    step: Step
    is_integer: bool = False
    __array_ufunc__ = None

    def test(self, relation: str) -> Condition:
        return Condition(((Test(self.step, relation),),))

    def _bitwise(self, function: str, other: Any) -> Vector:
        alu = self.alu
        overwrites = (0, 1) if alu.is_wormhole or function in ("int_add", "bit_xor") else ()
        return alu.emit(f"{function}({{0}}, {{1}})", self, other, overwrites=overwrites).integer

    @property
    def integer(self) -> Vector:
        return Vector(self.alu, self.step, is_integer=True)

    def __add__(self, other: Any) -> Vector:
        if not isinstance(other, Vector) and other in _IMMEDIATES:
            return self.alu.emit(f"int_add({{0}}, {other})", self).integer
        return self._bitwise("int_add", other)

    def __sub__(self, other: Any) -> Vector:
        return other.__rsub__(self) if isinstance(other, Vector) else self + -int(other)

    def __rsub__(self, other: Any) -> Vector:
        return self.alu.emit("int_sub({0}, {1})", other, self, overwrites=(1,)).integer

    def __and__(self, other: Any) -> Vector:
        return self._bitwise("bit_and", other)

    def __or__(self, other: Any) -> Vector:
        return self._bitwise("bit_or", other)

    def __xor__(self, other: Any) -> Vector:
        return self._bitwise("bit_xor", other)

    def _shifted(self, function: str, distance: int) -> Vector:
        overwrites = (0,) * self.alu.is_wormhole
        return self.alu.emit(f"{function}({{0}}, {distance})", self, overwrites=overwrites).integer

    def __lshift__(self, distance: int) -> Vector:
        return self._shifted("shift_left", distance)

    def __rshift__(self, distance: int) -> Vector:
        """Wormhole shifts only zeros in, so there the number is first made positive."""
        if not self.alu.is_wormhole:
            return self._shifted("shift_right_signed", distance)
        return (self ^ _SIGN)._shifted("shift_right", distance) - (_SIGN >> distance)

    def __neg__(self) -> Vector:
        return self.alu.emit("-{0}", self)

    def __abs__(self) -> Vector:
        return self.alu.emit("setsgn({0}, 0)", self)

    def __truediv__(self, other: Any) -> Vector:
        return quotient(self, self.alu.lifted(other))

    def __rtruediv__(self, other: Any) -> Vector:
        return self.alu.lifted(other) / self

    def is_nan(self, relation: str = "<") -> Condition:
        return (_INFINITY - abs(self)).test(relation)

    def _is_number(self) -> Condition:
        bits = self.step.bits
        return _ALWAYS if bits is not None and bits % _SIGN <= _INFINITY else self.is_nan(">=")

    def _difference(self, other: Any) -> Vector:
        """Returns what is 0 only where it equals a constant."""
        if other == 0:
            return self if self.is_integer else self << 1
        return self ^ (other if self.is_integer else np.float32(other))

    def __eq__(self, other: Any) -> Any:
        return self._is_number() if other is self else self._difference(other).test("==")

    def __ne__(self, other: Any) -> Any:
        return self.is_nan() if other is self else self._difference(other).test("!=")

    def _compared(self, given: Any, is_at_least: bool) -> Condition:
        alu, other = self.alu, self.alu.lifted(given)
        if self.is_integer:
            difference = self if other.step.bits == 0 else self - other
            return difference.test(">=" if is_at_least else "<")
        a, b = (each if each.step.bits == 0 else alu.add(each, 0.0) for each in (self, other))
        is_larger = (alu.larger(a, b) ^ a).test("==" if is_at_least else "!=")  # -0 is now +0
        return is_larger & self._is_number() & other._is_number()

    def __ge__(self, other: Any) -> Condition:
        return self._compared(other, is_at_least=True)

    def __lt__(self, other: Any) -> Condition:
        return self._compared(other, is_at_least=False)

    def astype(self, dtype: Any) -> Vector:
        """A float must be a whole number, and less than 2^22 in size."""
        if np.dtype(dtype) == np.int32:
            return self.alu.add(self, _ROUNDER).integer - _ROUNDER.view(np.int32)
        return self.alu.emit("to_float({0})", self, instructions=3, scratch=1, overwrites=(0,))


class VectorUnitAlu(Alu):
    """Every operation flushes denormals. A NaN's bits are settled only when it is stored."""

    def __init__(self, *, is_wormhole: bool) -> None:
        self.xp: Any = self
        self.is_wormhole = is_wormhole
        self.steps: list[Step] = []
        self._recorded: dict[tuple[Any, ...], Step] = {}

    def emit(self, text: str, *arguments: Any, **traits: Any) -> Vector:
        """Records a step, unless an equal one is there already."""
        steps = tuple(self.lifted(argument).step for argument in arguments)
        key = text, steps, traits.get("condition")
        if key not in self._recorded:
            traits.setdefault("varies", any(step.varies for step in steps))
            self._recorded[key] = Step(text, steps, **traits)
            self.steps.append(self._recorded[key])
        return Vector(self, self._recorded[key])

    def lifted(self, value: Any) -> Vector:
        if isinstance(value, Vector):
            return value
        is_integer = np.asarray(value).dtype.kind == "i"
        bits = int(value) % _WORD if is_integer else int(np.float32(value).view(np.uint32))
        is_plain = not is_integer and np.isfinite(value) and bits != _SIGN
        text = f"vFloat({np.float32(value)!s}f)" if is_plain else f"bits(0x{bits:08X})"
        is_short = not bits % 2**16 or bits < 2**16 or bits >= _WORD - 2**15
        count = 0 if bits in _ALWAYS_IN_REGISTERS else 1 if is_short else 2
        step = self._recorded.setdefault((text,), Step(text, instructions=count, bits=bits))
        return Vector(self, step, is_integer)

    def bitcast(self, values: Values, dtype: type) -> Vector:
        return Vector(self, self.lifted(values).step, dtype is np.int32)

    def add(self, a: Values, b: Values) -> Vector:
        return self.emit("add({0}, {1})", a, b, is_slow=True)

    def sub(self, a: Values, b: Values) -> Vector:
        return self.emit("sub({0}, {1})", a, b, is_slow=True)

    def mul(self, a: Values, b: Values) -> Vector:
        return self.emit("mul({0}, {1})", a, b, is_slow=True)

    def multiply_add(self, a: Values, b: Values, c: Values) -> Vector:
        return self.emit("mad({0}, {1}, {2})", a, b, c, is_slow=True)

    def widen(self, values: Values) -> Vector:
        return self.mul(values, 1.0)

    def flush(self, values: Values) -> Values:
        return values

    def seal(self, values: Values) -> Values:
        return values

    def sealed(self, values: Vector) -> Vector:
        """Blackhole makes only one NaN. Wormhole's have either sign, and any fraction."""
        if not self.is_wormhole:
            return values
        return self.emit("sealed({0})", values, instructions=6, scratch=2, overwrites=(0,))

    def larger(self, a: Values, b: Values) -> Vector:
        """A positive NaN is the largest of all, and a negative one the smallest."""
        return self._sorted("max", a, b)

    def _sorted(self, function: str, a: Values, b: Values) -> Vector:
        return self.emit(f"{function}({{0}}, {{1}})", a, b, stalls=1, spends_both=True)

    def rotated(self, values: Vector, lanes: int) -> Vector:
        """Each row's eight lanes move round by so many."""
        return self.emit(f"rotated<{lanes}>({{0}})", values, instructions=lanes, stalls=lanes)

    # As `xp`, the functions of NumPy that the arithmetic uses

    def where(self, condition: Condition, a: Any, b: Any) -> Vector:
        a, chosen = self.lifted(a), self.lifted(b)
        for tests in condition.cases:
            chosen = self._chosen(dict.fromkeys(tests), a, chosen)
        return Vector(self, chosen.step, a.is_integer)

    def _chosen(self, tests: Iterable[Test], a: Vector, b: Vector) -> Vector:
        """One instruction makes each test, one copies under them, and one ends them."""
        tested = [Vector(self, test.step) for test in tests]
        texts = (f"as<vInt>({{{i + 2}}}) {test.relation} 0" for i, test in enumerate(tests))
        traits = {"condition": " && ".join(texts), "instructions": len(tested) + 2}
        return self.emit("{0}", b, a, *tested, overwrites=(0,), **traits)

    def clip(self, values: Vector, low: Any, high: Any) -> Vector:
        return self.where(
            values.is_nan(), values, self._sorted("min", self.larger(values, low), high)
        )

    def round(self, values: Vector) -> Vector:
        """It must be less than 2^22 in size, and a zero's sign is lost."""
        return self.sub(self.add(values, _ROUNDER), _ROUNDER)

    def sqrt(self, values: Vector) -> Vector:
        return root(values)
