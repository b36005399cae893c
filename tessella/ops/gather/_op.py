"""Rows by their indices: an embedding, its gradient, and a cache's update."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor, Tiles
from tessella.core.graph._algebra import VIEWS, arrays, behind, cone
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.graph._vocabulary import ELEMENTWISE
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.ops.elementwise._op import Elementwise
from tessella.sim import _program as ir

_WIDEST = 64
"""In pages. A wider row goes in parts."""
_ON_INDICES = (*VIEWS, *ELEMENTWISE, "reduce")


class Gather(StockOp, kw_only=True):
    """Its name is `gather`, `scatter` or `update_cache`, and its arrays are the rows that move."""

    kind, computes = "gather", ("gather", "scatter")
    computes_exactly = ("scatter-add", "scatter-sub", "scatter-mul")
    table: Annotated[tuple[int, ...], "table"] = ()
    """The shape of what a gather reads from, and so of its gradient."""
    sequences: Annotated[int, "sequences"] = 1
    """A core takes each one's updates."""

    @classmethod
    def select(cls, node: GraphNode, **fields: Any) -> StockOp | None:
        if node.name == "gather":
            (result,), table = node.outputs, node.inputs[0]
            rows = _rows(result, node.inputs[1])
            arrays = {"operands": (table.tensor(rows),), "result": result.tensor(rows)}
            return super().select(node, **arrays)
        target, indices, updates = node.inputs[:3]
        node.inputs[:3] = updates, target, indices
        if len(target.shape) > 3 and updates.size * max(target.shape[1:-1]) == target.size:
            return cls._update(node, updates, target)
        rows = _rows(updates, indices)
        arrays = {"operands": (updates.tensor(rows),), "result": node.outputs[0].tensor(rows)}
        blank = target.shape if target.view.shape != target.shape else ()
        return super().select(node, name="scatter", **arrays, in_place=not blank, table=blank)

    @classmethod
    def of_update(cls, node: GraphNode) -> StockOp | None:
        """For a `dynamic_update_slice`, if it changes only a few tokens of each sequence."""
        target, update = node.inputs[:2]
        sizes = zip(target.shape, update.shape, strict=True)
        cut = [(axis, new) for axis, (old, new) in enumerate(sizes) if old != new]
        if (
            len(target.shape) < 3
            or not cut
            or not 0 < cut[-1][0] < len(target.shape) - 1
            or cut[-1][1] >= PAGE
        ):
            return None
        node.inputs[:2] = update, target
        return cls._update(node, update, target)

    @classmethod
    def _update(cls, node: GraphNode, update: Value, target: Value) -> StockOp | None:
        rows = update.size // max(update.shape[-1], 1), update.shape[-1]
        sequences = update.shape[max(len(update.shape) - 4, 0)]
        arrays = {"operands": (update.tensor(rows),), "result": target.tensor(rows)}
        return super().select(
            node, name="update_cache", in_place=True, sequences=sequences, **arrays
        )

    @classmethod
    def fusions(cls, found: Subject) -> Iterator[Match]:
        """A lookup, with what JAX does about indices that are negative or out of range."""
        for node in (each for each in found.named("gather") if "op" not in each.params):
            (table, indices), (result,) = node.inputs, node.outputs
            ids = _source(indices)
            derived = _derived(ids, found)
            last = (
                after
                if (after := found.only_reader(result))
                and after.name == "select"
                and after.inputs[0] in derived
                else node
            )
            rows = _rows(result, indices)
            arrays = {"operands": (table.tensor(rows),), "result": result.tensor(rows)}
            price = cls.open(found.device, name="gather", table=table.shape, **arrays)
            yield Match(last, [table], cone(last, [ids], {*derived, result}), price)
            yield Match(node, [table], [], price)

    @classmethod
    def exact_match(cls, node: GraphNode, found: Subject) -> Match | None:
        op = cls.select(node)
        return Match(node, node.inputs, [], op and dataclasses.replace(op, name="scatter"))

    @property
    def rounds(self) -> bool:
        return self.name == "scatter" and super().rounds

    def backward(self, varied: Sequence[bool]) -> Op | None:
        return dataclasses.replace(self, name="scatter") if self.name == "gather" else None

    def expanded(self) -> Sequence[Op]:
        """A gradient starts as zeros."""
        if self.name != "scatter" or not self.table:
            return [self]
        whole = dataclasses.replace(self.result, shape=self.table)
        zero = Tensor((1,), whole.dtype)
        clear = self.launching(Elementwise, name="copy", operands=(zero,), result=whole)
        return [clear, dataclasses.replace(self, table=())]

    @property
    def published_kind(self) -> str:
        return super().published_kind and {"gather": "embedding"}.get(self.name, self.name)

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> None:
        return None

    def tensix(self) -> list[ir.Program]:
        return [_gathered(self) if self.name == "gather" else _scattered(self)]

    def ipu_spread(self) -> vertices.Spread:
        return vertices.spread_moved(self)


