"""Finds a traced function's matmuls, convolutions and lookups, and what their operands are."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tessella.core.graph._flow import Flow
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._passes import deciding_inputs, is_contraction, kernel_of

Owner = int | str | None
"""An argument's position or keyword."""
CLOSED_OVER = None
"""The owner of the arrays that the function closes over."""


class Layer(NamedTuple):
    """A product of floats, of which one operand may be a matrix of weights."""

    node: GraphNode
    left: Value
    right: Value
    is_ordered: bool
    """Whether the op itself says that the right operand is the matrix, as a convolution does."""
    is_plain: bool
    """Whether it has no batch of matrices and no part in attention, as a dense layer has none."""

    def keeps_rows_of(self, operand: Value) -> bool:
        """Returns whether that operand can be the data: no layer sums over its first axis."""
        if self.is_ordered:
            return operand is self.left
        contracted = self.node.params["dimension_numbers"][0][operand is self.right]
        return 0 not in contracted or math.prod(operand.shape[1:]) == 1


class Layers:
    def __init__(self, graph: Graph, arguments: Mapping[Owner, Sequence[Value]]) -> None:
        """`arguments` has the graph's arguments, grouped as the caller passed them."""
        self.flow = flow = Flow(graph, deciding_inputs)
        stored = (node.outputs[0] for node in flow.nodes if node.name == "constant")
        closed_over = [x for x in (*graph.constants, *stored) if x.size != 1 and not x.is_constant]
        groups = {**arguments, CLOSED_OVER: closed_over}
        self._reach = {owner: flow.after(arrays) for owner, arrays in groups.items()}
        self.contractions = list(filter(is_contraction, flow.nodes))
        """All products in program order, with those of attention and those of integers."""
        self.lookups = [node for node in flow.nodes if _is_lookup(node)]
        products = list(filter(_is_product, self.contractions))
        self.products = list(filter(None, map(self._layer, products)))
        """Those that may have weights."""
        results = (node.outputs[0] for node in (*products, *self.lookups))
        self._activations = flow.after(each for each in results if len(self.owners(each)) > 1)

    def owners(self, value: Value) -> set[Owner]:
        """Returns the arguments that the value depends on."""
        return {owner for owner, reached in self._reach.items() if value in reached}

    def is_activation(self, value: Value) -> bool:
        """Returns whether it comes from a layer, in which two arguments met."""
        return value in self._activations

    def _layer(self, node: GraphNode) -> Layer | None:
        """Returns None for a batch of products on either side of a softmax."""
        left, right = node.inputs[:2]
        if node.name != "dot_general":
            return Layer(node, left, right, is_ordered=True, is_plain=True)
        scores, probabilities = self._around_softmaxes
        attends = node.outputs[0] in scores or not probabilities.isdisjoint(node.inputs)
        is_batched = bool(node.params["dimension_numbers"][1][0])
        if is_batched and attends:
            return None
        return Layer(node, left, right, is_ordered=False, is_plain=not (is_batched or attends))

    @functools.cached_property
    def _around_softmaxes(self) -> tuple[set[Value], set[Value]]:
        """What leads to an exponential that a product reads, and what is made of that."""

        def passes(node: GraphNode) -> bool:
            return not is_contraction(node)

        read = self.flow.before((x for node in self.contractions for x in node.inputs), passes)
        made = (node.outputs[0] for node in self.flow.nodes if node.name in ("exp", "exp2"))
        exponentials = read.intersection(made)
        return self.flow.before(exponentials, passes), self.flow.after(exponentials, passes)


def _is_product(node: GraphNode) -> bool:
    """Returns whether the contraction is of floats, and of a kind that may have weights."""
    may_have_weights = getattr(kernel_of(node), "has_weights", True)
    return may_have_weights and all("float" in x.dtype for x in node.inputs[:2])


def _is_lookup(node: GraphNode) -> bool:
    return node.name == "gather" and len(node.inputs) == 2 and "float" in node.inputs[0].dtype
