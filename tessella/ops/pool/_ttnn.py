"""A pool's ttnn call."""

import math
from collections.abc import Mapping
from typing import Any

from tessella.core._meaning import Ordinary
from tessella.core._ttnn_calls import Call, CallRequest, NoCallError, ttnn_call
from tessella.ops.conv._calls import windowed_call
from tessella.ops.conv._windows import Windowed
from tessella.ops.pool._op import Pool


@ttnn_call(Pool.kind)
def _call(request: CallRequest[Pool]) -> Call:
    op, meaning = request.op, request.meaning.core
    params = meaning.params if isinstance(meaning, Ordinary) else {}
    _check(request, params)
    options: dict[str, object] = {
        "channels": op.shape[3],
        "kernel_size": op.kernel,
        "stride": op.stride,
    }
    if op.name == "max_pool":
        options["dilation"] = op.dilation
    elif (divisor := _divisor(params.get("scale") or 1)) != math.prod(op.kernel):
        options["divisor_override"] = divisor
    keywords = {name: repr(value) for name, value in options.items()}
    return windowed_call(request, f"ttnn.{op.name}2d", _sizes, keywords)


def _sizes(op: Windowed) -> Mapping[str, object]:
    return {
        "batch_size": op.shape[0],
        "input_h": op.shape[1],
        "input_w": op.shape[2],
        "padding": (*op.sides(0), *op.sides(1)),
    }


def _divisor(scale: float) -> int:
    divisor = round(1 / scale)
    if divisor < 1 or not math.isclose(divisor * scale, 1, rel_tol=1e-6):
        raise NoCallError("ttnn's pool divides by a whole number; scale its input instead")
    return divisor


def _check(request: CallRequest[Pool], params: Mapping[str, Any]) -> None:
    op, (_, start) = request.op, request.inputs
    if start.scalar != {"sum": 0, "max": -math.inf}.get(params.get("by", ""), math.nan):
        raise NoCallError(
            "ttnn pools only sums from 0 and maxima from -inf; write it as one of those"
        )
    if not op.padding or set(params["base_dilation"]) != {1}:
        raise NoCallError("ttnn pools over one or two axes before the channels; transpose first")
    if op.operands[0].dtype not in ("bfloat16", "bfloat8_b"):
        raise NoCallError(
            "ttnn pools bfloat16 and bfloat8_b; pass Policy(activations=jnp.bfloat16)"
        )
    if op.name == "avg_pool" and op.dilation != (1, 1):
        raise NoCallError("ttnn's average has no dilation; write it as a depthwise convolution")
    if any(max(op.sides(axis)) > (op.reach[axis] + 1) // 2 for axis in range(2)):
        raise NoCallError("ttnn pads a pool by at most half of its window; pad the image first")
