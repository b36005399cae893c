"""What is done to a graph, or asked of one, wherever it came from."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tessella.core.graph._graph import Graph, GraphNode, Match, Readers, Value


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


def by_last(matches: Iterable[Match]) -> Mapping[GraphNode, list[Match]]:
    found = collections.defaultdict(list)
    for match in matches:
        found[match.last].append(match)
    return found
