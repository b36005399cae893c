"""The ttnn call of attention, with those that bring its arrays to what that takes."""

from tessella.chips._description import PAGE
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import (
    IN_DRAM,
    Argument,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    Shape,
    ttnn_call,
)
from tessella.core._ttnn_text import dtype_text
from tessella.ops.attention import _rules
from tessella.ops.attention._op import Attention
from tessella.ops.attention._reading import OfMatrices, reading_of
from tessella.ops.mask._hidden_rows import cleared
from tessella.ops.mask._ttnn import float32_text

_PREFILL = "ttnn.transformer.scaled_dot_product_attention"
_PADDED = f'''def padded_attention(q, k, v, **options):
    """With a mask, ttnn is given whole pages of tokens. The mask hides the keys' padding."""
    whole = (ttnn.reshape(x, x.padded_shape, x.padded_shape) for x in (q, k, v))
    y = {_PREFILL}(*whole, **options)
    return ttnn.reshape(y, q.shape, q.padded_shape)
'''


@ttnn_call(Attention.kind)
def _call(request: CallRequest[Attention]) -> Call:
    op, meaning = request.op, request.meaning.core
    if not isinstance(meaning, OfMatrices):
        why = reading_of(meaning, op)
        raise NoCallError(
            why
            if isinstance(why, str)
            else "a mask is not one of [batch, heads, queries, keys]; work it out in that shape"
        )
    _check(op)
    users = (_rules.decode_batch(op) if op.is_decode else op.users) or 1
    shapes = [(users, x.shape[0] // users, *x.shape[1:]) for x in (op.q, op.k, op.v, op.result)]
    if op.is_decode:
        shapes[0], shapes[3] = ((1, *shape[:2], shape[3]) for shape in shapes[::3])
    given = zip(op.operands, op.taken(), shapes, strict=False)
    arguments = [_as_taken(Operand(i, shape), x, y) for i, (x, y, shape) in enumerate(given)]
    keywords: dict[str, Argument] = {"scale": float32_text(meaning.scale)}
    if op.mask:
        mask = Operand(3, request.inputs[3].shape, name="mask")
        # Only the call for prefill divides the mask by the scale itself.
        is_scaled = op.is_decode and op.scales_mask
        scaled = Call("ttnn.multiply", [mask, float32_text(1 / meaning.scale)])
        keywords["attn_mask"] = scaled if is_scaled else mask
    elif op.is_decode:
        keywords["cur_pos"] = f"[{op.offset if op.is_causal else op.k.shape[1] - 1}] * {users}"
    own, written, results = request.keywords(), op.written(), (Result(shapes[3]),)
    placed = {name: own[name] for name in IN_DRAM if name in own}
    last = IN_DRAM if op.clears_rows else placed
    keywords |= {**own, **(last if written == op.result else IN_DRAM)}
    if op.mask and not op.is_decode and any(size % PAGE for size in op.shape[1:3]):
        call = Call("padded_attention", arguments, keywords, results, _PADDED)
    else:
        call = Call(
            f"{_PREFILL}_decode" if op.is_decode else _PREFILL, arguments, keywords, results
        )
    is_cast = written.dtype != op.result.dtype
    if written.shape != op.result.shape:
        bounds = "(0, 0, 0, 0)", str(shapes[3])
        call = Call("ttnn.slice", [call, *bounds], IN_DRAM if is_cast else last, results)
    if is_cast:
        call = Call("ttnn.typecast", [call, dtype_text(op.result.dtype)], last, results)
    if op.clears_rows:
        rows = shapes[3][:3] if op.is_decode else (*mask.shape[:2], shapes[3][2])
        call = cleared(call, mask, rows, placed)
    return call


def _as_taken(operand: Operand, x: Tensor, taken: Tensor) -> Argument:
    """Padding within the last page is done in place."""
    argument: Argument = operand
    if x.dtype != taken.dtype:
        argument = Call("ttnn.typecast", [argument, dtype_text(taken.dtype)], IN_DRAM)
    if x.shape == taken.shape:
        return argument
    widths: tuple[Shape, ...] = *[(0, 0)] * 3, (0, taken.shape[2] - x.shape[2])
    is_view = x.columns == taken.columns
    arguments = [argument, str(list(widths)), "0.0"]
    return Call("ttnn.pad", arguments, {} if is_view else IN_DRAM, is_view=is_view)


def _check(op: Attention) -> None:
    chunks = [
        (op.k_chunk_size, op.k.shape[1]),
        *[(op.q_chunk_size, op.q.shape[1])] * (not op.is_decode),
    ]
    if not all(_rules.takes_chunk(op, size // PAGE, tokens) for size, tokens in chunks):
        raise NoCallError(
            "ttnn takes chunks of a power of two, which with a mask or one query must divide the "
            "tokens; leave q_chunk_size and k_chunk_size to offload"
        )
    if _rules.hangs(op):
        raise NoCallError("ttnn hangs with these chunks at LoFi; leave q_chunk_size to offload")
    if not _rules.grid(op):
        raise NoCallError("ttnn's decode needs a core for each 32 heads; use a smaller batch")
    if any(x.shard for x in (*op.operands, op.result)):
        raise NoCallError("ttnn takes its arrays interleaved; do not shard them")
