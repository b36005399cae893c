"""Takes a gate before a bound norm, and adaLN's scale and shift after it, into its price."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tessella.core._tags import MODELLED
from tessella.core.graph._algebra import VIEWS, arrays, behind, narrow_shape
from tessella.core.graph._graph import GraphNode, Match, Subject, Value

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm

_ROLES = ("x", "residual", "gate", "gamma", "beta")


def modulated(node: GraphNode, op: Norm, found: Subject) -> Iterator[Match]:
    given, inner = dict(zip(op.roles, node.inputs, strict=True)), list[GraphNode]()
    shape, last, groups = node.inputs[0].shape, node, [op.group_axes]
    # The kernel reads as many rows of each parameter, so all are shared or none is.
    counts = {math.prod(shape[: op.group_axes]) for role in given if op.is_parameter(role)}

    def split(product: GraphNode | None, name: str) -> tuple[Value, Value] | None:
        """Its array of x's shape, and its row, which each example may have one of."""
        if product is None or product.name != name or len(arrays(product)) != 2:
            return None
        for whole, row in (product.inputs, product.inputs[::-1]):
            *leading, width = narrow_shape(row)
            own = max((i + 1 for i, size in enumerate(leading) if size > 1), default=0)
            count = math.prod(leading)
            is_alike = counts | {math.prod(shape[:own])} == {count}
            if whole.shape == shape and width == shape[-1] and own < len(shape) - 1 and is_alike:
                counts.add(count)
                groups.append(own)
                return whole, row
        return None

    for kept, gated in (("x", "residual"), ("residual", "x")):
        product = given[gated].producer if "residual" in given and "gate" not in given else None
        if product and found.only_reader(given[gated]) is node and (pair := split(product, "mul")):
            inner.append(product)
            given |= {"x": given[kept], "residual": pair[0], "gate": behind(pair[1], inner)}
    is_zero_centered = op.zero_centered_gamma
    for role, name in (("gamma", "mul"), ("beta", "add")):
        casts, after = list[GraphNode](), found.only_reader(last.outputs[-1])
        while after and after.name == "cast":
            casts, after = [*casts, after], found.only_reader(after.outputs[0])
        if role not in given and "beta" not in given and after and (pair := split(after, name)):
            inner += [last, *casts]
            last, row = after, behind(pair[1], inner)
            shift = row.producer
            if (
                role == "gamma"
                and shift
                and shift.name == "add"
                and 1 in (x.scalar for x in shift.inputs)
            ):
                row, is_zero_centered = behind(row, inner, (*VIEWS, "add")), True
            given[role] = row
    shown = node.outputs[:-1] if last is not node else []
    if inner and all(_comes_after(each, last, found) for h in shown for each in found.readers[h]):
        roles = [role for role in _ROLES if role in given]
        price = dataclasses.replace(
            op,
            inputs=tuple((role, given[role].dtype) for role in roles),
            outputs=(*op.outputs[:-1], ("y", last.outputs[-1].dtype)),
            group_axes=max(groups),
            bits=MODELLED,
            zero_centered_gamma=is_zero_centered,
        )
        yield Match(last, [given[role] for role in roles], inner, price.at(shape), shown)


def _comes_after(reader: GraphNode | None, last: GraphNode, found: Subject) -> bool:
    return reader is None or found.place(reader) > found.place(last)
