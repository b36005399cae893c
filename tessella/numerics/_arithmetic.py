"""What differs between the chip families: summation order, the root and narrowing."""

import abc
import functools

import numpy as np

from tessella.chips._description import Family
from tessella.chips._formats import BLOCK_FLOATS, value_dtype
from tessella.errors import UnsupportedError
from tessella.numerics import _functions
from tessella.numerics._alu import Alu, NumpyAlu, Values
from tessella.numerics._block_float import round_on_device
from tessella.numerics._expression import Node
from tessella.numerics._mad import multiply_add

_F32 = np.float32


class Arithmetic(abc.ABC):
    """A chip family's arithmetic on some ALU.

    A sum pads its terms with zeros to a multiple of `lanes`, adds term i into lane i % `lanes`
    from first to last, and then calls `combine_lanes`.
    """

    lanes: int

    def __init__(self, alu: Alu) -> None:
        self.alu = alu

    @abc.abstractmethod
    def combine_lanes(self, lanes: Values) -> Values:
        """Sums the last axis, and keeps it with size 1."""

    @abc.abstractmethod
    def rsqrt(self, values: Values) -> Values: ...

    def operand(self, values: Values, dtype: str) -> Values:
        """What a kernel reads from an array of that dtype, given its values as float32."""
        return values

    def narrow(self, values: Values, dtype: str) -> Values:
        if dtype in BLOCK_FLOATS:
            return round_on_device(self.alu, values, dtype)
        return self.alu.seal(values.astype(value_dtype(dtype)))

    def result(self, node: Node, values: Values, dtype: str) -> Values:
        """The value of `node` as it is stored."""
        if node.stored_as_is and dtype == "float32" and self.alu.on_cpu:
            return values
        return self.narrow(values, dtype)

    def finish(self, fold: Node, lanes: Values, width: int) -> Values:
        """A row's mean, sum or maximum, from its lanes."""
        if fold.operation == "row_max":  # the order would decide a zero's sign and a NaN's bits
            largest = self.alu.maximum(lanes)
            return self.alu.xp.where(largest == 0, _F32(0), largest)
        if fold.operation == "row_mean" and not isinstance(width, int):
            raise UnsupportedError(
                f"a row's mean needs its width, which is the symbol {width}; export with a fixed "
                "last axis"
            )
        total = self.combine_lanes(lanes)
        return self.alu.mul(total, _F32(1 / width)) if fold.operation == "row_mean" else total

    def apply(self, node: Node, *arguments: Values) -> Values:
        """The value of an elementwise node."""
        where = self.alu.xp.where
        match node.operation:
            case "constant":
                return NumpyAlu().flush(_F32(node.value))
            case "copy" | "transpose":
                return self.alu.flush(*arguments)
            case "add":
                return self.alu.add(*arguments)
            case "sub":
                return self.alu.sub(*arguments)
            case "mul":
                return self.alu.mul(*arguments)
            case "rsqrt":
                return self.rsqrt(*arguments)
            case name if name in _functions.BY_NAME:
                return _functions.BY_NAME[name](self.alu, *arguments)
            case "reciprocal":
                return self.alu.flush(self.alu.seal(_F32(1) / arguments[0]))
            case "at_least":
                return where(arguments[0] >= arguments[1], _F32(1), _F32(0))
            case "maximum":
                a, b = arguments
                return self.alu.flush(where((a >= b) | (a != a), a, b))
            case "select":
                return self.alu.flush(where(arguments[0] != 0, *arguments[1:]))
            case "round":
                return self.alu.widen(self.narrow(arguments[0], node.dtype))
        raise NotImplementedError(f"{node.operation} is not elementwise")


class TensixArithmetic(Arithmetic):
    """The SFPU's float32 arithmetic, as in tenstorrent/tt-llk's reduce and sqrt routines."""

    lanes = 32

    def combine_lanes(self, lanes: Values) -> Values:
        add = self.alu.add
        t = [lanes[..., lane : lane + 1] for lane in range(self.lanes)]
        sums = [add(t[k], add(t[k + 1], add(t[k + 16], t[k + 17]))) for k in range(0, 16, 2)]
        for half in (4, 2, 1):
            sums = [add(sums[k], sums[k + half]) for k in range(half)]
        return sums[0]

    def operand(self, values: Values, dtype: str) -> Values:
        """A bfloat16 passes the packer or the matrix unit's copy. Neither has NaN or -0."""
        return self.alu.without_nan_or_minus_zero(values) if dtype == "bfloat16" else values

    def narrow(self, values: Values, dtype: str) -> Values:
        return super().narrow(self.operand(values, dtype), dtype)

    def multiply_add(self, a: Values, b: Values, c: Values) -> Values:
        return multiply_add(self.alu, a, b, c)

    def rsqrt(self, values: Values) -> Values:
        """Kokosinski, Gepner, Moroz et al. 2024, doi 10.1007/s11075-024-01932-7."""
        alu, xp = self.alu, self.alu.xp
        bits = alu.bitcast(values, np.int32)
        y = alu.bitcast(np.int32(0x5F1110A0) - (bits >> 1), np.float32)
        v = alu.flush(values)
        c = alu.mul(-y, alu.mul(v, y))
        y = alu.mul(y, self.multiply_add(c, alu.add(_F32(2.2533049), c), _F32(2.2825186)))
        error = self.multiply_add(-y, alu.mul(v, y), _F32(1))
        y = self.multiply_add(error, alu.mul(y, _F32(0.5)), y)
        y = xp.where(bits == 0, _F32(np.inf), xp.where(values == np.inf, _F32(0), y))
        return xp.where((bits < 0) | (values != values), _F32(np.nan), y)


class IpuArithmetic(Arithmetic):
    """Six workers, each with the four lanes that an accumulating instruction takes.

    The order is Tessella's: no source fixes the chip's.
    """

    lanes = 24

    def combine_lanes(self, lanes: Values) -> Values:
        add = self.alu.add
        t = [lanes[..., lane : lane + 1] for lane in range(self.lanes)]
        workers = (
            add(add(t[k], t[k + 1]), add(t[k + 2], t[k + 3])) for k in range(0, self.lanes, 4)
        )
        return functools.reduce(add, workers)

    def rsqrt(self, values: Values) -> Values:
        return self.alu.seal(_F32(1) / self.alu.seal(self.alu.xp.sqrt(values)))

    def narrow(self, values: Values, dtype: str) -> Values:
        if dtype == "float16":  # Tile Vertex ISA, table 2.41: saturate, and never give infinity
            xp, largest = self.alu.xp, _F32(np.finfo(np.float16).max)
            values = xp.where(xp.isfinite(values), xp.clip(values, -largest, largest), _F32(np.nan))
        return super().narrow(values, dtype)


def arithmetic_of(family: Family, alu: Alu) -> Arithmetic:
    return TensixArithmetic(alu) if family == "tensix" else IpuArithmetic(alu)
