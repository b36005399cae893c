"""Selects the kernel of a transpose."""

from tessella.core._patterns import NodeRequest, Selection, selection
from tessella.ops.transpose._op import Transpose


@selection("transpose")
def _transpose(request: NodeRequest) -> Selection:
    (x,), (y,), permutation = request.inputs, request.outputs, request.params["permutation"]
    fields = {"operands": (x.tensor(x.shape),), "result": y.tensor(), "permutation": permutation}
    return Selection(Transpose.open(request.device, name="transpose", **fields))
