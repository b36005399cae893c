"""What a matmul or a convolution takes over from its followers: a bias, scales, an activation."""

import dataclasses
import math
from typing import Self

from tessella._frozen import Frozen
from tessella.core.graph._algebra import behind, narrow_shape
from tessella.core.graph._casts import followers
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._groups import ChannelRow, Group, permuted, reshaped
from tessella.core.graph._passes import kernel_of
from tessella.core.graph._vocabulary import COMMUTATIVE, FUSED_ACTIVATIONS, RESHAPES
from tessella.ops.elementwise._op import Elementwise

_SUMS, _SCALINGS = ("add", "add_any", "sub"), ("mul", "div")


def activation_in(node: GraphNode) -> str | None:
    """Returns the activation that the node is, if a kernel can end with it."""
    op = kernel_of(node)
    is_one = isinstance(op, Elementwise) and op.name in FUSED_ACTIVATIONS and op.can_move
    return op.name if is_one else None


class Epilogue(Frozen):
    """A product's group, as it grows. Its second input is the matrix."""

    group: Group
    stride: int | None
    """The distance between two channels of the group's result. None once they are not one axis."""
    is_batched: bool = False
    """Whether each member of a batch has its own matrix. ttnn then has no bias or activation."""

    def longest(self, found: Subject) -> Group:
        """Returns the group with all that it can take over. It does not end with a view."""
        chain = longest = self
        for node, y in followers(self.group.nodes[-1], found):
            if (grown := chain.with_node(node, y, found)) is None:
                break
            chain = grown
            longest = longest if node.name in RESHAPES else chain
        return longest.group

    def with_node(self, node: GraphNode, y: Value, found: Subject) -> Self | None:
        """Returns it with a node that reads its result y, or None if it cannot do that work."""
        grown = self._changed(nodes=(*self.group.nodes, node))
        if node.name in RESHAPES:
            return grown._with_view(node, y)
        if node.name == "cast":
            return grown
        if self.group.params["activation"] or (self.is_batched and found.device.family == "tensix"):
            return None
        if activation := activation_in(node):
            return grown._changed(params={**self.group.params, "activation": activation})
        if node.name in (*_SUMS, *_SCALINGS) and (node.inputs[0] is y or node.name in COMMUTATIVE):
            return grown._with_row(node, y, found)
        return None

    def _changed(self, **fields: object) -> Self:
        return dataclasses.replace(self, group=dataclasses.replace(self.group, **fields))  # type: ignore[arg-type]

    def _with_view(self, node: GraphNode, y: Value) -> Self | None:
        order, stride = tuple(node.params.get("permutation", ())), self.stride
        shape = node.outputs[0].shape
        if order:
            is_cut = y.shape[-1] != self.group.nodes[0].outputs[0].shape[-1]
            if permuted(order).shape_after(y.shape) != shape or (
                is_cut and order[-1] != len(order) - 1
            ):
                return None
            places = [order.index(axis) for axis in self._channel_axes(y.shape)]
            is_whole = places and places == list(range(places[0], places[-1] + 1))
            stride = math.prod(shape[places[-1] + 1 :]) if is_whole else None
        after = *self.group.after, permuted(order) if order else reshaped(shape)
        return dataclasses.replace(self._changed(after=after), stride=stride)

    def _channel_axes(self, shape: tuple[int, ...]) -> list[int]:
        """Returns the axes that are the channels and nothing else, if there are any."""
        stride, channels = self.stride or 0, self.group.shape[-1]
        within = range(stride, stride * channels)
        axes = [i for i, n in enumerate(shape) if n > 1 and math.prod(shape[i + 1 :]) in within]
        is_aligned = axes and math.prod(shape[axes[-1] + 1 :]) == stride
        return axes if is_aligned and math.prod(shape[i] for i in axes) == channels else []

    def _with_row(self, node: GraphNode, y: Value, found: Subject) -> Self | None:
        """A scale is folded into weights, and a second bias into one that is a weight too."""
        (other,), group = (each for each in node.inputs if each is not y), self.group
        shape = narrow_shape(other)
        if [axis for axis, n in enumerate(shape) if n > 1] not in ([], self._channel_axes(y.shape)):
            return None
        is_loaded = other.is_weight or other.is_constant
        folds = is_loaded and (group.bias is None or group.bias.is_weight)
        if node.name in _SCALINGS:
            can_take = folds and group.inputs[1].is_weight
        elif group.bias is not None:
            can_take = folds
        else:  # the bias must exist when the kernel starts
            maker = None if is_loaded else behind(other, []).producer
            can_take = maker is None or found.place(maker) < found.place(group.nodes[0])
        row = ChannelRow("add" if node.name == "add_any" else node.name, shape)
        grown = self._changed(inputs=(*group.inputs, other), rows=(*group.rows, row))
        return grown if can_take else None
