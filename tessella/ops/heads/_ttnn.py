"""The ttnn calls that take heads apart, and that join them."""

from tessella.chips._description import PAGE
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import Call, CallRequest, Calls, Operand, Result, ttnn_call
from tessella.ops.heads._op import Heads
from tessella.ops.transpose._ttnn import permuting

_CREATE = "ttnn.experimental.nlp_create_qkv_heads"
_CREATE_ALONE = f'''
def create_heads(x, num_heads, **options):
    """Returns the heads of one projection, as ttnn does those of the queries."""
    heads, _, _ = {_CREATE}(
        x, num_heads=num_heads, num_kv_heads=0, transpose_k_heads=False, **options
    )
    return heads
'''


@ttnn_call(Heads.kind)
def _call(request: CallRequest[Heads]) -> Calls:
    op, keywords = request.op, dict(request.keywords())
    shapes = [_apart(op, each) for each in op.results]
    batch, heads, tokens, width = shapes[0]
    # ttnn's kernels move whole pages, and the one that joins heads buffers whole rows.
    if width % PAGE or op.row_bytes > op.device._usable_memory // 2:
        joined = batch, tokens, heads, width
        given_shape = joined if op.name == "create_heads" else shapes[0]
        return permuting(0, given_shape, (0, 2, 1, 3), keywords, op.dtype)
    if op.name == "concat_heads":
        made = Result((batch, 1, tokens, heads * width))
        return Call(
            "ttnn.experimental.nlp_concat_heads", [Operand(0, shapes[0])], keywords, (made,)
        )
    sizes = (x.size // (batch * tokens) for x in request.inputs)
    given = [Operand(place, (batch, 1, tokens, size)) for place, size in enumerate(sizes)]
    results = tuple(map(Result, shapes))
    if len(shapes) == 1:
        return Call("create_heads", [*given, str(heads)], keywords, results, _CREATE_ALONE)
    counts = {"num_heads": str(heads), "num_kv_heads": str(shapes[1][1])}
    return Call(_CREATE, given, counts | {"transpose_k_heads": "False"} | keywords, results)


def _apart(op: Heads, tensor: Tensor) -> tuple[int, int, int, int]:
    matrices, tokens, width = tensor.shape
    return op.sequences, matrices // op.sequences, tokens, width
