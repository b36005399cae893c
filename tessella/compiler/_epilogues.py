"""Lets a kernel take over the work of its neighbours: a bias, an activation, a change of axes."""

import collections
import dataclasses
import math
from typing import Any

from tessella.core._stock import StockOp
from tessella.core._tags import XLA
from tessella.core.graph._graph import GraphNode, Value, View
from tessella.core.graph._vocabulary import FUSED_ACTIVATIONS
from tessella.ops.attention._op import Attention
from tessella.ops.conv._op import Conv
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.matmul._op import Matmul

_BETWEEN_HEADS_AND_ATTENTION = ("elementwise", "rope", "norm")


class Epilogues:
    """Takes one body's nodes in order. A node that is taken over loses its op, and is a view."""

    def __init__(self, uses: collections.Counter[Value]) -> None:
        self._uses, self._nodes = uses, dict[GraphNode, int]()

    def take(self, node: GraphNode) -> None:
        self._nodes[node] = len(self._nodes)
        op = node.op
        if not isinstance(op, StockOp) or op.tiles or op.is_backward or len(node.outputs) > 1:
            return
        for x in node.inputs[: len(op.operands)]:
            maker, others = x.stored.producer, [each for each in node.inputs if each is not x]
            if maker is None or maker not in self._nodes or not self._is_handed_on(x, node):
                continue
            own = maker.op
            if isinstance(own, StockOp) and own.can_move and not (own.tiles or own.more_results):
                bound = maker.bound_as
                is_open = (bound or own).bits == XLA or bool(bound and bound is node.bound_as)
                grown = self._grown(maker, own, op, x, others, is_open=is_open)
                if grown:
                    maker.op = grown
                    self._drop(node, x)
                    return

    def _is_handed_on(self, x: Value, node: GraphNode) -> bool:
        """Whether the node alone reads x, whole and once, and makes an array as large."""
        sizes = {x.stored.size, math.prod(x.view.shape), node.outputs[0].size}
        reads = sum(each.stored is x.stored for each in node.inputs)
        return self._uses[x.stored] == reads == len(sizes) == 1 and not x.stored.is_placed

    def _grown(
        self,
        maker: GraphNode,
        own: StockOp,
        op: StockOp,
        x: Value,
        others: list[Value],
        *,
        is_open: bool,
    ) -> StockOp | None:
        """The maker's op, if it can do this one's work too.

        Args:
            is_open: if not, its values are the chip's and leave this node out. No bit may change.
        """
        if op.rearranges and own.contracts:
            return self._rearranged(maker, own, op, x, may_swap=is_open)
        if not isinstance(op, Elementwise) or op.activation:
            return None
        has_weights = isinstance(own, Matmul | Conv)
        if (
            op.name == "cast"
            and (own.contracts or own.kind == "reduce")
            and "float" in op.result.dtype
        ):
            return own
        if own.activation or own.is_backward or not (is_open or own.name == "add"):
            return None
        if op.name in FUSED_ACTIVATIONS and (
            has_weights or (own.name == "add" and op.name == "relu")
        ):
            return dataclasses.replace(own, activation=op.name)
        if len(others) != 1 or op.name not in ("add", "sub", "mul", "div"):
            return None
        (other,), scales = others, op.name in ("mul", "div")
        if op.name in ("sub", "div") and op.operands[0].size < x.size:
            return None
        if own.kind in ("reduce", "pool"):  # a mean
            return own if scales and other.stored.is_constant else None
        return self._with_affine(maker, own, other, scales) if has_weights else None

    def _rearranged(
        self, maker: GraphNode, own: StockOp, op: StockOp, x: Value, *, may_swap: bool
    ) -> StockOp | None:
        """A matmul of two activations makes its result's transpose by swapping them."""
        order = getattr(op, "permutation", ())
        if isinstance(own, Matmul) and order and order[-1] != len(order) - 1:
            if x.shape[-1] != x.stored.shape[-1]:  # it takes the product's rows apart
                return None
            a, b, *bias = maker.inputs
            is_free = not (bias or a.stored.is_weight or b.stored.is_weight or own.is_backward)
            if (
                is_free
                and may_swap
                and op.result.shape[-1] == own.shape[1]
                and own.operands[1].shape[0] == own.shape[0]
            ):
                maker.inputs, own = [b, a], own.transposed()
                maker.outputs[0].matrix = own.result
        return own

    def _with_affine(
        self, maker: GraphNode, own: StockOp, other: Value, scales: bool
    ) -> StockOp | None:
        """A scale is folded into weights, and a bias into one that is a weight too."""
        size, stored, channels = math.prod(other.view.shape), other.stored, own.result.shape[-1]
        is_loaded = stored.is_weight or stored.is_constant
        is_later = self._nodes.get(stored.producer, -1) > self._nodes[maker]  # type: ignore[arg-type]
        if size not in (1, channels) or is_later or own.name == "ragged_dot":
            return None
        if (
            size == own.result.size // channels > 1
            and other.view.shape[-1] == 1
            and isinstance(own, Matmul)
        ):
            return None  # one for each row of a square
        folds = is_loaded and all(each.stored.is_weight for each in maker.inputs[2:3])
        if scales:
            return own if folds and maker.inputs[1].stored.is_weight else None
        if len(own.operands) > 2:
            return own if folds else None
        maker.inputs = [*maker.inputs[:2], other]
        return own.relocated([*own.operands, other.tensor((1, channels))], own.results)

    def _drop(self, node: GraphNode, x: Value, *, is_made_for_it: bool = True) -> None:
        (result,), stored = node.outputs, x.stored
        self._uses[stored] += self._uses.pop(result, 0) - 1
        if is_made_for_it:
            stored.dtype, stored.location, stored.is_placed = (
                result.dtype,
                result.location,
                result.is_placed,
            )
        node.op, node.inputs, result.view = None, [], View(stored, result.shape)

    def finish(self) -> None:
        """Drops what only prepares a kernel's operands, and says where heads are made."""
        readers = collections.defaultdict[Value, list[GraphNode]](list)
        for node in reversed(self._nodes):
            op, (result, *_) = node.op, node.outputs
            read_by = [each.op for each in readers[result]]
            is_needless = isinstance(op, StockOp) and all(
                _spares(each, op, node) for each in read_by
            )
            if is_needless and not result.is_placed and len(read_by) == self._uses[result] > 0:
                readers[node.inputs[0].stored] += readers[result]
                self._drop(node, node.inputs[0], is_made_for_it=False)
            for stored in {each.stored for each in node.inputs}:
                readers[stored].append(node)
        for node in self._nodes:
            if isinstance(op := node.op, Attention) and op.can_move and not op.is_backward:
                node.op = dataclasses.replace(op, **_heads(node, op, readers[node.outputs[0]]))


