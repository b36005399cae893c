"""What is done to a graph, or asked of one, wherever it came from."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tessella.core.graph._graph import Graph, GraphNode, Match, Readers, Value

_CONTRACTIONS = ("conv_general_dilated", "convolution", "ragged_dot", "ragged_dot_general")


def inline(graph: Graph, same: dict[Value, Value] | None = None) -> Graph:
    """Has each node read its inputs from where they are made, across calls."""
    same = {} if same is None else same
    for node in graph.nodes:
        node.inputs = [same.get(each, each) for each in node.inputs]
        if node.name == "call":
            (callee,) = node.regions
            same.update(zip(callee.arguments, node.inputs, strict=True))
            same.update(zip(node.outputs, inline(callee, same).results, strict=True))
        else:
            node.regions = [inline(region, same) for region in node.regions]
    graph.results = [same.get(each, each) for each in graph.results]
    return graph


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


def fullest(graph: Graph, kept: set[Value], size: Callable[[Value], int]) -> list[Value]:
    """The temporaries that exist when they take the most room. Those that are `kept` are none."""
    last_read = {value.stored: i for i, node in enumerate(graph.nodes) for value in node.inputs}
    live: list[Value] = []
    most: list[Value] = []
    for i, node in enumerate(graph.nodes):
        live += [value for value in node.outputs if value not in kept]
        inside = (live + fullest(region, set(), size) for region in node.regions)
        most = max([most, list(live), *inside], key=lambda values: sum(map(size, values)))
        live = [value for value in live if last_read.get(value, i) > i]
    return most


def takes_one_layer(x: Value, after: tuple[int, ...]) -> bool:
    """As a scan over layers does."""
    return x.shape[1:] == after[1:] and after[:1] == (1,)


def deciding_inputs(node: GraphNode) -> list[Value]:
    """If these are weights, so are its results. A layer of a stack is one, whichever is taken."""
    is_layer = node.name == "dynamic_slice" and takes_one_layer(
        node.inputs[0], node.outputs[0].shape
    )
    return node.inputs[:1] if is_layer else node.inputs


def scaled_array(node: GraphNode) -> Value | None:
    """b, if the node is a scalar times b."""
    arrays = [each for each in node.inputs if math.prod(each.view.shape) != 1]
    return arrays[0] if node.name == "mul" and len(arrays) == 1 else None


def matrix_sizes(dot: GraphNode) -> tuple[int, int, int, int]:
    """The batch, M, K and N of a `dot_general`."""
    (contracted, _), (batched, _) = dot.params["dimension_numbers"]
    left, right = (each.shape for each in dot.inputs)
    k, batch = (math.prod(left[axis] for axis in axes) for axes in (contracted, batched))
    m, n = (math.prod(shape) // max(batch * k, 1) for shape in (left, right))
    return batch, m, k, n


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
