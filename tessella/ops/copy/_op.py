"""A copy reads as much as it writes, and an update is made in place."""

from collections.abc import Sequence
from typing import Any, Self

from tessella.core._stock import StockOp
from tessella.core._tensor import Tiles
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import COPIES
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._streams import elementwise_program
from tessella.sim._program import Program


class Copy(StockOp):
    kind, computes, keeps_format = "copy", ("gather", *COPIES), True

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> Self:
        is_update, (result,) = node.name == "dynamic_update_slice", node.outputs
        source = node.inputs[is_update]
        shape = (source if is_update else result).view.shape
        name = "gather" if node.name == "gather" else "copy"
        operands = (source.tensor(shape),)
        return super().select(node, name=name, operands=operands, result=result.tensor(shape))

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> None:
        return None

    def tensix(self) -> list[Program]:
        return [elementwise_program(self)]

    def ipu_spread(self) -> vertices.Spread:
        return vertices.spread_moved(self)
