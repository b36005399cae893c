"""The graph of one shard, as passes over tile memory."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._passes import live_nodes, matrix_sizes, readers_of
from tessella.core.graph._vocabulary import COPIES, ELEMENTWISE
from tessella.errors import ClockError
from tessella.ops.tile_map._programs import Pass

_VIEWS = (
    *("reshape", "squeeze", "stop_gradient", "bitcast_convert_type", "pvary", "name"),
    *("random_wrap", "random_unwrap", "device_put", "stage"),
)
_FLOW = ("scan", "while", "cond")
_THREEFRY_OPERATIONS = 115
"""For two words: 20 rounds of an add, a rotation in three steps and an xor, and the key's adds."""
_STEPS = {"cumulative": 3, "argument": 4, "index": 8, "comparison": 8}
"""Assumed, for each element of work that is done in order."""


class ShardWork(NamedTuple):
    graph: Graph
    views: dict[Value, Value]
    """The array in whose memory each view is."""

    def stored(self, value: Value) -> Value:
        return self.views.get(value, value)

    def is_scalar(self, value: Value) -> bool:
        return self.stored(value).size == 1


def work_of(graph: Graph, views: dict[Value, Value] | None = None) -> ShardWork:
    """Returns a graph's live nodes, less its views, and with each a + s * b as one."""
    work = ShardWork(Graph(graph.arguments, [], graph.results), {} if views is None else views)
    nodes = live_nodes(graph.nodes, graph.results)
    readers = readers_of(nodes, graph.results)
    for node in nodes:
        name, result, users = node.name, node.outputs[0], readers[node.outputs[0]]
        stays_narrow = all(
            u and (u.name in ELEMENTWISE or u.name == "broadcast_in_dim") for u in users
        )
        same_type = name == "cast" and node.inputs[0].dtype == result.dtype
        add = users[0] if len(users) == 1 and users[0] and users[0].name in ("add", "sub") else None
        arrays = [x for x in node.inputs if not work.is_scalar(x)]
        if name in _VIEWS or same_type or (name == "broadcast_in_dim" and stays_narrow):
            work.views[result] = work.stored(node.inputs[0])
        elif (
            add and name == "mul" and len(arrays) == 1 and not any(map(work.is_scalar, add.inputs))
        ):
            add.name, add.inputs = (
                "scaled_add",
                [*(v for v in add.inputs if v is not result), *arrays],
            )
        else:
            bodies = node.regions if name in _FLOW else []
            node.regions = [work_of(body, work.views).graph for body in bodies]
            work.graph.nodes.append(node)
    return work


def fullest(work: ShardWork, kept: set[Value], size: Callable[[Value], int]) -> list[Value]:
    """Returns the temporaries that exist when they take the most room. The `kept` are none."""
    nodes = work.graph.nodes
    last_read = {work.stored(value): i for i, node in enumerate(nodes) for value in node.inputs}
    live: list[Value] = []
    most: list[Value] = []
    for i, node in enumerate(nodes):
        live += [value for value in node.outputs if value not in kept]
        inside = (live + fullest(work._replace(graph=body), set(), size) for body in node.regions)
        most = max([most, list(live), *inside], key=lambda values: sum(map(size, values)))
        live = [value for value in live if last_read.get(value, i) > i]
    return most


def inlined(graph: Graph, same: dict[Value, Value] | None = None) -> Graph:
    """Returns the graph with the nodes of each call in its place."""
    same, nodes = {} if same is None else same, list[GraphNode]()
    for node in graph.nodes:
        node.inputs = [same.get(each, each) for each in node.inputs]
        if node.name == "call":
            same.update(zip(node.regions[0].arguments, node.inputs, strict=True))
            callee = inlined(node.regions[0], same)
            same.update(zip(node.outputs, callee.results, strict=True))
            nodes += callee.nodes
        else:
            node.regions = [inlined(region, same) for region in node.regions]
            nodes.append(node)
    return Graph(graph.arguments, nodes, [same.get(each, each) for each in graph.results])


def passes(work: ShardWork) -> Iterator[Pass]:
    """Raises `ClockError` if some node has no price."""
    for node in work.graph.nodes:
        if node.name == "scan":
            inside = passes(work._replace(graph=node.regions[0]))
            found = [each._replace(times=each.times * node.params["length"]) for each in inside]
        elif node.name in _FLOW:
            raise ClockError(
                f"data decides a {node.name} inside tile_map, so each tile could take its own "
                "time; use jnp.where or a loop of fixed length, or put the tile_map inside the loop"
            )
        else:
            found = [] if node.name == "optimization_barrier" else list(_passes_of(node, work))
        yield from (each for each in found if math.prod(each.shape) * each.times)


def _passes_of(node: GraphNode, work: ShardWork) -> Iterator[Pass]:
    name, params, result = node.name, node.params, node.outputs[0]
    source = node.inputs[0] if node.inputs else result
    arrays = [each for each in node.inputs if not work.is_scalar(each)] or node.inputs[-1:]
    each = Pass(name, result.shape, tuple(each.dtype for each in arrays[::-1]), result.dtype)

    def in_order(kind: str, count: int) -> Pass:
        return each._replace(operation="sequential", shape=(_STEPS[kind] * count,))

    if name in ELEMENTWISE or name == "scaled_add":
        yield each._replace(operation=ELEMENTWISE.get(name, name))
    elif name == "integer_pow":
        power = abs(params["y"])
        yield each._replace(
            operation="mul", times=max(power.bit_length() + power.bit_count() - 2, 0)
        )
        yield each._replace(operation="reciprocal", times=int(params["y"] < 0))
    elif name == "dynamic_update_slice":
        yield each._replace(operation="copy", shape=node.inputs[1].shape)
    elif name in COPIES or name == "transpose":
        operation = "transpose" if name == "transpose" else "copy"
        yield from (each._replace(operation=operation, shape=v.shape) for v in node.outputs)
    elif name == "reduce" and "axes" in params:
        yield each._replace(shape=source.shape, axes=params["axes"])
    elif name == "dot_general":
        yield each._replace(operation="matmul", shape=matrix_sizes(node))
    elif name in ("cumsum", "cumprod", "cummax", "cummin", "argmax", "argmin"):
        yield in_order(
            "cumulative" if name.startswith("cum") else "argument", math.prod(source.shape)
        )
    elif name == "gather" or name.startswith("scatter"):
        moved = result if name == "gather" else node.inputs[2]
        yield in_order("index", math.prod(node.inputs[1].shape[:-1]))
        yield each._replace(operation="copy", shape=moved.shape, inputs=(moved.dtype,))
    elif name in ("sort", "top_k"):
        length = params["k"] if name == "top_k" else source.shape[params["dimension"]]
        yield in_order("comparison", math.prod(source.shape) * max(length - 1, 1).bit_length())
    elif name in ("random_bits", "random_split", "random_fold_in", "random_seed"):
        yield Pass("xor", result.shape, ("uint32",), "uint32", times=_THREEFRY_OPERATIONS)
    else:
        raise ClockError(
            f"tile_map has no price for {name}; call it outside tile_map, where a kernel of "
            "Tessella's is counted and any other op is host work"
        )