def _spares(reader: Any, op: StockOp, node: GraphNode) -> bool:
    """Whether the reader can as well read the op's operand."""
    if op.tiles or not isinstance(reader, StockOp):
        return False
    if node.name == "slice":
        return isinstance(reader, Attention)
    if op.name == "cast":
        return reader.kind == "reduce" and "float" in op.dtype and "float" in op.result.dtype
    return op.rearranges and reader.contracts


def _heads(node: GraphNode, op: Attention, readers: list[GraphNode]) -> dict[str, Any]:
    """A projection has a token's heads side by side, and takes them so."""
    projections = [_projection(each) for each in node.inputs[:3]]
    joined = (each.op.operands[0] for each in readers if isinstance(each.op, Matmul))
    widths = [x.shape[-1] for x in joined]
    widths += [each.result.shape[-1] for each in projections[:1] if each]
    heads, _, width = op.q.shape
    own = math.gcd(heads, max(min(widths, default=0) // width, 1))
    splits = tuple(bool(each) and own > 1 for each in projections)
    fields = {"splits": splits, "sequences": heads // own} if own > 1 else {}
    is_shared = op.is_decode and node.inputs[1].stored is node.inputs[2].stored
    joins = own > 1 and any(isinstance(each.op, Matmul) for each in readers)
    return fields | {"joins": joins, "values_in_keys": is_shared and not any(splits)}


def _projection(value: Value) -> Matmul | None:
    while (node := value.stored.producer) and node.op and node.inputs:
        if isinstance(node.op, Matmul):
            return node.op
        if node.op.kind not in _BETWEEN_HEADS_AND_ATTENTION and node.name != "slice":
            break
        value = node.inputs[0]
    return None
