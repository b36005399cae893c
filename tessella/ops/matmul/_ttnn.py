"""The ttnn call of a matmul."""

from tessella.core._ttnn_calls import (
    Argument,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    any_rows,
    ttnn_call,
)
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._splits import k_block


@ttnn_call(Matmul.kind)
def _call(request: CallRequest[Matmul]) -> Call:
    op, (left, right, *bias) = request.op, request.operands
    batch, m, k, n = op.shape
    if op.name != "matmul" or not all("float" in x.dtype for x in op.operands):
        raise NoCallError("ttnn multiplies only dense matrices of floats; cast the operands")
    if op.in0_block_w and op.pages[2] % k_block(op):
        raise NoCallError(
            f"in0_block_w={k_block(op)} does not divide K's pages; pass one that does"
        )
    if op.operands[1].shape[0] == 1:
        shapes = any_rows(k), (1, 1, k, n), any_rows(n)
    elif bias or op.activation:
        raise NoCallError("ttnn's batched matmul has no bias or activation; apply those after it")
    else:
        shapes = (1, batch, m, k), (1, batch, k, n), (1, batch, m, n)
    keyword = "bias_tensor" if op.minimal else "bias"
    rows = {keyword: Operand(bias[0], (1, 1, 1, n), name="bias")} if bias else {}
    function = "ttnn.linear" if bias or request.inputs[right].is_weight else "ttnn.matmul"
    function = "ttnn.experimental.minimal_matmul" if op.minimal else function
    a: Argument = Operand(left, shapes[0])
    b, results = Operand(right, shapes[1]), (Result(shapes[2]),)
    if len(kernels := op.expanded()) == 1:
        return Call(function, [a, b], rows | dict(request.keywords()), results)
    for kernel in kernels:  # the one for DRAM-sharded weights, between its reshards
        if isinstance(kernel, Matmul):
            a = call = Call(function, [a, b], rows | kernel.config(), results)
        else:
            a = call = Call("ttnn.to_memory_config", [a], kernel.config(), results)
    return call
