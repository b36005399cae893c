"""The ttnn calls of an argmax or an argmin."""

from tessella.core._ttnn_calls import (
    IN_DRAM,
    Argument,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    any_rows,
    ttnn_call,
)
from tessella.ops.sampling._op import Ranking


@ttnn_call(Ranking.kind)
def _call(request: CallRequest[Ranking]) -> Call:
    op = request.op
    if not op.is_of_pages:
        raise NoCallError("do that before or after the offloaded call")
    x: Argument = Operand(0, any_rows(op.shape[-1]))
    if op.name == "argmin":
        x = Call("ttnn.bitwise_not" if "int" in op.dtype else "ttnn.neg", [x], IN_DRAM)
    rows = Call("ttnn.to_layout", [x, "ttnn.ROW_MAJOR_LAYOUT"], IN_DRAM)
    places = Call("ttnn.argmax", [rows, "-1"], {"keepdim": "True"})
    pages = Call("ttnn.to_layout", [places, "ttnn.TILE_LAYOUT"])
    return Call("ttnn.typecast", [pages, "ttnn.int32"], request.keywords(), (Result(any_rows(1)),))
