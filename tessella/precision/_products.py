"""One matmul launch, on operands that are wide or quantised, with the contracted axis last."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from tessella.arrays._quantized import Quantized
from tessella.chips._description import Device
from tessella.kernels.stock._request import Array, StockRequest
from tessella.ops._priced_call import priced
from tessella.ops._quantize import stored_format

Operand = jax.Array | Quantized


def product(
    a: Operand, b: Operand, dtype: Any, chip: Device, turned: tuple[bool, bool] = (False, False)
) -> Any:
    """a [M, K] by b [N, K], summed in float32. A `turned` operand has K first."""
    operands = a, b
    data = [each.data if isinstance(each, Quantized) else each for each in operands]
    (m, k), (n, _) = (x.shape[:: -1 if t else 1] for x, t in zip(data, turned, strict=True))
    left, right = map(_format, operands)
    request = StockRequest(
        name="matmul",
        operands=(Array((1, m, k), left), Array((1, k, n), right)),
        result=Array((1, m, n), jnp.dtype(dtype).name),
        device=chip,
        math_fidelity=_fidelity(left, right),
        fp32_accumulate=True,
    )

    def multiply(data: list[jax.Array], rest: list[Any]) -> jax.Array:
        a, b = map(_widened, data, rest)
        return jnp.matmul(
            a.T if turned[0] else a, b if turned[1] else b.T, precision="highest"
        ).astype(dtype)

    rest = [
        dataclasses.replace(x, data=None) if isinstance(x, Quantized) else None for x in operands
    ]
    return priced(request, multiply, data, rest)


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


def _fidelity(*formats: str) -> str:
    """The fewest phases that read every bit. One takes 5 of an operand, and 7 of the other."""
    if all(name.startswith("bfloat8_b") for name in formats):
        return "HiFi2"
    return "LoFi" if all("float8" in name or "float4" in name for name in formats) else "HiFi4"
