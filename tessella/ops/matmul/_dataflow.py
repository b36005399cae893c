"""The addresses and the arithmetic of a Tensix matmul's program. Neither affects its timing."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tessella.chips._description import PAGE
from tessella.core._evaluating import as_matrices, as_pages
from tessella.core.exact._products import compute_of
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._matmul import Blocking
from tessella.ops.matmul._shares import Shares
from tessella.ops.matmul._splits import splits
from tessella.ops.matmul._values import blocking
from tessella.sim import _program as ir
from tessella.sim._index import Index, Variable

if TYPE_CHECKING:
    from tessella.ops.matmul._op import Matmul

_ROUND = Variable("piece")


class Dataflow:
    """Its tensors are padded to the shares of the last cores."""

    def __init__(self, op: Matmul, shares: Shares) -> None:
        self._op, self._shares, (batch, m, n), k = op, shares, shares.padded, op.pages[2]
        sizes = {"a": (batch, m, k), "b": (batch, k, n), "bias": (1, 1, n)}
        self.inputs = {
            name: _tensor(name, x.dtype, *size)
            for (name, size), x in zip(sizes.items(), op.operands, strict=False)
        }
        self.result = _tensor("result", op.result.dtype, batch, m, n)
        self._matrix, band, self._column = shares.origin(ir.CORE, _ROUND)
        self._band = self._matrix * m + band
        pages = shares.block[0] * shares.block[1]
        self._sums = ir.Span(ir.Buffer("Dst", "float32", pages), 0, pages)

    def window(self, name: str, first: Index = 0, depth: int = 1) -> ir.Window:
        """Returns what a core needs of an operand in this round, for some pages of K."""
        (m, n), tensor = self._shares.block, self.inputs[name]
        if name == "a":
            return ir.Window(tensor, self._band, first, m, depth)
        band = self._matrix * self._op.pages[2] + first if name == "b" else 0
        return ir.Window(tensor, band, self._column, depth, n)

    def in_result(self, first: Index, pages: int) -> ir.Stretch:
        block = ir.Window(self.result, self._band, self._column, *self._shares.block)
        return ir.Stretch(block, first, pages)

    def start(self) -> ir.Evaluate:
        return ir.Evaluate(_zeros, (), self._sums)

    def multiply(self, a: ir.Place, b: ir.Place, block: Index) -> ir.Evaluate:
        return ir.Evaluate(self._multiplied, (self._sums, a, b), self._sums, block)

    def finish(self, *bias: ir.Place) -> ir.Evaluate:
        return ir.Evaluate(self._finished, (self._sums, *bias), self._sums)

    def pack(self, first: Index, target: ir.Place) -> ir.Evaluate:
        return ir.Evaluate(None, (ir.Span(self._sums.buffer, first, target.pages),), target)

    @functools.cached_property
    def _steps(self) -> tuple[Blocking, ComputeUnits]:
        op = self._op
        steps = blocking(op, is_batched=splits(op)[0].kernel == "batched")
        return steps, compute_of(op.device, op.phases, op.fp32_accumulate)

    def _multiplied(self, block: jax.Array, sums: Any, a: jax.Array, b: jax.Array) -> jax.Array:
        (steps, compute), (m, n) = self._steps, self._shares.block
        sums, a, b = map(as_matrices, (sums, a, b), (m, m, b.shape[1] // n))
        return as_pages(steps.after(compute, sums, a, b, block[:, None, None]))

    def _finished(self, _: jax.Array, sums: jax.Array, *bias: jax.Array) -> jax.Array:
        (steps, compute), rows = self._steps, (as_matrices(each, 1)[:, :1] for each in bias)
        return as_pages(steps.finished(compute, as_matrices(sums, self._shares.block[0]), *rows))


def _tensor(name: str, dtype: str, matrices: int, bands: int, columns: int) -> ir.PagedArray:
    return ir.PagedArray(name, dtype, matrices, bands * PAGE, columns * PAGE)


def _zeros(_: jax.Array) -> np.float32:
    return np.float32(0)
