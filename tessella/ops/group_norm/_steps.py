"""A GroupNorm as ordinary launches, for arrays that do not suit ttnn's kernel.

That kernel would count the padding of a page as positions, and it is slow for very narrow groups.
Here each channel's mean is taken first, and a matmul then averages the channels of each group.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._tensor import Tensor
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.matmul._op import Matmul
from tessella.ops.reduce._op import Reduce

if TYPE_CHECKING:
    from tessella.ops.group_norm._op import GroupNorm


def averaging(op: GroupNorm) -> Matmul:
    """Each example's row of means is padded to a page row."""
    examples, _, channels = op.shape
    means = Tensor((1, examples * PAGE, channels), op.dtype)
    matrix = Tensor((1, channels, channels), "float32")
    own = {"math_fidelity": "HiFi4", "fp32_accumulate": True, "packer_l1_acc": False}
    return op.launching(Matmul, name="matmul", operands=(means, matrix), result=means, **own)


def averaging_matrix(op: GroupNorm) -> np.ndarray:
    size = op.shape[2] // op.groups
    return np.kron(np.eye(op.groups), np.full((size, size), 1 / size)).astype(np.float32)


def steps_of(op: GroupNorm) -> Iterator[Op]:
    """Yields the kernels in order. All between x and the result is in DRAM."""
    x, (examples, _, channels) = op.operands[0], op.shape
    whole, row = x.at(None), Tensor((examples, 1, channels), x.dtype, matrix_rows=1)

    def termwise(name: str, *operands: Tensor, result: Tensor) -> Op:
        return op.launching(Elementwise, name=name, operands=operands, result=result)

    def mean_of(source: Tensor) -> Iterator[Op]:
        mean = op.launching(Reduce, name="reduce", axes=(1,), operands=(source,), result=row)
        yield from (*mean.expanded(), averaging(op))

    yield from mean_of(x)
    yield termwise("sub", x, row, result=whole)
    yield termwise("mul", whole, whole, result=whole)
    yield from mean_of(whole)
    yield termwise("add", row, result=row)
    yield termwise("rsqrt", row, result=row)
    if "gamma" in op.parameters:
        yield termwise("mul", row, row, result=row)
    yield termwise("mul", whole, row, result=whole if "beta" in op.parameters else op.result)
    if "beta" in op.parameters:
        yield termwise("add", whole, row, result=op.result)
