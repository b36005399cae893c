"""What is done to a graph, or asked of one, wherever it came from."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tessella.core.graph._graph import GraphNode, Match, Readers, Value
from tessella.core.graph._vocabulary import COMMUTATIVE

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "power": 1}
_CONTRACTIONS = ("conv_general_dilated", "convolution", "ragged_dot", "ragged_dot_general")


def live_nodes(nodes: Iterable[GraphNode], results: Iterable[Value]) -> list[GraphNode]:
    """Those that the results depend on."""
    needed, live = set(results), []
    for node in reversed(list(nodes)):
        if needed.intersection(node.outputs):
            needed.update(node.reads())
            live.append(node)
    return live[::-1]


def readers_of(nodes: Iterable[GraphNode], results: Sequence[Value]) -> Readers:
    readers: Readers = collections.defaultdict(list)
    for reader, values in (*((node, node.reads()) for node in nodes), (None, results)):
        for value in values:
            readers[value].append(reader)
    return readers


def takes_one_layer(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Returns whether a slice takes one layer of a stack, as a scan over layers does."""
    return before[1:] == after[1:] and after[:1] == (1,)


def deciding_inputs(node: GraphNode) -> list[Value]:
    """If these are weights, so are its results. A layer of a stack is one, whichever is taken."""
    is_layer = node.name == "dynamic_slice" and takes_one_layer(
        node.inputs[0].shape, node.outputs[0].shape
    )
    return node.inputs[:1] if is_layer else node.inputs


def matrix_sizes(dot: GraphNode) -> tuple[int, int, int, int]:
    """Returns the batch, M, K and N of a `dot_general`."""
    return product_sizes(dot.params["dimension_numbers"], *(x.shape for x in dot.inputs))


def product_sizes(
    dimension_numbers: Any, left: Sequence[int], right: Sequence[int]
) -> tuple[int, int, int, int]:
    """Returns the batch, M, K and N of a `dot_general` of arrays with those shapes."""
    (contracted, _), (batched, _) = dimension_numbers
    k, batch = (math.prod(left[axis] for axis in axes) for axes in (contracted, batched))
    m, n = (math.prod(shape) // max(batch * k, 1) for shape in (left, right))
    return batch, m, k, n


def only_drops_axes(node: GraphNode) -> bool:
    """Returns whether it reduces over a batch of one, as the gradient of a broadcast may.

    A port launches a sum along rows, however short they are.
    """
    if node.name != "reduce" or len(node.outputs) > 1 or "by" not in node.params:
        return False
    shape = node.inputs[0].shape
    return all(shape[axis] == 1 and axis < len(shape) - 1 for axis in node.params["axes"])


def repeated_operand(node: GraphNode) -> Value | None:
    """Returns x if the node gives it again, as `x * 1` and `where(True, x, y)` do."""
    x = None
    if node.name == "select" and len(node.inputs) == 3 and node.inputs[0].dtype == "bool":
        condition, a, b = node.inputs
        x = None if condition.scalar is None else a if condition.scalar else b
    elif len(node.inputs) == 2 and node.name in _NEUTRAL:
        (a, b), neutral = node.inputs, _NEUTRAL[node.name]
        if b.scalar == neutral:
            x = a
        elif a.scalar == neutral and node.name in COMMUTATIVE:
            x = b
    return x if x and all((x.shape, x.dtype) == (y.shape, y.dtype) for y in node.outputs) else None


def kernel_of(node: GraphNode) -> Any:
    """Returns the op that the node has been bound to already, or None if it is an ordinary one."""
    bound = node.params.get("tag") or node.params.get("op")
    bound = getattr(bound, "priced", None) or bound
    return getattr(bound, "price", bound)


def is_contraction(node: GraphNode) -> bool:
    """Returns whether it is a matmul, a convolution or attention. An outer product is none."""
    if kernel := kernel_of(node):
        return bool(getattr(kernel, "contracts", False) and not kernel.is_backward)
    if node.name != "dot_general":
        return node.name in _CONTRACTIONS
    if not all(isinstance(size, int) for x in node.inputs for size in x.shape):
        return True
    _, m, k, n = matrix_sizes(node)
    return k > 1 and m * n > 1


def rests_on_a_guess(node: GraphNode) -> bool:
    """Returns whether it is a product of guessed weights, which is never taken to be loaded."""
    return any(x.is_guessed for x in node.inputs) and is_contraction(node)


def by_last(matches: Iterable[Match]) -> Mapping[GraphNode, list[Match]]:
    found = collections.defaultdict(list)
    for match in matches:
        found[match.last].append(match)
    return found
