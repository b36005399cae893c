"""Float32 operations that round one at a time and flush denormals, in NumPy and in XLA."""

import abc
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella._jax_versions import fusion_barrier

Values = Any
"""A NumPy array for `NumpyAlu`, a JAX array for `XlaAlu`."""

_SMALLEST_NORMAL = np.float32(2.0**-126)
SIGN_BIT = np.int32(-(2**31))


def bits_of(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, np.int32)


class Alu(abc.ABC):
    xp: ModuleType
    on_cpu = True
    """If False, every result is flushed explicitly, which is right on any backend."""

    @abc.abstractmethod
    def bitcast(self, values: Values, dtype: type) -> Values: ...

    @abc.abstractmethod
    def add(self, a: Values, b: Values) -> Values: ...

    @abc.abstractmethod
    def sub(self, a: Values, b: Values) -> Values: ...

    @abc.abstractmethod
    def mul(self, a: Values, b: Values) -> Values: ...

    @abc.abstractmethod
    def widen(self, values: Values) -> Values:
        """An operand, as float32."""

    def loose_multiply_add(self, a: Values, b: Values, c: Values) -> Values:
        """Rounded once or twice, whichever is quicker."""
        return a * b + c

    def shifted_right(self, values: Values, distance: Values) -> Values:
        """Of 32-bit integers, by any distance that is not negative."""
        return values >> self.xp.minimum(distance, 31)

    def scaled(self, bits: Values, binades: Values) -> Values:
        """Multiplies a whole number, given as its bits, by a power of two.

        Underflow gives +0, and overflow infinity.
        """
        where, own = self.xp.where, bits >> 23 & 255
        exponent = own + binades
        scaled = where(exponent < 255, bits + (binades << 23), bits & SIGN_BIT | 255 << 23)
        return self.bitcast(where(self.xp.minimum(own, exponent) < 1, 0, scaled), np.float32)

    def settled(self, values: Any) -> Any:
        """Computed once, here, and not again inside all that reads them."""
        return values

    def flush(self, values: Values) -> Values:
        signed_zero = self.bitcast(self.bitcast(values, np.int32) & SIGN_BIT, np.float32)
        return self.xp.where(abs(values) < _SMALLEST_NORMAL, signed_zero, values)

    def without_nan_or_minus_zero(self, values: Values) -> Values:
        """Turns NaN into +infinity, and -0 into +0."""
        where, zero = self.xp.where, np.float32(0)
        return where(values != values, np.float32(np.inf), where(values == 0, zero, values))

    def seal(self, values: Values) -> Values:
        """Gives every NaN the same bits.

        In XLA this select also keeps the value from merging with its neighbours: without it a
        product contracts into an FMA, 1 / sqrt becomes rsqrt and a bfloat16 skips its rounding.
        """
        return self.xp.where(values != values, np.asarray(np.nan, values.dtype), values)

    def maximum(self, values: Values) -> Values:
        """Of the last axis, which is kept. On large arrays JAX 0.10's own passes over a NaN."""
        has_nan = (values != values).any(-1, keepdims=True)
        return self.xp.where(has_nan, np.float32(np.nan), values.max(-1, keepdims=True))


class NumpyAlu(Alu):
    """Overflow and NaN are results here, so run it under `np.errstate(all="ignore")`."""

    xp = np

    def bitcast(self, values: Values, dtype: type) -> Values:
        return np.asarray(values).view(dtype)

    def add(self, a: Values, b: Values) -> Values:
        return self.flush(a + b)

    def sub(self, a: Values, b: Values) -> Values:
        return self.flush(a - b)

    def mul(self, a: Values, b: Values) -> Values:
        if _all_normal(product := a * b):
            return product
        # A product is flushed if it is below the smallest normal after rounding to 24 bits.
        exact = np.multiply(a, b, dtype=np.float64)
        flushed = np.where(abs(exact) < 2.0**-126 - 2.0**-151, exact * 0, exact)
        return self.seal(flushed.astype(np.float32))

    def widen(self, values: Values) -> Values:
        wide = values.astype(np.float32, copy=False)
        return wide if _all_normal(wide) else super().flush(self.seal(wide))

    def flush(self, values: Values) -> Values:
        return values if _all_normal(values) else super().flush(values)

    def seal(self, values: Values) -> Values:
        return super().seal(values) if np.any(values != values) else values

    def fold(self, total: Values, terms: Values) -> Values:
        """Adds `terms[0]`, `terms[1]` and so on to `total`, in that order."""
        partial, last = np.empty(terms.shape, np.float32), total
        for term, place in zip(terms, partial, strict=True):
            last = np.add(last, term, out=place)
        if _all_normal(partial) or not np.any((abs(partial) < _SMALLEST_NORMAL) & (partial != 0)):
            return last
        return functools.reduce(self.add, terms, total)


def _all_normal(values: Values) -> bool:
    """Whether nothing needs flushing or sealing, which is quicker to learn than to do."""
    return bool(np.abs(values).min(initial=np.inf) > _SMALLEST_NORMAL)


class XlaAlu(Alu):
    xp = jnp

    def __init__(self, *, on_cpu: bool) -> None:
        self.on_cpu = on_cpu

    def settled(self, values: Any) -> Any:
        return fusion_barrier(values)

    def _flush_if_needed(self, values: Values) -> Values:
        return values if self.on_cpu else self.flush(values)  # XLA's CPU backend flushes by itself

    def bitcast(self, values: Values, dtype: type) -> Values:
        return lax.bitcast_convert_type(values, dtype)

    def add(self, a: Values, b: Values) -> Values:
        return self._flush_if_needed(a + b)

    def sub(self, a: Values, b: Values) -> Values:
        return self._flush_if_needed(a - b)

    def mul(self, a: Values, b: Values) -> Values:
        return self._flush_if_needed(self.seal(a * b))

    def widen(self, values: Values) -> Values:
        return self._flush_if_needed(self.seal(values).astype(np.float32))
