"""The elementwise calls that make a mask."""

from typing import Any

import numpy as np

from tessella.core._ttnn_calls import Call, CallRequest, Operand, Result, ttnn_call
from tessella.ops.mask._op import Mask
from tessella.ops.mask._values import as_bfloat16

_SPREAD = '''def spread_mask(mask, padding, **options):
    """Broadcasts a mask, and hides the padding of its pages."""
    rows, keys = (1 if mask.shape[axis] == 1 else padding.shape[axis] for axis in (2, 3))
    shape = ttnn.Shape([mask.shape[0], mask.shape[1], rows, keys])
    return ttnn.add(ttnn.reshape(mask, shape, mask.padded_shape), padding, **options)
'''


def float32_text(number: float) -> str:
    """ttnn refuses some scales that float32 does not hold, so all their digits are written."""
    return repr(float(np.float32(number)))


@ttnn_call(Mask.kind)
def _call(request: CallRequest[Mask]) -> Call:
    meaning: Any = request.meaning
    x, *others = (
        Operand(place, shape, name="mask", dtype="bfloat16")
        for place, shape in enumerate(meaning.shapes)
    )
    is_finite = meaning.number != -np.inf
    number = repr(as_bfloat16(meaning.number)) if is_finite else 'float("-inf")'
    calls: dict[str, tuple[str, list[Any]]] = {
        "mask_times": ("ttnn.multiply", [x, number]),
        "mask_floor": ("ttnn.maximum", [x, number]),
        "mask_add": ("ttnn.add", [x, *others]),
        "mask_spread": ("spread_mask", [x, *others]),
        "mask_keep": ("ttnn.where", [x, *others, number]),
        "mask_hide": ("ttnn.where", [x, number, *others]),
    }
    function, arguments = calls[request.op.name]
    result = Result(request.outputs[0].shape)
    definition = _SPREAD if function == "spread_mask" else ""
    return Call(function, arguments, request.keywords(), (result,), definition)
