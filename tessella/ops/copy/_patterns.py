"""Selects the kernel of a slice, a concatenation, a pad, an update or a reshape."""

from tessella.core._patterns import NodeRequest, Selection, selection
from tessella.core.graph._vocabulary import COPIES
from tessella.ops.copy._op import Copy
from tessella.ops.heads._op import Heads

_NAMES = {"concatenate": "concat", "reshape": "reshape"}


@selection(*(name for name in COPIES if name != "dynamic_update_slice"))
def _copy(request: NodeRequest) -> Selection:
    """It reads as much as it writes, from where its largest operand is."""
    place = max(range(len(request.inputs)), key=lambda i: request.inputs[i].size)
    source, (result,) = request.inputs[place], request.outputs
    if heads := _heads_of_one_token(request):
        return heads
    name, shape = _NAMES.get(request.name, "copy"), result.extent
    if name == "reshape" and source.is_broadcast:
        name = "copy"
    operand = source.tensor(source.stored_shape() if name == "reshape" else shape)
    op = Copy.open(request.device, name=name, operands=(operand,), result=result.tensor(shape))
    return Selection(op, operands=(place,))


def _heads_of_one_token(request: NodeRequest) -> Selection | None:
    """Finds a copy to shards from rows of another width, as decode makes and joins its heads."""
    source, (result,) = request.inputs[0], request.outputs
    x, y = source.tensor(source.stored_shape()), result.tensor()
    joined, apart = sorted((x, y), key=lambda each: -each.columns)
    if request.name != "copy" or not y.shard or x.size != y.size or x.columns == y.columns:
        return None
    users, width = joined.size // joined.shape[-1], apart.shape[-1]
    shape = x.size // width, 1, width
    arrays = {"operands": (source.tensor(shape),), "result": result.tensor(shape)}
    name = "create_heads" if apart is y else "concat_heads"
    return Selection(Heads.open(request.device, name=name, sequences=users, **arrays))
