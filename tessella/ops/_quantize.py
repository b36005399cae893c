"""Quantising on the chip: as launches of its own, or as the last step of a norm."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.arrays._placement import common_device, is_placed
from tessella.arrays._quantized import Quantized, Quantizer
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import Device
from tessella.chips._formats import held_format
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.kernels.stock._request import Array, StockRequest
from tessella.numerics import _quantize
from tessella.ops._arrays import as_array
from tessella.ops._grid_put import home
from tessella.ops._priced_call import priced

_jitted_quantize = jax.jit(_quantize.quantize)


def quantize(x: Any, quantizer: Quantizer, *, device: DeviceLike = None) -> Quantized:
    """Quantises x in a launch of its own. Current scaling takes another first, for the amax.

    Blocks run along the last axis, and the last one may be short. Values past the format's maximum
    saturate, infinities too, and NaN stays.
    """
    array, chip = as_array("x", x), common_device([("x", x)], device)
    check_quantizer(quantizer, array.ndim)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise _ArgumentError(f"x is {array.dtype}; cast it to a float before you quantise it")
    if quantizer.scaling == "tensorwise":
        total = Array((1,), "float32")
        request = _request("reduce", x, total, chip, axes=tuple(range(max(array.ndim, 1))))
        array = priced(request, lambda array: array, array)
    return _cast(x, array, quantizer, chip, is_included=False)


def check_quantizer(quantizer: Any, rank: int) -> None:
    if not isinstance(quantizer, Quantizer):
        raise _ArgumentError(
            f"got {quantizer!r} in place of a quantizer; pass one such as "
            "tessella.precision.Quantizer(jnp.float8_e4m3fn, 'mxfp8')"
        )
    if (quantizer.scaling == "delayed") != (quantizer.scale is not None) or np.ndim(
        quantizer.scale
    ):
        raise _ArgumentError(
            f"scaling is {quantizer.scaling!r} and scale is {quantizer.scale!r}; delayed scaling, "
            "and no other, takes one scalar scale"
        )
    if rank < (needed := sum(size > 1 for size in quantizer.block or ())):
        raise _ArgumentError(f"blocks of {quantizer.block} need {needed} axes, but x has {rank}")


def stored_format(quantizer: Quantizer) -> str:
    return held_format(quantizer.dtype, (quantizer.block or (1, 0))[1])


def norm_format(quantizer: Quantizer, conflicts: dict[str, Any]) -> str:
    """How a norm stores y. Current scaling must see all of it first, so it stays float32."""
    check_quantizer(quantizer, 2)
    conflicts = conflicts | {"square blocks": quantizer.square_blocks}
    if conflict := next((name for name, is_asked in conflicts.items() if is_asked), None):
        raise UnsupportedError(
            f"quantize= does not go with {conflict}; call tessella.precision.quantize on the result"
        )
    return (
        held_format("float32", 0) if quantizer.scaling == "tensorwise" else stored_format(quantizer)
    )


def finished(y: Any, quantizer: Quantizer, chip: Device) -> Quantized:
    """Of a norm that stored y in `norm_format`."""
    is_included = quantizer.scaling != "tensorwise"
    return _cast(y, as_array("y", y), quantizer, chip, is_included=is_included)


def _cast(
    x: Any, array: jax.Array, quantizer: Quantizer, chip: Device, *, is_included: bool
) -> Quantized:
    result = Array(array.shape or (1,), stored_format(quantizer), home("x", x))
    request = None if is_included else _request("quantize", x, result, chip)
    done: Quantized = priced(request, _jitted_quantize, array, quantizer)
    return dataclasses.replace(done, data=x._holding(done.data)) if is_placed(x) else done


def _request(
    name: str, x: Any, result: Array, chip: Device, axes: tuple[int, ...] = ()
) -> StockRequest:
    array = as_array("x", x)
    source = Array(array.shape or (1,), array.dtype.name, home("x", x))
    return StockRequest(name=name, operands=(source,), result=result, device=chip, axes=axes)
