"""Zeros for the rows that a mask hides wholly, which ttnn's softmax and attention spread evenly."""

import dataclasses
from collections.abc import Mapping

from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import Argument, Call, Operand
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.reduce._op import Reduce

_DEFINITION = '''def without_hidden_rows(y, mask, rows, **options):
    """ttnn spreads a row evenly if its mask is all minus infinity. The model has zeros there."""
    whole = ttnn.reshape(mask, mask.padded_shape, mask.padded_shape)
    is_seen = ttnn.ne(ttnn.max(whole, dim=-1, keepdim=True), float("-inf"), dtype=y.dtype)
    padded = [*rows[:2], *list(is_seen.padded_shape)[2:]]
    is_seen = ttnn.reshape(is_seen, ttnn.Shape([*rows, 1]), ttnn.Shape(padded))
    return ttnn.multiply(y, is_seen, **options)
'''


def clearing(op: StockOp, mask: Tensor) -> list[Op]:
    """Returns the kernels that make the op's result of one that is in DRAM."""
    largest = Tensor((mask.bands * PAGE, 1), mask.dtype)
    is_seen = dataclasses.replace(largest, dtype=op.result.dtype)
    whole = Tensor((mask.bands * PAGE, mask.columns * PAGE), mask.dtype)
    factors = op.result.at(None), is_seen
    return [
        op.launching(Reduce, name="reduce", operands=(whole,), result=largest, axes=(1,)),
        op.launching(Elementwise, name="compare", operands=(largest,), result=is_seen),
        op.launching(Elementwise, name="mul", operands=factors, result=op.result),
    ]


def cleared(
    call: Call, mask: Operand, rows: tuple[int, ...], keywords: Mapping[str, Argument]
) -> Call:
    """`rows` has the three axes in which the mask's rows broadcast to those of the result."""
    arguments = call, mask, str(rows)
    return Call("without_hidden_rows", arguments, keywords, call.results, _DEFINITION)
