"""ttnn's norms, with the rounding of Tensix's matrix unit.

The operands' widths and the fidelity phases are from tt-isa-documentation's SrcASrcB.md. How an add
aligns its operands, and that a sum takes its terms from SrcB, were found by matching ttsim.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella.chips._formats import BLOCK_FLOATS
from tessella.numerics._alu import XlaAlu, bits_of
from tessella.numerics._arithmetic import TensixArithmetic
from tessella.numerics._block_float import round_on_device

_FACE = 16
_BFLOAT16_BITS, _TF32_BITS = 7, 10


def ttnn_norm(
    operands: Mapping[str, jax.Array],
    *,
    dtype: str,
    eps: float,
    subtracts_mean: bool,
    phases: int,
    fp32_accumulate: bool,
) -> dict[str, jax.Array]:
    """h and y, as float32 values of `dtype`."""
    unit = _MatrixUnit(phases, fp32_accumulate)
    given = {
        name: unit.alu.widen(a) for name, a in lax.optimization_barrier(dict(operands)).items()
    }
    if not fp32_accumulate:  # the unpacker then has only 16 bits for a float32
        given = {name: _truncated(each, _BFLOAT16_BITS) for name, each in given.items()}
    h = unit.add(given["x"], given["residual"]) if "residual" in given else given["x"]
    centred = unit.add(h, -unit.mean(h)) if subtracts_mean else h
    variance = unit.mean(unit.mul(centred, centred))
    scalar = _truncated(jnp.float32(eps), _BFLOAT16_BITS)
    y = unit.mul(centred, unit.rsqrt(unit.add(variance, scalar)))
    y = unit.mul(y, given["gamma"]) if "gamma" in given else y
    y = unit.add(y, given["beta"]) if "beta" in given else y
    return {"h": unit.packed(h, dtype), "y": unit.packed(y, dtype)}


def _truncated(values: jax.Array, bits: int) -> jax.Array:
    return lax.bitcast_convert_type(bits_of(values) & -(1 << 23 - bits), np.float32)


def _rounded_away(values: jax.Array, bits: int) -> jax.Array:
    bumped = lax.bitcast_convert_type(bits_of(values) + (1 << 22 - bits), np.float32)
    return jnp.where(values != values, np.nan, _truncated(bumped, bits))


class _MatrixUnit:
    """A product of two parts is exact in float32, so XLA may fuse it without changing a bit."""

    def __init__(self, phases: int, fp32_accumulate: bool) -> None:
        self.alu, self.phases, self.fp32_accumulate = XlaAlu(on_cpu=False), phases, fp32_accumulate

    def _in_dst(self, values: jax.Array) -> jax.Array:
        flushed: jax.Array = self.alu.flush(values)
        return flushed if self.fp32_accumulate else _rounded_away(flushed, _BFLOAT16_BITS)

    def _parts(self, values: jax.Array, high_bits: int, all_bits: int) -> list[jax.Array]:
        high = _truncated(values, high_bits)
        return [high, jnp.where(jnp.isinf(high), 0, _truncated(values, all_bits) - high)]

    def add(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """Both operands are rounded to the larger one's last tf32 bit."""
        a, b = _truncated(a, _TF32_BITS), _truncated(b, _TF32_BITS)
        exponent = jnp.maximum(*(bits_of(each) >> 23 & 255 for each in (a, b)))
        step = lax.bitcast_convert_type(jnp.clip(exponent - _TF32_BITS, 1, 253) << 23, np.float32)
        steps = (lax.round(each / step, lax.RoundingMethod.AWAY_FROM_ZERO) for each in (a, b))
        return self._in_dst((next(steps) + next(steps)) * step)

    def mul(self, a: jax.Array, b: jax.Array) -> jax.Array:
        products = [p * q for q in self._parts(b, 6, _TF32_BITS) for p in self._parts(a, 4, 9)]
        total = self._in_dst(products[0])
        for product in products[1 : self.phases]:
            total = self._in_dst(total + jnp.where(jnp.isinf(total), 0, product))
        return total

    def mean(self, values: jax.Array) -> jax.Array:
        """Sixteen terms at a time. Their low bits come only with the third phase."""
        *rows, width = values.shape
        padded = jnp.pad(values, [*[(0, 0)] * len(rows), (0, -width % _FACE)])
        faces = padded.reshape(*rows, padded.shape[-1] // _FACE, _FACE)
        sums = self._parts(faces, 6, _TF32_BITS)[: 1 + (self.phases > 2)]
        while (terms := sums[0].shape[-1]) > 1:
            sums = [part[..., : terms // 2] + part[..., terms // 2 :] for part in sums]

        def add_face(total: jax.Array, parts: list[jax.Array]) -> tuple[jax.Array, None]:
            for part in parts:
                total = (
                    self._in_dst(total + part) if self.fp32_accumulate else self.add(total, part)
                )
            return total, None

        by_face = [jnp.moveaxis(part, -2, 0) for part in sums]
        total, _ = lax.scan(add_face, jnp.zeros_like(by_face[0][0]), by_face)
        return self._in_dst(self.alu.mul(total, np.float32(1 / width)))

    def rsqrt(self, values: jax.Array) -> jax.Array:
        """With a bfloat16 accumulator ttnn takes the SFPU's approximate root."""
        exact, mul = TensixArithmetic(self.alu).rsqrt(values), self.alu.mul
        if self.fp32_accumulate:
            return self._in_dst(exact)
        y = lax.bitcast_convert_type(np.int32(0x5F0B3892) - (bits_of(values) >> 1), np.float32)
        rough = mul(y, np.float32(1.89099014875) - mul(y, mul(values, y)))
        return self._in_dst(jnp.where(jnp.isfinite(exact) & (exact > 0), rough, exact))

    def packed(self, values: jax.Array, dtype: str) -> jax.Array:
        if dtype in BLOCK_FLOATS:
            values = round_on_device(self.alu, values, dtype)
        sealed: jax.Array = self.alu.seal(
            _rounded_away(values, _BFLOAT16_BITS) if dtype == "bfloat16" else values
        )
        return sealed
