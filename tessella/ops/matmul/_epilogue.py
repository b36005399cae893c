"""What a matmul or a convolution takes over from the ops after it, under `values="chip"`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.core._stock import StockOp
from tessella.core.exact._chip import Chip, widened
from tessella.core.exact._products import ALU
from tessella.core.graph._algebra import behind, narrow_shape
from tessella.core.graph._casts import followers
from tessella.core.graph._graph import GraphNode, Match, Subject, Value
from tessella.core.graph._vocabulary import FUSED_ACTIVATIONS, RESHAPES

_SUMS, _SCALINGS = ("add", "add_any", "sub"), ("mul", "div")
_COMMUTATIVE = ("add", "add_any", "mul")


class Epilogue(Frozen):
    steps: tuple[tuple[str, int, tuple[int, ...]], ...] = ()
    """Each is an operation, with its operand's place and the shape that that is broadcast from."""
    views: tuple[tuple[bool, tuple[int, ...]], ...] = ()
    """Each is a permutation if its flag is set, and otherwise a shape."""

    def folded(
        self, chip: Chip, weights: jax.Array, operands: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array | None]:
        """The weights, whose last axis is the channels, and the bias, as the host loads them."""
        bias: Any = None
        for name, place, shape in self.steps:
            row = widened(operands[place][tuple(map(slice, shape))]).ravel()
            if name in _SCALINGS:
                row = row if name == "mul" else ALU.seal(1 / row)
                weights, bias = ALU.mul(weights, row), None if bias is None else ALU.mul(bias, row)
            else:
                row = -row if name == "sub" else row
                bias = row if bias is None else bias + row
        return chip.loaded(1, weights), None if bias is None else chip.loaded(2, bias)

    def viewed(self, y: jax.Array) -> jax.Array:
        for is_permutation, sizes in self.views:
            y = jnp.transpose(y, sizes) if is_permutation else y.reshape(sizes)
        return y


@dataclasses.dataclass(frozen=True)
class Chain:
    """A kernel, as it grows."""

    op: StockOp
    nodes: tuple[GraphNode, ...]
    inputs: tuple[Value, ...]
    stride: int | None
    """Between two channels of the last node's result. None once they are no longer one axis."""
    epilogue: Epilogue = Epilogue()  # noqa: RUF009

    def longest(self, found: Subject) -> Self:
        """It ends with arithmetic, or as it is."""
        chain = longest = self
        for node, y in followers(self.nodes[-1], found):
            if (grown := chain.with_node(node, y, found)) is None:
                break
            chain = grown
            longest = longest if node.name in RESHAPES else chain
        return longest

    def match(self, recipe: Any) -> Match:
        inner, last = list(self.nodes[:-1]), self.nodes[-1]
        return Match(last, list(self.inputs), inner, self.op, function=recipe)

    def with_node(self, node: GraphNode, y: Value, found: Subject) -> Self | None:
        grown = dataclasses.replace(self, nodes=(*self.nodes, node))
        if node.name in RESHAPES:
            return grown._with_view(node, y)
        price = getattr(node.params.get("op"), "price", None)
        if node.name == "cast":
            return grown
        if self.op.activation:
            return None
        if node.name == "elementwise" and price and price.name in FUSED_ACTIVATIONS:
            return dataclasses.replace(
                grown, op=dataclasses.replace(self.op, activation=price.name)
            )
        if node.name in (*_SUMS, *_SCALINGS) and (node.inputs[0] is y or node.name in _COMMUTATIVE):
            return grown._with_row(node, y, found)
        return None

    @property
    def _channels(self) -> int:
        return self.op.result.shape[-1]

    def _with_view(self, node: GraphNode, y: Value) -> Self | None:
        order, stride = tuple(node.params.get("permutation", ())), self.stride
        shape = node.outputs[0].shape
        if order:
            is_cut = y.shape[-1] != self.nodes[0].outputs[0].shape[-1]
            if node.origin.primitive.name != "transpose" or (
                is_cut and order[-1] != len(order) - 1
            ):
                return None
            places = [order.index(axis) for axis in self._channel_axes(y.shape)]
            is_whole = places and places == list(range(places[0], places[-1] + 1))
            stride = math.prod(shape[places[-1] + 1 :]) if is_whole else None
        views = *self.epilogue.views, (bool(order), order or shape)
        epilogue = dataclasses.replace(self.epilogue, views=views)
        return dataclasses.replace(self, stride=stride, epilogue=epilogue)

    def _channel_axes(self, shape: tuple[int, ...]) -> list[int]:
        """Empty unless some axes are the channels, and nothing else."""
        stride = self.stride or 0
        within = range(stride, stride * self._channels)
        axes = [i for i, n in enumerate(shape) if n > 1 and math.prod(shape[i + 1 :]) in within]
        is_aligned = axes and math.prod(shape[axes[-1] + 1 :]) == stride
        return axes if is_aligned and math.prod(shape[i] for i in axes) == self._channels else []

    def _with_row(self, node: GraphNode, y: Value, found: Subject) -> Self | None:
        """A scale is folded into weights, and a bias into one that is a weight too."""
        (other,) = (each for each in node.inputs if each is not y)
        shape, has_bias = narrow_shape(other), len(self.op.operands) > 2
        if [axis for axis, n in enumerate(shape) if n > 1] not in ([], self._channel_axes(y.shape)):
            return None
        is_loaded = other.is_weight or other.is_constant
        folds = is_loaded and (not has_bias or self.inputs[2].is_weight)
        if node.name in _SCALINGS and not (folds and self.inputs[1].is_weight):
            return None
        op, inputs, steps = self.op, [*self.inputs, other], list(self.epilogue.steps)
        place = len(self.inputs)
        if node.name in _SUMS and has_bias and not folds:
            return None
        if node.name in _SUMS and not has_bias:
            maker = None if is_loaded else behind(other, []).producer
            if maker and found.nodes.index(maker) > found.nodes.index(self.nodes[0]):
                return None
            op = op.relocated([*op.operands, other.tensor((1, self._channels))], op.results)
            inputs.insert(place := 2, inputs.pop())
            steps = [(name, earlier + 1, own) for name, earlier, own in steps]
        epilogue = dataclasses.replace(self.epilogue, steps=(*steps, (node.name, place, shape)))
        return dataclasses.replace(self, op=op, inputs=tuple(inputs), epilogue=epilogue)
