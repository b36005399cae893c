"""Selects the kernels that take a token's heads apart, and that join them."""

from tessella.chips._description import PAGE
from tessella.core._patterns import NodeRequest, Selection, selection
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.ops.heads._op import Heads


def heads_in(transpose: GraphNode, found: Subject) -> tuple[str, GraphNode] | None:
    """Finds a transpose of tokens and heads, beside the reshape that splits or joins the heads.

    Returns:
        The kernel's name, and that reshape.
    """
    (x,), (y,), rank = transpose.inputs, transpose.outputs, len(transpose.outputs[0].shape)
    if tuple(transpose.params["permutation"]) != (*range(rank - 3), rank - 2, rank - 3, rank - 1):
        return None
    before, after = x.producer, found.only_reader(y)
    if before and before.name == "reshape" and _joins(x, before.inputs[0]):
        return "create_heads", before
    if after and after.name == "reshape" and _joins(y, after.outputs[0]):
        return "concat_heads", after
    return None


def _joins(apart: Value, joined: Value) -> bool:
    heads, width = apart.shape[-2:]
    return heads > 1 and joined.shape[-1:] == (heads * width,)


@selection("create_heads", "concat_heads")
def _heads(request: NodeRequest) -> Selection:
    """The node's `apart` is the shape in which each head is a matrix."""
    (x,), (y,), (*_, heads, tokens, width) = (
        request.inputs,
        request.outputs,
        request.params["apart"],
    )
    shape = x.size // max(tokens * width, 1), tokens, width
    sequences = shape[0] // max(heads, 1)
    # ttnn's kernel reads a token's row, and a plan knows only in that shape that it is sharded.
    reads_rows = request.name == "create_heads" and request.device.family == "tensix"
    given = (sequences, tokens, heads * width) if reads_rows and not width % PAGE else shape
    fields = {"operands": (x.tensor(given),), "result": y.tensor(shape)}
    return Selection(Heads.open(request.device, name=request.name, sequences=sequences, **fields))
