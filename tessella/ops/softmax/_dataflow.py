"""The arithmetic of a Tensix softmax's program. It does not affect the timing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._description import PAGE
from tessella.core._evaluating import as_matrices, as_pages
from tessella.core.exact._products import ALU, compute_of
from tessella.core.programs._building import Code
from tessella.numerics.tensix._rounding import packed
from tessella.numerics.tensix._softmax import SoftmaxSteps
from tessella.ops.softmax import _buffers
from tessella.sim import _program as ir
from tessella.sim._index import Index

if TYPE_CHECKING:
    from tessella.ops.softmax._op import Softmax

_STATISTICS = ir.Span(ir.Buffer("statistics in Dst", "float32", 1), 0, 1)


def steps_of(op: Softmax) -> SoftmaxSteps:
    compute = compute_of(op.device, op.phases, op.fp32_accumulate)
    is_float32, part = op.working_format == "float32", _buffers.part_pages(op)
    return SoftmaxSteps(compute, op.approximate, op.numeric_stable, is_float32, part)


class SoftmaxValues:
    """A row's statistics are worked out when the sweep that adds it up has seen all its pages."""

    def __init__(self, op: Softmax) -> None:
        self._op, self._row = op, ir.Buffer("row in Dst", op.dtype, op.result.columns)

    def of_block(self, first: Index, x: ir.Span | None, y: ir.Place | None) -> Code:
        code: Code = []
        if x:
            code.append(ir.Evaluate(None, (x,), ir.Span(self._row, first, x.pages)))
        if y:
            sources = ir.Span(self._row, first, y.pages), _STATISTICS
            code.append(ir.Evaluate(self._probabilities, sources, y, first))
        return code

    def before_last_sweep(self) -> Code:
        row = ir.Span(self._row, 0, self._row.pages)
        return [ir.Evaluate(self._statistics, (row,), _STATISTICS)]

    def _statistics(self, _: jax.Array, row: jax.Array) -> jax.Array:
        """Returns a page with each row's maximum, and then the inverse of its sum."""
        steps, x = steps_of(self._op), as_matrices(row, 1)[..., : self._op.shape[-1]]
        largest = ALU.maximum(x)
        inverse = steps.inverse(steps.total(steps.exponentials(x, largest)))
        columns = jnp.concatenate([largest, inverse], -1)
        return as_pages(jnp.pad(columns, [(0, 0), (0, 0), (0, PAGE - 2)]))

    def _probabilities(self, first: jax.Array, block: jax.Array, known: jax.Array) -> jax.Array:
        steps, x = steps_of(self._op), as_matrices(block, 1)
        y = steps.compute.multiply(steps.exponentials(x, known[:, 0, :, :1]), known[:, 0, :, 1:2])
        columns = first[:, None, None] * PAGE + np.arange(x.shape[-1], dtype=np.int32)
        y = jnp.where(columns < self._op.shape[-1], y, np.float32(0))
        return as_pages(packed(ALU, y, self._op.result.dtype))
