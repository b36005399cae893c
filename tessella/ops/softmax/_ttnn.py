"""The ttnn call of a softmax."""

from tessella.chips._description import PAGE
from tessella.core._ttnn_calls import (
    IN_DRAM,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    any_rows,
    ttnn_call,
)
from tessella.ops.mask._hidden_rows import cleared
from tessella.ops.mask._ttnn import float32_text
from tessella.ops.softmax._buffers import defeats_older_ttnn
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._reading import OfRows

_MASKED = '''def masked_softmax(x, scale, mask, **options):
    """ttnn's mask is at most one page high, so each band of pages is passed as a matrix."""
    width = x.padded_shape[-1]
    pages = [ttnn.reshape(each, each.padded_shape, each.padded_shape) for each in (x, mask)]
    bands, mask = (ttnn.reshape(each, (-1, 1, 32, width)) for each in pages)
    y = ttnn.scale_mask_softmax(bands, scale, mask, is_causal_mask=True, **options)
    return ttnn.reshape(ttnn.reshape(y, x.padded_shape), x.shape, x.padded_shape)
'''
_PADDED = '''def padded_softmax(x, scale, mask, **options):
    """The mask hides the padding of each row, which ttnn would otherwise count."""
    whole = ttnn.reshape(x, x.padded_shape, x.padded_shape)
    y = ttnn.scale_mask_softmax(whole, scale, mask, **options)
    return ttnn.reshape(y, x.shape, x.padded_shape)
'''
_LONG = '''def long_softmax(x, dim, memory_config, **options):
    """An older ttnn has no kernel for rows of this length, and takes the steps one by one."""
    if not harness.has_older_ttnn():
        return ttnn.softmax(x, dim, memory_config=memory_config, **options)
    wide = ttnn.typecast(x, ttnn.float32, memory_config=ttnn.DRAM_MEMORY_CONFIG)
    powers = ttnn.exp(ttnn.subtract(wide, ttnn.max(wide, dim, keepdim=True)))
    y = ttnn.multiply(powers, ttnn.reciprocal(ttnn.sum(powers, dim, keepdim=True)))
    return ttnn.typecast(y, x.dtype, memory_config=memory_config)
'''


@ttnn_call(Softmax.kind)
def _call(request: CallRequest[Softmax]) -> Call:
    op, meaning = request.op, request.meaning
    if not isinstance(meaning, OfRows):
        raise NoCallError(
            "ttnn takes only a scale and masks that hide or add, on an array that offload places; "
            "apply anything else to the logits in ops of its own"
        )
    keywords = {"numeric_stable": str(op.numeric_stable), **request.keywords()}
    if len(request.inputs) == 1:
        rows = any_rows(op.shape[-1])
        name, source = ("long_softmax", _LONG) if defeats_older_ttnn(op) else ("ttnn.softmax", "")
        return Call(name, [Operand(0, rows)], {"dim": "-1", **keywords}, (Result(rows),), source)
    if defeats_older_ttnn(op):
        raise NoCallError(
            f"rows of {op.shape[-1]:,} elements do not fit L1 with a scale or a mask; call "
            'jax.nn.softmax, under Policy(activations="bfloat16")'
        )
    mask = Operand(1, request.inputs[1].shape, name="mask")
    arguments = Operand(0, meaning.shape), float32_text(meaning.scale), mask
    results = (Result(meaning.shape),)
    function, definition = "ttnn.scale_mask_softmax", ""
    if mask.shape[2] > 1:
        function, definition = "masked_softmax", _MASKED
    elif op.shape[-1] % PAGE:
        function, definition = "padded_softmax", _PADDED
    if not op.clears_rows:
        return Call(function, arguments, keywords, results, definition)
    placed = {name: keywords[name] for name in IN_DRAM if name in keywords}
    call = Call(function, arguments, keywords | IN_DRAM, results, definition)
    return cleared(call, mask, tuple(map(min, mask.shape[:3], meaning.shape)), placed)
