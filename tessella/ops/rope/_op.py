"""ttnn's rotary embeddings. The reader waits for each page of x and of the tables."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Annotated

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core.exact._binding import Unfused
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import behind
from tessella.core.graph._graph import Match, Subject
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.rope._matches import rotations
from tessella.sim import _program as ir


class Rope(StockOp, kw_only=True):
    """Of x and a table, which stands for both."""

    kind, keeps_format = "rope", True
    pairs_neighbours: Annotated[bool, "pairs_neighbours"] = True
    """Then a matmul swaps them. Otherwise the halves of a row pair up, and are read crosswise."""

    @classmethod
    def fusions(cls, found: Subject) -> Iterator[Match]:
        for each in rotations(found):
            inner = list(each.inner)
            table, x = behind(each.tables[0], inner), each.x.tensor()
            if len(x.shape) > 1 and x.shape[-1] == 2:  # it is seen as pairs
                x = dataclasses.replace(x, shape=(*x.shape[:-2], 2 * x.shape[-2]))
            fields = {"operands": (x, table.tensor()), "pairs_neighbours": each.pairs_neighbours}
            result = Tensor(x.shape, each.last.outputs[0].dtype)
            price = cls.open(found.device, name="rope", result=result, **fields)
            yield Match(each.last, [each.x, table], inner, price)

    def recipe(self, body: Body) -> Recipe:
        return Unfused(body)

    @property
    def rounds(self) -> bool:
        return True

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """The opposite rotation."""
        op = None if self.is_backward or any(varied[1:]) else self.differentiated(varied[:1])
        return op and op.relocated(op.operands[:1], op.results)

    @property
    def operations(self) -> list[str]:
        return ["copy", "mul", "mul", "add"]

    def tensix(self) -> list[ir.Program]:
        x, table, width = self.operands[0], self.operands[-1], self.result.columns
        swap = ("matmul", 1) if self.pairs_neighbours else ("mul", 2)
        work = [swap, ("mul", 2), ("mul", 2), ("add", 2)]
        if x.shard and x.home == self.result.home:
            at_once = width if self.pairs_neighbours else 1
            code: Code = (
                []
                if table.shard
                else [pieces.burst("tables", table, 2 * width, awaited=width), ir.Barrier()]
            )
            code += [
                ir.Loop("pages", math.prod(x.shard) // at_once, pieces.passes(self, work, at_once))
            ]
            cohort = pieces.cohort(self, list(x.shards), [], pieces.threads([], code, []))
            return [pieces.program(self, [cohort])]
        pipe, out = ring("in", x.dtype, 2), ring("out", self.result.dtype, 2)
        read = [x, table, table, *[x] * (not self.pairs_neighbours)]
        reads: Code = [s for each in read for s in (pieces.burst("x", each, 1), ir.Barrier())]
        compute = emptied([pipe], 1, filled([out], 1, pieces.passes(self, work, 1)))
        page = pieces.threads(
            filled([pipe], 1, reads), compute, pieces.written(out, self.result, 1)
        )
        return [pieces.dealt(self, x.bands, [pipe, out], pieces.looped(width, page))]
