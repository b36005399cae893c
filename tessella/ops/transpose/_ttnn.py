"""The ttnn call of a transpose."""

import math
from collections.abc import Mapping, Sequence

from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._ttnn_calls import Call, CallRequest, Operand, Result, Shape, ttnn_call
from tessella.ops.transpose._op import Transpose


@ttnn_call(Transpose.kind)
def _call(request: CallRequest[Transpose]) -> Call:
    x, op = request.inputs[0], request.op
    # A block float that has been untilized for this call is bfloat16 by now.
    was_untilized = not x.stored.is_tiled
    return permuting(
        0, x.shape, op.permutation, request.keywords(), op.dtype, by_rows=was_untilized
    )


def permuting(
    place: int,
    shape: Shape,
    permutation: Sequence[int],
    keywords: Mapping[str, str],
    dtype: str,
    *,
    by_rows: bool = False,
) -> Call:
    """Pages move whole if the last two axes stay last.

    Otherwise the array is row-major, if pages would have padding or are of a block float.
    """
    shape, order = _simplified(shape, permutation)
    rank = len(order)
    is_padded = any(shape[axis] % PAGE for axis in (*order[-2:], -2, -1))
    is_tiled = set(order[-2:]) == {rank - 2, rank - 1} or not (
        is_padded or by_rows or dtype in BLOCK_FLOATS
    )
    keeps_blocks = order[-1] == rank - 1
    made = Result(tuple(shape[axis] for axis in order), is_tiled, keeps_blocks=keeps_blocks)
    if order == tuple(range(rank)):
        return Call("ttnn.clone", [Operand(place, shape)], keywords, (made,))
    return Call("ttnn.permute", [Operand(place, shape, is_tiled), str(order)], keywords, (made,))


def _simplified(shape: Shape, permutation: Sequence[int]) -> tuple[Shape, tuple[int, ...]]:
    """Returns the same transpose with the fewest axes, but at least four, and the same last one."""
    last = len(shape) - 1
    kept = [axis for axis in permutation if shape[axis] > 1 or axis in (last, permutation[-1])]
    following = dict(zip(sorted(kept), sorted(kept)[1:], strict=False))
    runs: list[list[int]] = []
    for axis in kept:
        if runs and following.get(runs[-1][-1]) == axis and axis not in (last, kept[-1]):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    stored, ones = sorted(runs), max(4 - len(runs), 0)
    sizes = (math.prod(shape[axis] for axis in run) for run in stored)
    return (*[1] * ones, *sizes), (*range(ones), *(ones + stored.index(run) for run in runs))
