"""A running sum, product or extreme.

ttnn has a kernel for the first two, which combines whole pages along the first of four axes. For
the others, it is assumed that a triangular matrix scans each page, and that a carry is added.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Self

from tessella.chips._description import PAGE, Device
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._meaning import Fused, Meaning
from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._stored import Array
from tessella.core._tensor import Tensor, Tiles
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._rings import emptied, filled, ring
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.ops.transpose._op import Transpose
from tessella.sim._program import Program

_IN_TTNN = {"cumsum": "add", "cumprod": "mul"}


def ttnn_has(device: Device, name: str) -> bool:
    """Returns whether that scan is ttnn's kernel, which takes the array in its own order."""
    return device.family == "tensix" and name in _IN_TTNN


class Scan(StockOp, kw_only=True):
    kind = "scan"
    primitive_name = "cumulative"  # JAX has a `scan` of its own
    view: Annotated[tuple[int, ...], "view"] = ()
    """The shape in which ttnn is given the array, if the kernel is ttnn's."""
    axis: Annotated[int, "axis"] = 0
    """Its axis in that shape."""
    is_reversed: bool = False

    def backward(self, varied: Sequence[bool]) -> Op | None:
        return self if self.name == "cumsum" else None

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return one_shard_each(first_axes, tiles)

    def for_launch(self, meaning: Meaning, inputs: Sequence[Array]) -> Self:
        """StableHLO has a scan as a window, whose padding says its axis and its direction."""
        nodes = meaning.body.nodes if isinstance(meaning, Fused) and self._is_ttnns else ()
        window = next((node for node in nodes if node.name == "reduce_window"), None)
        if window is None or self.is_empty:
            return self
        shape, padding = window.inputs[0].shape, window.params["padding"]
        own = next(
            (axis for axis, sides in enumerate(padding) if any(sides)), shape.index(min(shape))
        )
        view, axis = _in_four_axes(shape, own)
        # A plan that moves the arrays stores them as the op sees them, so it sees ttnn's rows.
        rows = math.prod(view[:-1]), view[-1]
        x, y = (dataclasses.replace(each, shape=rows) for each in (*self.operands, self.result))
        is_reversed = bool(padding[own][1])
        return dataclasses.replace(
            self.relocated([x], [y]), view=view, axis=axis, is_reversed=is_reversed
        )

    @property
    def _is_ttnns(self) -> bool:
        return ttnn_has(self.device, self.name) and self.can_move

    @property
    def writes_its_operands_format(self) -> bool:
        return self._is_ttnns

    @property
    def working_format(self) -> str | None:
        """The elements of a block float would move to other blocks."""
        name = super().working_format
        return "bfloat16" if name in BLOCK_FLOATS else name

    def expanded(self) -> Sequence[Op]:
        """ttnn swaps its axis with the first, and back."""
        if not self.axis:
            return [self]
        order = tuple({0: self.axis, self.axis: 0}.get(axis, axis) for axis in range(4))
        swapped = tuple(self.view[axis] for axis in order)
        x, y = (_padded(each, self.view) for each in (self.operands[0], self.result))
        along = _padded(y.at(None), swapped)
        fields = {"name": "transpose", "permutation": order}
        return [
            self.launching(Transpose, operands=(x,), result=along, **fields),
            dataclasses.replace(self.relocated([along], [along]), view=swapped, axis=0),
            self.launching(Transpose, operands=(along,), result=y, **fields),
        ]

    @property
    def operations(self) -> list[str]:
        return ["sequential", "add"]

    def tensix(self) -> list[Program]:
        if self.view:
            return [_along_pages(self)]
        return [rows_program(self, [Sweep([("matmul", 2), ("add", 2), ("copy", 1)])])]


def _in_four_axes(shape: tuple[int, ...], axis: int) -> tuple[tuple[int, ...], int]:
    """Returns the shape and the axis for ttnn. The last axis stays, to keep the blocks."""
    before, length, after = math.prod(shape[:axis]), shape[axis], shape[axis + 1 :]
    if not after:
        return (1, 1, before, length), 3
    if len(after) == 1:
        return (before, 1, length, *after), 2
    matrix = math.prod(after[:-1]), after[-1]
    return ((length, 1, *matrix), 0) if before == 1 else ((before, length, *matrix), 1)


def _along_pages(op: Scan) -> Program:
    """A core follows one page along the first axis, and keeps the total so far in a buffer."""
    (x,), length = op.operands, op.view[0]
    pipe, out = ring("in", x.dtype, 4), ring("out", x.dtype, 4)
    work = pieces.passes(op, [(_IN_TTNN[op.name], 2), ("copy", 1)], 1)
    page = pieces.threads(
        pieces.read(pipe, x, 1),
        emptied([pipe], 1, filled([out], 1, work)),
        pieces.written(out, op.result, 1),
    )
    return pieces.dealt(op, x.pages // length, [pipe, out], pieces.looped(length, page))


def _padded(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Returns it in that shape, with each matrix padded to whole pages."""
    return dataclasses.replace(x, shape=shape, matrix_rows=shape[-2] if shape[-2] % PAGE else 0)
