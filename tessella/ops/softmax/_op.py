"""Softmax: how JAX spells it, and its passes along a row."""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from tessella._integers import ceil_div
from tessella.core._stock import StockOp
from tessella.core._tensor import Tiles
from tessella.core.graph._graph import GraphNode, Match, Value
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.sim import _program as ir

_SWEEPS = [
    Sweep([("reduce", 1)], ["copy"]),
    Sweep([("add", 1), ("rough_exp", 1), ("reduce", 1)], ["reciprocal"]),
    Sweep([("mul", 1)], again=[("add", 1), ("rough_exp", 1)]),
]


class Softmax(StockOp):
    kind, computes, has_operand_shape = "softmax", ("softmax",), True

    @classmethod
    def fusions(cls, nodes: Sequence[GraphNode]) -> Iterable[Match]:
        return filter(None, (_match(node) for node in nodes if node.name == "div"))

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> Self | None:
        return super().on_tiles(node, varying, tiles) if len(self.shape) > 1 else None

    def tensix(self) -> list[ir.Program]:
        return [rows_program(self, _SWEEPS)]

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


def _match(divide: GraphNode) -> Match | None:
    inner: list[GraphNode] = []
    if not (exp := _made_by(divide.inputs[0], "exp", inner)):
        return None
    total = _made_by(divide.inputs[1], "reduce", inner)
    shift = _made_by(exp.inputs[0], "sub", inner)
    largest = shift and _made_by(shift.inputs[1], "reduce", inner)
    if not (total and shift and largest and _made_by(total.inputs[0], "exp", inner) is exp):
        return None
    x, last = shift.inputs[0], (len(divide.outputs[0].shape) - 1,)
    if total.params["axes"] == largest.params["axes"] == last and largest.inputs[0].view == x.view:
        return Match(divide, [x], list(set(inner)), "softmax")
    return None


def _made_by(value: Value, name: str, inner: list[GraphNode]) -> GraphNode | None:
    """The value's producer, through casts and a maximum with a constant, if it has that name."""
    while (node := value.stored.producer) and node.name != name:
        varying = [each for each in node.inputs if not each.stored.is_constant]
        is_floor = node.name == "maximum" and any(e.stored.scalar == -np.inf for e in node.inputs)
        if len(varying) != 1 or not (node.name == "cast" or is_floor):
            return None
        inner.append(node)
        (value,) = varying
    inner += [node] if node else []
    return node
