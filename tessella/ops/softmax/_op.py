"""Softmax and its derivative, as passes along a row."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

from tessella._integers import ceil_div
from tessella.core._op import Op
from tessella.core._stock import StockOp, one_shard_each
from tessella.core._tensor import Tiles
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.ops.mask._hidden_rows import clearing
from tessella.ops.softmax import _buffers
from tessella.ops.softmax._dataflow import SoftmaxValues
from tessella.sim import _program as ir

_LARGEST, _DIVIDE = Sweep([("reduce", 1)], ["copy"]), [("mul", 1)]
_BACKWARD = [Sweep([("mul", 2), ("reduce", 1)], ["copy"]), Sweep([("add", 1), ("mul", 2)])]


class Softmax(StockOp, kw_only=True):
    """It works along the last axis. Further operands are masks."""

    kind, has_operand_shape, keeps_sharding, shard_rank = "softmax", True, True, 1
    numeric_stable: Annotated[bool, "numeric_stable"] = True
    is_scaled: Annotated[bool, "is_scaled"] = False
    """Whether it has a scale. ttnn then takes a mask too, if only one of zeros."""
    clears_rows: bool = False
    """Whether its mask may hide a whole row, which a port then makes zeros."""

    def guards(self) -> Sequence[Op]:
        return clearing(self, self.operands[1]) if self.clears_rows else ()

    @property
    def has_mask(self) -> bool:
        return self.is_scaled or len(self.operands) > 1

    @property
    def writes_its_operands_format(self) -> bool:
        return self.device.family == "tensix" and not self.is_backward

    def buffer_bytes(self) -> int:
        is_ttnns = self.device.family == "tensix" and not (self.is_backward or self.is_empty)
        return _buffers.buffer_bytes(self) if is_ttnns else super().buffer_bytes()

    def config(self) -> dict[str, str]:
        is_ipu = self.device.family == "ipu"
        return {} if is_ipu else super().config() | {"compute_kernel_config": self.compute_config}

    def defaults(self) -> dict[str, Any]:
        is_wide = self.dtype == "float32"
        return super().defaults() | {"approximate": True, "fp32_accumulate": is_wide}

    @property
    def is_like_ttsims(self) -> bool:
        is_interleaved = not any(x.shard for x in self.operands)
        return self.device.family == "tensix" and is_interleaved and not self.is_backward

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """It reads the result, which is as large as the operand that stands for it."""
        op = None if self.is_backward else self.differentiated([any(varied)])
        op = op and dataclasses.replace(op, is_scaled=False)
        return op and op.relocated(op.operands[:2], op.results)

    def _sweeps(self) -> list[Sweep]:
        if self.is_backward:
            return _BACKWARD
        exp = [("rough_exp" if self.approximate else "exp", 1)]
        if self.numeric_stable:
            exp.insert(0, ("add", 1))
        sweeps = [Sweep([*exp, ("reduce", 1)], ["reciprocal"]), Sweep(_DIVIDE, again=exp)]
        return [_LARGEST, *sweeps] if self.numeric_stable else sweeps

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """It takes any order in which an axis as long as its rows is the last."""
        return self.can_move and shape[order[-1]] == self.shape[-1]

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return len(self.shape) > 1 and one_shard_each(first_axes, tiles)

    def tensix(self) -> list[ir.Program]:
        # A mask is added as it is read, unless it is one row, which a core keeps.
        full = sum(each.bands > 1 or each is self.operands[0] for each in self.operands)
        values = None if self.is_backward else SoftmaxValues(self)
        return [rows_program(self, self._sweeps(), full, values=values)]

    def ipu_shard(self) -> Code:
        return _ipu_rows(self.dtype, math.prod(self.shape[:-1]), self.shape[-1])

    def ipu_spread(self) -> vertices.SpreadWork:
        rows, width = math.prod(self.shape[:-1]), self.shape[-1]
        workers = min(rows, self.cores)
        size = vertices.bytes_of(self.operands[0], ceil_div(rows, workers) * width)
        code = vertices.exchange("x", size) + _ipu_rows(self.dtype, ceil_div(rows, workers), width)
        return vertices.SpreadWork(
            workers, size, code + vertices.exchange("result", size, writes=True)
        )


def _ipu_rows(dtype: str, rows: int, width: int) -> Code:
    row: Code = [
        ir.Operate(name, 1 if name == "statistic" else width, (dtype,), dtype)
        for name in ("row_sum", "statistic", "scalar", "exp", "row_sum", "statistic", "scalar")
    ]
    return repeat("row", rows, lambda _: row)
