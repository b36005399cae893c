"""The ttnn call of a GroupNorm."""

import functools

import numpy as np

from tessella.chips._description import PAGE
from tessella.core._timing import timing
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
from tessella.numerics.tensix._group_norm import group_columns
from tessella.ops.group_norm._op import GroupNorm
from tessella.ops.group_norm._steps import averaging, averaging_matrix

_KEYWORDS = {"gamma": "weight", "beta": "bias"}


@ttnn_call(GroupNorm.kind)
def _call(request: CallRequest[GroupNorm]) -> Call:
    op, (examples, positions, channels) = request.op, request.op.shape
    if any(x.shard for x in (op.operands[0], op.result)):
        raise NoCallError("a port takes the kernel for interleaved arrays; interleave x and y")
    if not op.is_ttnns or any(x.size != channels for x in op.operands[1:]):
        raise NoCallError(
            "ttnn has one gamma and one beta for all examples; apply those afterwards"
        )
    if not op.takes_kernel:
        return _in_steps(request)
    shape, rows = (examples, 1, positions, channels), (1, 1, channels // PAGE, PAGE)
    keywords: dict[str, Argument] = {
        "num_groups": str(op.groups),
        "epsilon": repr(float(op.eps)),
        "input_mask": Loaded(f"mask_of_{op.groups}", functools.partial(_mask, channels, op.groups)),
    }
    for role, place in zip(op.parameters, request.operands[1:], strict=True):
        name = _KEYWORDS[role]
        keywords[name] = Operand(place, rows, is_tiled=False, name=name, dtype="bfloat16")
    keywords |= request.keywords()
    x, results = Operand(0, shape), (Result(shape),)
    if not op.is_float32:
        return Call("ttnn.group_norm", [x], keywords, results)
    narrow = Call("ttnn.typecast", [x, "ttnn.bfloat16"], IN_DRAM)
    y = Call("ttnn.group_norm", [narrow], keywords | IN_DRAM)
    where = {name: text for name, text in keywords.items() if name in IN_DRAM}
    return Call("ttnn.typecast", [y, "ttnn.float32"], where, results)


def _in_steps(request: CallRequest[GroupNorm]) -> Call:
    """Returns the launches that `steps_of` prices."""
    op, (examples, positions, channels) = request.op, request.op.shape
    shape, keywords = (examples, 1, positions, channels), request.keywords()
    matrix = Loaded(
        f"means_of_{op.groups}", functools.partial(averaging_matrix, op), dtype="float32"
    )
    given = {
        role: Operand(place, (1, 1, 1, channels), name=_KEYWORDS[role], dtype=op.dtype)
        for role, place in zip(op.parameters, request.operands[1:], strict=True)
    }

    def step(function: str, *arguments: Argument) -> Call:
        return Call(f"ttnn.{function}", arguments, IN_DRAM)

    def mean(x: Argument) -> Call:
        by_channel = Call("ttnn.mean", [x, "2"], {"keepdim": "True", **IN_DRAM})
        config = timing(averaging(op)).op.config() if keywords else {}  # which simulates
        return Call("ttnn.matmul", [by_channel, matrix], config)

    centred = step("subtract", x := Operand(0, shape), mean(x))
    variance = mean(step("multiply", centred, centred))
    scale = step("rsqrt", step("add", variance, repr(float(op.eps))))
    y = step(
        "multiply", centred, step("multiply", scale, given["gamma"]) if "gamma" in given else scale
    )
    y = step("add", y, given["beta"]) if "beta" in given else y
    return Call(y.function, y.arguments, keywords, (Result(shape),))


def _mask(channels: int, groups: int) -> np.ndarray:
    """Returns, for each group, a row of pages with ones in its own columns."""
    _, are_own = group_columns(channels, groups)
    return np.repeat(are_own.astype(np.float32)[None, :, None], PAGE, 2)
