"""A convolution's ttnn call."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.core._meaning import Fused, Meaning, Ordinary
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import (
    IN_DRAM,
    Argument,
    Call,
    CallRequest,
    Loaded,
    NoCallError,
    Operand,
    Result,
    ttnn_call,
)
from tessella.core.exact._chip import on_host
from tessella.ops.conv._calls import flat, windowed_call
from tessella.ops.conv._filters import dense_filter, joined_filter
from tessella.ops.conv._op import Conv
from tessella.ops.conv._windows import Windowed

_KEEPING_WEIGHTS = '''
def {name}(*, input_tensor, weight_tensor, bias_tensor=None, prepared={{}}, **options):
    """Calls ttnn's, which prepares the weights on the host, and keeps those on the card."""
    key = id(weight_tensor), id(bias_tensor), str(input_tensor.memory_config())
    weight, bias = prepared.get(key, (weight_tensor, bias_tensor))
    y, prepared[key] = ttnn.{name}(
        input_tensor=input_tensor,
        weight_tensor=weight,
        bias_tensor=bias,
        return_weights_and_bias=True,
        **options,
    )
    return y
'''


@ttnn_call(Conv.kind)
def _call(request: CallRequest[Conv]) -> Call:
    op, params = request.op, _params(request.meaning.core)
    _check(op, params)
    if not op.has_halo:
        return _product(request)
    is_transposed = op.input_dilation != (1, 1)
    x, channels = op.operands[0], op.operands[0].shape[-1]
    # Newer ttnn has another kernel for some groups of one row, and older none for transposed ones.
    is_expanded = is_transposed or x.shape[1] == op.kernel[0] == 1 or op.reads_rows(0)
    padding = max(op.channels - channels, 0) if op.reads_rows(0) else 0

    def arranged(w: np.ndarray) -> np.ndarray:
        w = np.asarray(w).reshape(op.kernel[0], -1, *w.shape[-2:])
        if w.shape[2] * op.groups != channels:
            w = joined_filter(np, w, params["window_strides"][-1], params["padding"][-1][0])
        w = dense_filter(w, op.groups) if is_expanded else w
        w = np.pad(w, [(0, 0), (0, 0), (0, padding), (0, 0)])
        return w.transpose(2, 3, 0, 1) if is_transposed else w.transpose(3, 2, 0, 1)

    keywords: dict[str, Argument] = {"weight_tensor": _on_host("weight", arranged, request, 1)}
    if len(op.operands) > 2:
        keywords["bias_tensor"] = _on_host("bias", _as_row, request, 2)
    options: dict[str, object] = {
        "in_channels": channels + padding,
        "out_channels": op.result.shape[-1],
        "kernel_size": op.kernel,
        "stride": op.input_dilation if is_transposed else op.stride,
        "dilation": op.dilation,
        "groups": 1 if is_expanded else op.groups,
    }
    if is_transposed:
        options["mirror_kernel"] = False
    keywords |= {"device": "device"} | {name: repr(value) for name, value in options.items()}
    name = "conv_transpose2d" if is_transposed else "conv2d"
    return windowed_call(request, name, _sizes, keywords, _KEEPING_WEIGHTS.format(name=name))


def _params(meaning: Meaning) -> Mapping[str, Any]:
    """Returns the parameters of the model's own convolution."""
    if isinstance(meaning, Ordinary):
        return meaning.params
    for node in meaning.body.nodes if isinstance(meaning, Fused) else ():
        if "rhs_dilation" in node.params:
            return node.params
    raise NoCallError("its export does not say which convolution it is; export it again")


def _check(op: Conv, params: Mapping[str, Any]) -> None:
    if len(params["window_strides"]) > 2:
        raise NoCallError("ttnn's convolution has two axes; write this one as a sum of such")
    if min((size for sides in params["padding"] for size in sides), default=0) < 0:
        raise NoCallError("ttnn takes no negative padding; slice the image first")
    if params["batch_group_count"] > 1 or (op.unfolds and not op.has_patches):
        raise NoCallError("ttnn's kernel cannot hold such windows; write it as a matmul")
    if not all("float" in x.dtype for x in op.operands):
        raise NoCallError("ttnn convolves only floats; cast the operands first")
    if op.operands[0].dtype == "bfloat4_b" and op.has_halo:
        raise NoCallError("ttnn's halo takes no bfloat4_b; give these activations bfloat8_b")
    is_overpadded = any(op.sides(axis)[0] > op.reach[axis] for axis in range(2))
    if op.input_dilation != (1, 1) and (op.stride != (1, 1) or is_overpadded):
        raise NoCallError(
            "ttnn's transposed convolution has no second stride, and pads by less than its kernel; "
            "slice or pad its result instead"
        )


def _sizes(op: Windowed) -> Mapping[str, object]:
    """A transposed convolution's padding is what it leaves out of the whole result."""
    batch, height, width, _ = op.operands[0].shape
    sizes: dict[str, object] = {"batch_size": batch, "input_height": height, "input_width": width}
    if op.input_dilation == (1, 1):
        return sizes | {"padding": (*op.sides(0), *op.sides(1))}
    cropped = [op.reach[axis] - side for axis in range(2) for side in op.sides(axis)]
    return sizes | {
        "padding": tuple(max(size, 0) for size in cropped),
        "output_padding": tuple(max(-size, 0) for size in cropped[1::2]),
    }


def _as_row(bias: np.ndarray) -> np.ndarray:
    return bias.reshape(1, 1, 1, -1)


def _in_format(dtype: str, bias: jax.Array) -> jax.Array:
    return on_host(jnp.asarray(bias), dtype).reshape(1, 1, 1, -1)


def _on_host(name: str, make: Any, request: CallRequest[Conv], operand: int) -> Loaded:
    """ttnn makes a block float itself, once it has laid the weights out."""
    dtype = "bfloat16" if request.op.operands[operand].dtype == "bfloat16" else "float32"
    return Loaded(name, make, (request.operands[operand],), dtype, is_tiled=False, is_on_host=True)


def _product(request: CallRequest[Conv]) -> Call:
    """Returns the matmul of a pointwise convolution, or of an image's patches."""
    op, places = request.op, request.operands
    x: Argument = _patches(op, places[0]) if op.has_patches else Operand(places[0], flat(op.shape))

    def matrix(w: np.ndarray) -> np.ndarray:
        return dense_filter(np.asarray(w), op.groups).reshape(1, 1, -1, w.shape[-1])

    weights: Tensor = op.operands[1]
    arguments = [x, Loaded("weight", matrix, (places[1],), weights.dtype)]
    keywords: dict[str, Argument] = dict(request.keywords())
    if len(places) > 2:
        make = functools.partial(_in_format, op.operands[2].dtype)
        keywords["bias"] = Loaded("bias", make, (places[2],), op.as_matmul().operands[2].dtype)
    return Call("ttnn.linear", arguments, keywords, (Result(flat(op.result.shape)),))


def _patches(op: Conv, place: int) -> Call:
    """Each row of a patch is one pixel, so that only rows are left to fold."""
    (batch, height, width, channels), (down, across) = op.operands[0].shape, op.kernel
    image = Operand(place, (batch, height, width // across, across * channels), is_tiled=False)
    folded = Call("ttnn.fold", [image, str(down), "1"])
    shape = 1, 1, math.prod(op.result.shape[:3]), down * across * channels
    rows = Call("ttnn.reshape", [folded, repr(shape)], is_view=True)
    return Call("ttnn.to_layout", [rows, "ttnn.TILE_LAYOUT"], IN_DRAM)
