"""The ttnn call of a running sum or product."""

from tessella.core._ttnn_calls import Call, CallRequest, NoCallError, Operand, Result, ttnn_call
from tessella.ops.scan._op import Scan


@ttnn_call(Scan.kind)
def _call(request: CallRequest[Scan]) -> Call:
    op = request.op
    if not op.view:
        raise NoCallError("ttnn has only cumsum and cumprod; do that outside the offloaded call")
    keywords = {"reverse_order": "True"} if op.is_reversed else {}
    arguments, results = (Operand(0, op.view), str(op.axis)), (Result(op.view),)
    return Call(f"ttnn.{op.name}", arguments, {**keywords, **request.keywords()}, results)
