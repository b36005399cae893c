"""The public softmax."""

from typing import Any

from tessella import _textbook
from tessella.arrays._memory_config import MemoryConfig
from tessella.chips._description import DeviceLike
from tessella.core._arguments import checked_flag
from tessella.core._calls import PublicCall, check_mask
from tessella.core._eager import jitted_if_eager
from tessella.errors import _ArgumentError
from tessella.ops.softmax._interpreted import InterpretedSoftmax
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._values import LastAxis


@jitted_if_eager
def softmax(
    x: Any,
    *,
    mask: Any = None,
    math_fidelity: str | None = None,
    fp32_accumulate: bool | None = None,
    approximate: bool | None = None,
    numeric_stable: bool = True,
    memory_config: MemoryConfig | None = None,
    device: DeviceLike = None,
    interpret: bool = False,
) -> Any:
    """Softmax over the last axis, as one kernel with a fused backward. It has the chip's bits.

    Args:
        mask: booleans that are True where x counts, or floats that are added to it. It must
            broadcast to x. A row that is all False gives zeros.
        approximate: take the fast exponential, as ttnn does by default.
        numeric_stable: first subtract each row's maximum.
        memory_config: where the result goes, on Tensix. If None, where x is.

    Other arguments are as for `matmul`.
    """
    call = PublicCall({"x": x, "mask": mask}, device, interpret)
    shapes = {name: array.shape for name, array in call.arrays.items()}
    if not shapes["x"]:
        raise _ArgumentError("x is a scalar; give it a last axis to take the softmax over")
    check_mask(call.arrays.get("mask"), shapes["x"])
    options = {
        "math_fidelity": math_fidelity,
        "fp32_accumulate": fp32_accumulate,
        "approximate": approximate,
    }
    return call.bound(
        Softmax,
        _textbook.softmax,
        lambda op: InterpretedSoftmax(op) if call.interpret else LastAxis(),
        shapes,
        shapes["x"],
        options,
        memory_config=memory_config,
        name="softmax",
        numeric_stable=checked_flag("numeric_stable", numeric_stable),
    )
