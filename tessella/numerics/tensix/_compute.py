"""A core's compute units with one configuration, on whole arrays of float32."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.numerics._alu import Alu, Values
from tessella.numerics._arrays import folded, padded
from tessella.numerics.tensix import _matrix_unit as matrix
from tessella.numerics.tensix._matrix_unit import GROUP, MatrixUnit
from tessella.numerics.tensix._rounding import BFLOAT16, TF32, packed, truncated

FACE = 16

Products = Callable[[MatrixUnit, Values, Values, Values], Values]
"""dst + a @ b, all in Dst, for [batch, M, K] by [batch, K, N]. K is whole pages."""


class ComputeUnits(Frozen):
    alu: Alu
    unit: MatrixUnit
    products: Products | None = None
    """If None, `plain_products`."""

    def with_unit(self, **changes: Any) -> "ComputeUnits":
        return dataclasses.replace(self, unit=dataclasses.replace(self.unit, **changes))

    def add(self, x: Values, y: Values) -> Values:
        return self.alu.settled(self.unit.add(self.alu, *self.alu.xp.broadcast_arrays(x, y)))

    def multiply(self, x: Values, y: Values) -> Values:
        return self.alu.settled(self.unit.multiply(self.alu, *self.alu.xp.broadcast_arrays(x, y)))

    def unpacked(self, x: Values) -> Values:
        return truncated(self.alu, x, self.unit.operand_bits)

    def kept(self, x: Values) -> Values:
        """Dst's values, once they have been written out and read again."""
        if self.unit.fp32_accumulate:
            return truncated(self.alu, x, TF32)
        return packed(self.alu, truncated(self.alu, x, BFLOAT16), "bfloat16")

    def dot(self, a: Values, b: Values, dst: Values = None) -> Values:
        """As one block of K."""
        xp = self.alu.xp
        a, b = padded(self.alu, a, -1, PAGE), padded(self.alu, b, -2, PAGE)
        if dst is None:
            dst = xp.zeros_like(a, shape=(*a.shape[:2], b.shape[2]))
        if self.products:
            return self.products(self.unit, dst, a, b)
        return plain_products(self.alu, self.unit, dst, a, b)

    def row_sum(self, x: Values, scale: float = 1, dst: Values = None) -> Values:
        """A product with a column. The last axis is kept."""
        *leading, width = x.shape
        column = self.alu.xp.full_like(x, _as_scalar(scale), shape=(1, width, 1))
        dst = None if dst is None else dst.reshape(1, -1, 1)
        return self.dot(x.reshape(1, -1, width), column, dst).reshape(*leading, 1)

    def column_sum(self, x: Values, scale: float = 1) -> Values:
        """Of [batch, rows, columns]. All phases of 16 rows come before the next 16."""
        alu, (batch, _, columns) = self.alu, x.shape
        faces = padded(alu, x, 1, FACE).reshape(batch, -1, FACE, columns)
        faces = padded(alu, faces, 2, PAGE).reshape(batch, -1, columns)
        row = alu.xp.full_like(x, _as_scalar(scale), shape=(batch, 1, faces.shape[1]))
        return self.dot(row, faces)[:, 0]


def _as_scalar(number: float) -> np.float32:
    """ttnn truncates a kernel's scalars to bfloat16."""
    scalar: np.float32 = (np.float32(number).view(np.int32) & np.int32(-0x10000)).view(np.float32)
    return scalar


def plain_products(alu: Alu, unit: MatrixUnit, dst: Values, a: Values, b: Values) -> Values:
    """`Products` in NumPy or in XLA."""
    xp, (batch, rows, _), phases = alu.xp, a.shape, range(unit.phases)
    a = a.reshape(batch, rows, -1, 2, FACE, 1).transpose(2, 3, 4, 0, 1, 5)
    b = b.reshape(batch, 1, -1, 2, FACE, b.shape[2]).transpose(2, 3, 4, 0, 1, 5)
    binades = np.repeat(np.array(matrix.BINADES_DOWN, np.int32), 2)[: 2 * unit.phases]

    def page(dst: Values, a: Values, b: Values) -> Values:
        left, right = unit.factor(alu, a, matrix.LEFT), unit.right_factor(alu, b)
        steps = ((left.exponent, right.exponent, *matrix.pieces(left, right, p)) for p in phases)
        return folded(alu, face, dst, [*map(xp.concatenate, zip(*steps, strict=True)), binades])

    def face(dst: Values, *given: Values) -> Values:
        left, right, x, y, binades = alu.settled(given)
        terms = []
        for group in (range(GROUP), range(GROUP, FACE)):
            top, weights = matrix.alignment(alu, [left[k] + right[k] for k in group])
            weighted = [(x[k] * weight, y[k]) for k, weight in zip(group, weights, strict=True)]
            terms.append(matrix.lowered(alu, matrix.group_sum(alu, weighted), top, binades))
        return unit.accumulated(alu, dst, terms)

    return folded(alu, page, dst, [a, b])