def _rows(moved: Value, indices: Value) -> tuple[int, int]:
    count = max(math.prod(indices.shape[:-1]), 1)
    return count, moved.size // count


def _source(indices: Value) -> Value:
    """The one array of integers that the indices are worked out from."""
    source = behind(indices, [], _ON_INDICES)
    if (node := source.producer) and node.name == "select":
        sources = {behind(each, [], _ON_INDICES) for each in arrays(node)}
        return sources.pop() if len(sources) == 1 else source
    return source


def _derived(ids: Value, found: Subject) -> set[Value]:
    known, pending = {ids}, list(found.readers[ids])
    while pending:
        node = pending.pop()
        if not node or node.name not in _ON_INDICES or "float" in node.outputs[0].dtype:
            continue
        if (
            all(x in known or behind(x, []).size == 1 for x in arrays(node))
            and node.outputs[0] not in known
        ):
            known.update(node.outputs)
            pending += found.readers[node.outputs[0]]
    return known


def _gathered(op: Gather) -> ir.Program:
    """A core takes 32 indices at a time, waits for each row, and makes pages of them."""
    table, y = op.operands[0], op.result
    parts = ceil_div(y.columns, _WIDEST)
    pages, size = ceil_div(y.columns, parts), ceil_div(pieces.row_bytes(y), parts)
    pipe, out = ring("rows", y.dtype, 2 * pages), ring("out", y.dtype, 2 * pages)
    indices = pieces.burst("indices", y.at(None), 1, 4 * PAGE)
    rows = pieces.burst("rows", table, min(y.shape[0], PAGE), size, awaited=1)
    band = pieces.threads(
        filled([pipe], pages, [indices, ir.Barrier(), rows, ir.Barrier()]),
        emptied([pipe], pages, filled([out], pages, [ir.Operate("tilize", pages, (), None)])),
        pieces.written(out, y, pages),
    )
    return pieces.dealt(op, y.bands * parts, [pipe, out], band)


def _scattered(op: Gather) -> ir.Program:
    """For each row, the pages that hold it are read, taken apart, changed and written back."""
    x, y = op.operands[0], op.result
    pages = min(y.columns, _WIDEST)
    count = y.shape[0] * ceil_div(y.columns, pages)
    cores = op.sequences if op.name == "update_cache" else ceil_div(count, PAGE)
    old, apart, changed, new = rings = [
        ring(name, y.dtype, pages) for name in ("old", "rows", "changed", "new")
    ]
    turn: Code = [ir.Configure(), ir.Operate("tilize", pages, (), None)]
    patch: Code = [pieces.burst("row", x, 1, pages * PAGE * pieces.element_bytes(x)), ir.Barrier()]
    row = pieces.threads(
        pieces.read(old, y, pages),
        [
            *emptied([old], pages, filled([apart], pages, turn)),
            *emptied([changed], pages, filled([new], pages, turn)),
        ],
        [*emptied([apart], pages, filled([changed], pages, patch)), *pieces.written(new, y, pages)],
    )
    code = pieces.looped(ceil_div(count, cores), row)
    code["reader"] = [
        pieces.burst("indices", y.at(None), 1, 4 * PAGE),
        ir.Barrier(),
        *code["reader"],
    ]
    return pieces.dealt(op, cores, rings, code)
