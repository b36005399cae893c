"""Selects the kernel of a sort, a top-k or an argmax."""

from tessella.core._patterns import NodeRequest, Selection, selection
from tessella.ops.sampling._op import Ranking


@selection("top_k", "sort")
def _ranking(request: NodeRequest) -> Selection:
    x, axis = request.inputs[0], request.params.get("dimension", -1)
    width, kept = x.shape[axis], request.outputs[0].shape[axis]
    first, *more = (each.tensor((x.size // max(width, 1), kept)) for each in request.outputs)
    arrays = {"operands": (x.tensor((first.shape[0], width)),), "result": first}
    return Selection(
        Ranking.open(request.device, name=request.name, more_results=tuple(more), **arrays)
    )


def argmax(request: NodeRequest) -> Selection:
    """Returns the kernel for a reduction of values with their indices."""
    x, indices = request.inputs[0], request.outputs[-1]
    rows = indices.size
    arrays = {
        "operands": (x.tensor((rows, x.size // max(rows, 1))),),
        "result": indices.tensor((rows, 1)),
    }
    op = Ranking.open(request.device, name="argmax", **arrays)
    return Selection(op, results=(len(request.outputs) - 1,))
