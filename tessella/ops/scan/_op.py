"""A running sum, product or extreme. A triangular matrix scans each page, and a carry is added."""

from collections.abc import Iterator, Sequence

from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core.graph._graph import Match, Subject
from tessella.core.programs._row_passes import Sweep, rows_program
from tessella.sim._program import Program


class Scan(StockOp):
    kind = "scan"
    primitive_name = "cumulative"  # JAX has a `scan` of its own

    @classmethod
    def fusions(cls, found: Subject) -> Iterator[Match]:
        for node in found.named("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
            (x,), length = node.inputs, node.inputs[0].shape[node.params["axis"]]
            rows = x.tensor((x.size // max(length, 1), length))
            price = cls.open(found.device, name=node.name, operands=(rows,), result=rows)
            yield Match(node, [x], [], price)

    def backward(self, varied: Sequence[bool]) -> Op | None:
        return self if self.name == "cumsum" else None

    @property
    def operations(self) -> list[str]:
        return ["sequential", "add"]

    def tensix(self) -> list[Program]:
        return [rows_program(self, [Sweep([("matmul", 2), ("add", 2), ("copy", 1)])])]
