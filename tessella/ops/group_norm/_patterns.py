"""Finds each GroupNorm."""

from collections.abc import Iterator, Mapping
from typing import Any

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._patterns import arithmetic, description, fusion
from tessella.core._tensor import Tensor
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import subject
from tessella.core.graph._graph import Graph, Match, Subject
from tessella.ops.group_norm._channels import by_channels
from tessella.ops.group_norm._matches import group_norms
from tessella.ops.group_norm._op import GroupNorm
from tessella.ops.group_norm._values import MatchedGroupNorm


@fusion
def _group_norms(found: Subject) -> Iterator[Match]:
    """On Tensix, one that does not go by channels stays ordinary ops."""
    for each in group_norms(found):
        x, (y,) = each.x, each.last.outputs
        fields: dict[str, Any] = {"name": GroupNorm.kind, "eps": each.eps}
        if found.device.family != "tensix":
            shape = each.examples, x.size // (each.examples * x.shape[-1]), x.shape[-1]
            fields |= {"groups": each.groups, "operands": (Tensor(shape, x.dtype),)}
            price = GroupNorm.open(found.device, result=Tensor(shape, y.dtype), **fields)
            yield Match(each.last, [x], each.inner, price)
        elif own := by_channels(each):
            rows = (Tensor((1, p.size), p.dtype) for p in own.parameters.values())
            price = GroupNorm.open(
                found.device,
                operands=(Tensor(own.shape, x.dtype), *rows),
                result=Tensor(own.shape, y.dtype),
                groups=own.groups,
                channel_axis=own.channel_axis,
                parameters=tuple(own.parameters),
                **fields,
            )
            yield Match(each.last, [x, *own.parameters.values()], [*each.inner, *own.views], price)


@arithmetic(GroupNorm.kind)
def _recipe(op: Op, body: Body) -> Recipe | None:
    return MatchedGroupNorm(body) if isinstance(op, GroupNorm) and op.is_ttnns else None


@description(GroupNorm.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    norms = group_norms(subject(body.nodes, body.results, op.device, is_lowered=True))
    return next(
        ({"groups": each.groups, "eps": each.eps, "group": each.runs} for each in norms), {}
    )
