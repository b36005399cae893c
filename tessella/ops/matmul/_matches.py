"""Which operand of a `dot_general` is which, and what its kernel takes over."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from tessella.core._stock import StockOp
from tessella.core.graph._casts import followers
from tessella.core.graph._graph import GraphNode, Match, Subject
from tessella.core.graph._vocabulary import RESHAPES
from tessella.ops.matmul._epilogue import Chain
from tessella.ops.matmul._values import Contraction, Termwise

if TYPE_CHECKING:
    from tessella.ops.matmul._op import Matmul


def contraction(node: GraphNode, op: Matmul, found: Subject) -> Match:
    """The node's inputs are in the op's order."""
    is_swapped = node.inputs[0].origin is not node.origin.invars[0]
    chain = Chain(op, (node,), tuple(node.inputs), op.shape[1] if is_swapped else 1)
    if turned := _turned(chain, op, found):
        chain, is_swapped = turned, True
    chain = chain.longest(found)
    return chain.match(Contraction(_numbers(node), is_swapped, chain.epilogue))


def termwise(node: GraphNode, op: StockOp) -> Match:
    return Match(node, node.inputs, [], op, function=Termwise(_numbers(node)))


def _numbers(node: GraphNode) -> Any:
    return tuple(tuple(map(tuple, each)) for each in node.params["dimension_numbers"])


def _turned(plain: Chain, op: Matmul, found: Subject) -> Chain | None:
    """A product of two activations makes its result's transpose by swapping them."""
    if any(each.is_weight for each in plain.inputs):
        return None
    swapped = {"op": op.transposed(), "inputs": plain.inputs[::-1], "stride": op.shape[3]}
    chain = dataclasses.replace(plain, **swapped)  # type: ignore[arg-type]
    for node, y in followers(plain.nodes[0], found):
        grown = chain.with_node(node, y, found) if node.name in (*RESHAPES, "cast") else None
        if grown is None:
            return None
        chain, order = grown, node.params.get("permutation", ())
        if order and order[-1] != len(order) - 1:
            return chain if node.outputs[0].shape[-1] == op.shape[1] else None
    return None
