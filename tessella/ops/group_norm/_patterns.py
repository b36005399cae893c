"""Finds each GroupNorm."""

from collections.abc import Iterator, Mapping

from tessella.core._op import Op
from tessella.core._patterns import description, fusion
from tessella.core._tensor import Tensor
from tessella.core.graph._algebra import subject
from tessella.core.graph._graph import Graph, Match, Subject
from tessella.ops.group_norm._matches import group_norms
from tessella.ops.group_norm._op import GroupNorm


@fusion
def _group_norms(found: Subject) -> Iterator[Match]:
    for each in group_norms(found):
        x, examples = each.x, each.examples
        shape = examples, x.size // (examples * x.shape[-1]), x.shape[-1]
        operand, result = (Tensor(shape, array.dtype) for array in (x, *each.last.outputs))
        fields = {"groups": each.groups, "operands": (operand,), "result": result}
        price = GroupNorm.open(found.device, name=GroupNorm.kind, **fields)
        yield Match(each.last, [x], each.inner, price)


@description(GroupNorm.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    norms = group_norms(subject(body.nodes, body.results, op.device, is_lowered=True))
    return next(
        ({"groups": each.groups, "eps": each.eps, "group": each.runs} for each in norms), {}
    )
