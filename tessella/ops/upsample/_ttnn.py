"""The ttnn call of an upsampling. It takes pages only if each image row is whole ones."""

from tessella.core._ttnn_calls import Call, CallRequest, Operand, Result, ttnn_call
from tessella.ops.upsample._op import Upsample


@ttnn_call(Upsample.kind)
def _call(request: CallRequest[Upsample]) -> Call:
    op = request.op
    x = Operand(request.operands[0], op.operands[0].shape, is_tiled=False)
    made = Result(op.result.shape, is_tiled=False)
    return Call("ttnn.upsample", [x, repr(list(op.factors))], request.keywords(), (made,))
