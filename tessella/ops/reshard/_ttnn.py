"""The ttnn call of a reshard."""

from tessella.core._ttnn_calls import Call, CallRequest, Operand, ttnn_call
from tessella.ops.reshard._op import Reshard


@ttnn_call(Reshard.kind)
def _call(request: CallRequest[Reshard]) -> Call:
    return Call("ttnn.to_memory_config", [Operand(len(request.inputs) - 1)], request.keywords())
