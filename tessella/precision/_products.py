"""One matmul launch, on operands that are wide or quantised, with the contracted axis last."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._integers import ceil_div
from tessella.arrays._quantized import Quantized
from tessella.chips._description import Device
from tessella.core._stock_primitive import StockPrimitive
from tessella.core._tensor import Tensor
from tessella.ops.matmul._op import Matmul
from tessella.ops.quantize._api import stored_format

Operand = jax.Array | Quantized

_SIGNS = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]
"""Transformer Engine's one random draw."""
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4)
_ROTATION = (np.diag(_SIGNS) @ _HADAMARD / 4).astype(np.float32)


def product(
    a: Operand, b: Operand, dtype: Any, chip: Device, turned: tuple[bool, bool] = (False, False)
) -> Any:
    """a [M, K] by b [N, K], summed in float32. A `turned` operand has K first."""
    operands = a, b
    data = [each.data if isinstance(each, Quantized) else each for each in operands]
    (m, k), (n, _) = (x.shape[:: -1 if t else 1] for x, t in zip(data, turned, strict=True))
    left, right = map(_format, operands)
    rest, structure = jax.tree.flatten(
        [dataclasses.replace(x, data=None) if isinstance(x, Quantized) else None for x in operands]
    )
    return _ScaledMatmul(
        name="matmul",
        operands=(Tensor((1, m, k), left), Tensor((1, k, n), right)),
        result=Tensor((1, m, n), jnp.dtype(dtype).name),
        device=chip,
        math_fidelity=lossless_fidelity(left, right),
        fp32_accumulate=True,
        turned=turned,
        scales=structure,
    ).bind(*data, *rest)[0]


def rotated(x: jax.Array, chip: Device) -> jax.Array:
    """NVFP4's Hadamard transform of each 16 along the last axis, which is padded to whole ones.

    It spreads outliers, and cancels in a product of two rotated operands.
    """
    own = Tensor((1, ceil_div(x.size, 32), 32), x.dtype.name)
    matrix = Tensor((1, 32, 32), x.dtype.name)  # two transforms, on its diagonal
    return _Rotation(
        name="matmul", operands=(own, matrix), result=own, device=chip, fp32_accumulate=True
    ).bind(x)[0]


class _Rotation(Matmul, StockPrimitive):
    def xla_values(self, *operands: jax.Array) -> list[jax.Array]:
        x = jnp.pad(operands[0], [(0, 0), (0, -operands[0].shape[1] % 16)])
        blocks = x.reshape(-1, 16).astype(jnp.float32)
        return [jnp.matmul(blocks, _ROTATION, precision="highest").astype(x.dtype).reshape(x.shape)]


class _ScaledMatmul(Matmul, StockPrimitive, kw_only=True):
    turned: tuple[bool, bool]
    scales: Any
    """The structure of the operands that follow the two matrices."""

    def xla_values(self, *operands: jax.Array) -> list[jax.Array]:
        a, b = map(_widened, operands[:2], self.scales.unflatten(operands[2:]))
        a, b = a.T if self.turned[0] else a, b if self.turned[1] else b.T
        return [jnp.matmul(a, b, precision="highest").astype(self.result.dtype)]


def _widened(data: jax.Array, rest: Quantized | None) -> Any:
    if rest is None:
        return data.astype(jnp.float32)
    # Saturation would hide an overflow from the loss scaler.
    return jnp.where(
        jnp.isfinite(rest.amax), dataclasses.replace(rest, data=data).dequantize(), jnp.nan
    )


def _format(operand: Operand) -> str:
    return (
        stored_format(operand.quantizer) if isinstance(operand, Quantized) else operand.dtype.name
    )


def lossless_fidelity(*formats: str) -> str:
    """Returns the fidelity with the fewest phases that reads every bit of such operands.

    One phase reads 5 bits of one operand, and 7 of the other.
    """
    if all(name.startswith("bfloat8_b") for name in formats):
        return "HiFi2"
    return "LoFi" if all("float8" in name or "float4" in name for name in formats) else "HiFi4"
