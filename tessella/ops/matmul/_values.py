"""A matmul's values on each family of chips, and how arrays of any shape come to it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.core._stock import StockOp
from tessella.core._tags import MODELLED, Tag
from tessella.core.exact._chip import OnChip
from tessella.core.exact._products import ALU
from tessella.core.programs._products import activation_of
from tessella.numerics._amp import amp_products
from tessella.numerics._smooth_functions import activated_exactly
from tessella.numerics.tensix._matmul import Blocking
from tessella.ops.matmul._minimal import backward_pages
from tessella.ops.matmul._splits import k_block
from tessella.ops.reduce._values import Sum

if TYPE_CHECKING:
    from tessella.ops.matmul._op import Matmul


def blocking(op: Matmul, *, is_batched: bool) -> Blocking:
    return Blocking(
        depth=k_block(op),
        k=op.shape[2],
        has_bias=len(op.operands) > 2,
        packer_l1_acc=op.packer_l1_acc,
        adds_two_blocks=op.adds_two_blocks,
        is_batched=is_batched,
        activation=op.activation and activation_of(op, op.activation),
        result=op.result.dtype,
        packs_all=bool(op.minimal),
        backward_pages=backward_pages(op, op.minimal) if op.minimal else (),
    )


def product(
    chip: OnChip[StockOp],
    blocks: Blocking,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Of loaded operands: [batch, M, K], [batch, K, N] and one that broadcasts to the result."""
    if not chip.is_ipu:
        made: jax.Array = dataclasses.replace(blocks, k=a.shape[2]).matmul(chip.compute, a, b, bias)
        return made
    operands = chip.op.operands[0].dtype
    partials = "float32" if chip.op.fp32_accumulate else operands
    y = amp_products(ALU, a, b, operands=operands, partials=partials)
    y = y if bias is None else chip.stored(ALU.add(y, bias))
    return chip.stored(activated_exactly(ALU, blocks.activation, y))


class Broadcasting(Tag):
    """The recipe for operands as `jnp.matmul` takes them."""

    kind = "broadcasting_matmul"
    is_batched: Annotated[bool, "is_batched"]

    def __call__(self, chip: OnChip[Matmul], *operands: jax.Array) -> Sequence[jax.Array]:
        a, b, *bias = (chip.loaded(*each) for each in enumerate(operands))
        (k, n), rows = b.shape[-2:], a.shape[-2:-1]
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if math.prod(b.shape[:-2]) > 1:
            a, b = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        b = b.reshape(-1, k, n)
        matrices = a.reshape(len(b), -1, k), b, *(each.ravel() for each in bias)
        return [self.product(chip, *matrices).reshape(*batch, *rows, n)]

    def product(self, chip: OnChip[Matmul], *matrices: jax.Array) -> jax.Array:
        return product(chip, blocking(chip.op, is_batched=self.is_batched), *matrices)


class MatrixProduct(Frozen):
    """The recipe for [batch, M, K] by [batch, K, N], with a bias if there is one."""

    def __call__(self, chip: OnChip[Matmul], *operands: jax.Array) -> Sequence[jax.Array]:
        a, b, *bias = (chip.loaded(*each) for each in enumerate(operands))
        blocks = blocking(chip.op, is_batched=chip.op.takes_batched_kernel)
        return [product(chip, blocks, a, b, *(each.ravel() for each in bias))]


class Termwise(Frozen):
    """The recipe for an outer product, which is a multiply, and for dot products."""

    bits = MODELLED
    dimension_numbers: Any

    def __call__(self, chip: OnChip[Matmul], *operands: jax.Array) -> Sequence[jax.Array]:
        loaded = (chip.loaded(*each) for each in enumerate(operands))
        sides = zip(*self.dimension_numbers, strict=True)
        (a, batch, rows), (b, _, columns) = map(as_matrices, loaded, sides)
        if a.shape[2] == 1:
            return [chip.stored(ALU.mul(a, b.mT).reshape(*batch, *rows, *columns))]
        terms = chip.stored(ALU.mul(a, b))
        return [Sum((2,), 1)(OnChip(chip.op), terms)[0].reshape(*batch, *rows, *columns)]


def as_matrices(x: jax.Array, axes: Any) -> tuple[jax.Array, list[int], list[int]]:
    """[batch, free, contracted], and the sizes that the first two are made of."""
    contracted, batched = axes
    free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batched)]
    batch, rows = ([x.shape[axis] for axis in each] for each in (batched, free))
    ordered = x.transpose(*batched, *free, *contracted)
    return ordered.reshape(math.prod(batch), math.prod(rows), -1), batch, rows
