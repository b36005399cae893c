"""Softmax and its derivative, as passes along a row."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor, Tiles
from tessella.core.exact._binding import Unfused
from tessella.core.exact._chip import Recipe
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.graph._vocabulary import RETURNED
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.ops.softmax._matches import exponentials, softmaxes
from tessella.ops.softmax._values import Matched, plain_softmax
from tessella.sim import _program as ir

_WIDEST_COMPARED = 128
_LARGEST, _DIVIDE = Sweep([("reduce", 1)], ["copy"]), [("mul", 1)]
_BACKWARD = [Sweep([("mul", 2), ("reduce", 1)], ["copy"]), Sweep([("add", 1), ("mul", 2)])]


class Softmax(StockOp, kw_only=True):
    """Over the last axis. Further operands are masks."""

    kind, has_operand_shape = "softmax", True
    numeric_stable: Annotated[bool, "numeric_stable"] = True

    @classmethod
    def fusions(cls, found: Subject) -> Iterator[Match]:
        for each in (s for exp in exponentials(found) for s in softmaxes(found, exp)):
            x, axis, masks, (y,) = each.x, each.axis, each.others, each.last.outputs
            if y.shape != x.shape and each.last.name != RETURNED:  # a transpose has a price
                continue
            shape = (*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis])
            operands = (Tensor(shape, x.dtype), *(Tensor(m.shape, "bfloat16") for m in masks))
            result = Tensor(shape, y.dtype)
            price = cls.open(found.device, name="softmax", operands=operands, result=result)
            yield Match(each.last, [x, *masks], each.inner, price)

    def defaults(self) -> dict[str, Any]:
        is_wide = self.dtype == "float32"
        return super().defaults() | {"approximate": True, "fp32_accumulate": is_wide}

    def recipe(self, body: Body) -> Recipe:
        return Matched(body) if not self.is_backward and plain_softmax(body) else Unfused(body)

    @property
    def is_like_ttsims(self) -> bool:
        is_plain = len(self.operands) == 1 and not self.operands[0].shard
        width = self.shape[-1]
        return self.is_bfloat16 and is_plain and width <= _WIDEST_COMPARED and not width % PAGE

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """It reads the result, which is as large as the operand that stands for it."""
        op = None if self.is_backward else self.differentiated([any(varied)])
        return op and op.relocated(op.operands[:2], op.results)

    def _sweeps(self) -> list[Sweep]:
        if self.is_backward:
            return _BACKWARD
        exp = [*[("add", 1)] * self.numeric_stable, ("rough_exp" if self.approximate else "exp", 1)]
        total = Sweep([*exp, ("reduce", 1)], ["reciprocal"])
        return [*[_LARGEST] * self.numeric_stable, total, Sweep(_DIVIDE, again=exp)]

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> Self | None:
        return super().on_tiles(node, varying, tiles) if len(self.shape) > 1 else None

    def tensix(self) -> list[ir.Program]:
        # A mask is added as it is read, unless it is one row, which a core keeps.
        full = sum(each.bands > 1 or each is self.operands[0] for each in self.operands)
        return [rows_program(self, self._sweeps(), full)]

    def ipu_shard(self) -> Code:
        return _ipu_rows(self.dtype, math.prod(self.shape[:-1]), self.shape[-1])

    def ipu_spread(self) -> vertices.Spread:
        rows, width = math.prod(self.shape[:-1]), self.shape[-1]
        workers = min(rows, self.cores)
        size = vertices.bytes_of(self.operands[0], ceil_div(rows, workers) * width)
        code = vertices.exchange("x", size) + _ipu_rows(self.dtype, ceil_div(rows, workers), width)
        return vertices.Spread(workers, size, code + vertices.exchange("result", size, writes=True))


def _ipu_rows(dtype: str, rows: int, width: int) -> Code:
    row: Code = [
        ir.Operate(name, 1 if name == "statistic" else width, (dtype,), dtype)
        for name in ("row_sum", "statistic", "scalar", "exp", "row_sum", "statistic", "scalar")
    ]
    return repeat("row", rows, lambda _: row)
