"""Between a row for each token, with its heads side by side, and a matrix for each head."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor, Tiles, interleaved_l1
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.programs import _pieces as pieces
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.core.programs._rings import ring
from tessella.sim import _program as ir

_FACE_WIDTH = PAGE // 2


class Heads(StockOp, kw_only=True):
    """Its name is `create_heads` or `concat_heads`. All its arrays are [heads, tokens, width]."""

    kind, keeps_format = "heads", True
    sequences: Annotated[int, "sequences"] = 1
    """Among which the heads are divided. Each core takes a page row of tokens from one."""

    @classmethod
    def fusions(cls, found: Subject) -> Iterator[Match]:
        """A transpose of tokens and heads, beside the reshape that splits or joins the heads."""
        for node in found.named("transpose") if found.is_lowered else ():
            (x,), (y,), rank = node.inputs, node.outputs, len(node.outputs[0].shape)
            if node.params["permutation"] != (*range(rank - 3), rank - 2, rank - 3, rank - 1):
                continue
            before, after = x.producer, found.only_reader(y)
            if before and before.name == "reshape" and _joins(x, before.inputs[0]):
                yield cls._match("create_heads", y, Match(node, before.inputs, [before]), found)
            elif after and after.name == "reshape" and _joins(y, after.outputs[0]):
                yield cls._match("concat_heads", x, Match(after, [x], [node]), found)

    @classmethod
    def _match(cls, name: str, apart: Value, match: Match, found: Subject) -> Match:
        heads, tokens, width = apart.shape[-3:]
        count = apart.size // max(tokens * width, 1)
        tensor = Tensor((count, tokens, width), apart.dtype)
        fields = {"operands": (tensor,), "result": tensor, "sequences": count // max(heads, 1)}
        return dataclasses.replace(match, price=cls.open(found.device, name=name, **fields))

    @classmethod
    def around(
        cls, op: StockOp, name: str, operands: Sequence[Tensor], results: Sequence[Tensor], n: int
    ) -> list[Self]:
        """One launch for all of those arrays, if there are any. They hold `n` sequences."""
        if not operands:
            return []
        own = op.launching(cls, name=name, operands=(), result=results[0], sequences=n)
        return [own.relocated(operands, results)]

    def on_tiles(self, node: GraphNode, varying: Sequence[Value], tiles: Tiles) -> None:
        return None

    def tensix(self) -> list[ir.Program]:
        return [_by_rows(self) if self.result.shape[1] == 1 else _by_pages(self)]

    def ipu_spread(self) -> vertices.Spread:
        return vertices.spread_moved(self)


def _joins(apart: Value, joined: Value) -> bool:
    heads, width = apart.shape[-2:]
    return heads > 1 and joined.shape[-1:] == (heads * width,)


def _by_pages(op: Heads) -> ir.Program:
    """The reader and the writer wait for each page."""
    pipe, reader, writer = ring("pipe", op.dtype, 4), Code(), Code()
    for x, y in zip(op.operands, op.results, strict=True):
        pages = ceil_div(x.shape[0], op.sequences) * x.columns
        reader += [ir.Loop("page", pages, pieces.read(pipe, x, 1))]
        writer += [ir.Loop("page", pages, pieces.written(pipe, y, 1))]
    bands = op.sequences * ceil_div(op.result.shape[1], PAGE)
    return pieces.dealt(op, bands, [pipe], pieces.threads(reader, [], writer))


def _by_rows(op: Heads) -> ir.Program:
    """For one token of each sequence. Two threads fetch a core's rows, each from one face."""
    x, heads = op.operands[0], sum(each.shape[0] for each in op.operands)
    cores = min(op.sequences if op.name == "create_heads" else heads // op.sequences, op.cores)
    count = ceil_div(heads, cores) * x.columns
    read = pieces.burst("rows", x, count, _FACE_WIDTH * pieces.element_bytes(x))
    is_interleaved = x.home in (None, interleaved_l1(op.device))
    code: Code = [
        dataclasses.replace(read, kind="lookup") if is_interleaved else read,
        ir.Barrier(),
    ]
    pages = ceil_div(count, PAGE)
    stored = [] if op.result.home else [pieces.burst("result", op.result, pages, writes=True)]
    threads = pieces.threads(code, [], [*code, *stored, ir.Barrier()])
    return pieces.dealt(op, cores, [ir.Buffer("rows", x.dtype, pages)], threads)
