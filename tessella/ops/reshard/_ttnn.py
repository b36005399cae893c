"""The ttnn call of a reshard."""

from tessella.core._ttnn_calls import ANY_SHAPE, Call, CallRequest, Operand, any_rows, ttnn_call
from tessella.ops.reshard._op import Reshard


@ttnn_call(Reshard.kind)
def _call(request: CallRequest[Reshard]) -> Call:
    x, (y,) = request.inputs[-1], request.outputs
    shape = any_rows(request.op.shape[-1]) if x.is_loaded and not y.is_broadcast else ANY_SHAPE
    given = Operand(len(request.inputs) - 1, shape)
    return Call("ttnn.to_memory_config", [given], request.keywords())
