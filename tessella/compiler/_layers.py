"""Finds a traced function's matmuls, convolutions and lookups, and what their operands are."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tessella.core._priced import Priced
from tessella.core._stock import StockOp
from tessella.core.exact._exact import Exact
from tessella.core.graph._flow import Flow
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._passes import deciding_inputs, matrix_sizes

Owner = int | str | None
"""An argument's position or keyword."""
CLOSED_OVER = None
"""The owner of the arrays that the function closes over."""

_CONTRACTIONS = ("conv_general_dilated", "convolution", "ragged_dot", "ragged_dot_general")


class Layer(NamedTuple):
    """A product of floats, of which one operand may be a matrix of weights."""

    node: GraphNode
    left: Value
    right: Value
    is_ordered: bool
    """Whether the op itself says that the right operand is the matrix, as a convolution does."""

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
        closed_over = [x for x in (*graph.constants, *stored) if x.size > 1 and not x.is_constant]
        self._starts = {*graph.arguments, *closed_over}
        groups = {**arguments, CLOSED_OVER: closed_over}
        self._reach = {owner: flow.after(arrays) for owner, arrays in groups.items()}
        self.contractions = [node for node in flow.nodes if _contracts(node)]
        """All products in program order, with those of attention and those of integers."""
        self.lookups = [node for node in flow.nodes if _is_lookup(node)]
        products = list(filter(_is_product, self.contractions))
        self.products = [
            Layer(node, node.inputs[0], node.inputs[1], node.name != "dot_general")
            for node in products
            if not self._is_of_attention(node)
        ]
        """Those that may have weights."""
        results = (node.outputs[0] for node in (*products, *self.lookups))
        self._activations = flow.after(each for each in results if len(self.owners(each)) > 1)

    def owners(self, value: Value) -> set[Owner]:
        """Returns the arguments that the value depends on."""
        return {owner for owner, reached in self._reach.items() if value in reached}

    def is_activation(self, value: Value) -> bool:
        """Returns whether it comes from a layer, in which two arguments met."""
        return value in self._activations

    def sources(self, *operands: Value) -> set[Value]:
        """Returns the function's arguments and closed-over arrays that these are made from."""
        return {x for x in self.flow.before(operands) & self._starts if x.size > 1}

    def _is_of_attention(self, node: GraphNode) -> bool:
        """Returns whether it is a batch of products on either side of a softmax."""
        if node.name != "dot_general" or not node.params["dimension_numbers"][1][0]:
            return False
        scores, probabilities = self._around_exponentials
        return node.outputs[0] in scores or not probabilities.isdisjoint(node.inputs)

    @functools.cached_property
    def _around_exponentials(self) -> tuple[set[Value], set[Value]]:
        exponentials = [n.outputs[0] for n in self.flow.nodes if n.name in ("exp", "exp2")]

        def passes(node: GraphNode) -> bool:
            return not _is_product(node)

        return self.flow.before(exponentials, passes), self.flow.after(exponentials, passes)


def _is_product(node: GraphNode) -> bool:
    kernel = _kernel_of(node)
    may_have_weights = _contracts(node) and (kernel is None or kernel.has_weights)
    return may_have_weights and all("float" in x.dtype for x in node.inputs[:2])


def _contracts(node: GraphNode) -> bool:
    if node.name == "dot_general":
        if not all(isinstance(size, int) for x in node.inputs for size in x.shape):
            return True
        _, m, k, n = matrix_sizes(node)
        return k > 1 and m * n > 1
    kernel = _kernel_of(node)
    return kernel.contracts if kernel else node.name in _CONTRACTIONS


def _kernel_of(node: GraphNode) -> StockOp | None:
    """Returns the vendor's kernel that the node has been bound to already, if any."""
    bound = node.params.get("tag") or node.params.get("op")
    if isinstance(bound, Exact):
        bound = bound.kernel and bound.kernel.op
    kernel = bound.price if isinstance(bound, Priced) else bound
    return kernel if isinstance(kernel, StockOp) and not kernel.is_backward else None


def _is_lookup(node: GraphNode) -> bool:
    return node.name == "gather" and len(node.inputs) == 2 and "float" in node.inputs[0].dtype
