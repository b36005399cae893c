"""A product of [batch, M, K] by [batch or 1, K, N]."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.core._stock import StockOp
from tessella.core._tensor import Tiles
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._passes import matrix_sizes
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._vertices import AMP, Spread, bytes_of, exchange
from tessella.ops.matmul._tensix import dram_sharded_program, multicast_program
from tessella.sim import _program as ir


class Matmul(StockOp, kw_only=True):
    kind, computes = "matmul", ("dot_general",)
    multicasts: Annotated[bool, "multicasts"] = False
    """Whether it takes the multicast kernel although its weights are sharded in DRAM."""
    dram_readers: Annotated[int, "dram_readers"] = 1
    """The cores that share each bank of DRAM-sharded weights."""

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> Self:
        """The axes are taken to be in the order that the kernel needs."""
        (a, b), (batch, m, k, n) = node.inputs, matrix_sizes(node)
        operands = a.tensor((batch, m, k)), b.tensor((batch, k, n))
        result = node.outputs[0].tensor((batch, m, n))
        return super().select(node, name="matmul", operands=operands, result=result)

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> Self | None:
        _, (left, right) = node.params["dimension_numbers"]
        return self.for_shards(tiles) if left[:1] == right[:1] == (0,) else None

    @property
    def shape(self) -> tuple[int, ...]:
        """[batch, M, K, N]."""
        return (*self.operands[0].shape, self.result.shape[-1])

    def tensix(self) -> list[ir.Program]:
        if self.operands[1].in_banks and not self.multicasts:
            return [dram_sharded_program(self, self.dram_readers)]
        return [multicast_program(self)]

    def ipu_shard(self) -> Code:
        return _products(self, *self.shape)

    def ipu_spread(self) -> Spread:
        return _spread(self)


_MOST_PANEL_BYTES = 64 * 1024


def _products(op: StockOp, *sizes: int) -> Code:
    dtype = op.operands[0].dtype
    return vertices.products(dtype, "float32" if op.fp32_accumulate else dtype, *sizes)


def _spread(op: StockOp) -> Spread:
    """Each tile makes a block of the result, from panels of A and B that it fetches in turn."""
    (a, b), (batch, m, k, n), tiles = op.operands, op.shape, op.cores
    batch, m = (batch, m) if b.shape[0] > 1 else (1, batch * m)
    teams = min(batch, tiles)

    def block(columns: int) -> tuple[int, int]:
        rows = min(m, tiles // teams // columns)
        return ceil_div(m, rows), ceil_div(ceil_div(n, AMP), columns) * AMP

    own_m, own_n = min(map(block, range(1, min(ceil_div(n, AMP), tiles // teams) + 1)), key=sum)
    column_bytes = bytes_of(a, own_m) + bytes_of(b, own_n)
    depth = min(k, max(_MOST_PANEL_BYTES // column_bytes // AMP, 1) * AMP)
    panel = exchange("panels", depth * column_bytes) + _products(op, 1, own_m, depth, own_n)
    size = bytes_of(op.result, own_m * own_n)
    each = [ir.Loop("panel", ceil_div(k, depth), panel), *exchange("result", size, writes=True)]
    workers = teams * ceil_div(m, own_m) * ceil_div(n, own_n)
    code: Code = [ir.Loop("matrix", ceil_div(batch, teams), each)]
    return Spread(workers, depth * column_bytes + size, code)
