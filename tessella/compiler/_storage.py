"""Works out what an offloaded function stores, and where: its views, constants and placements."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tags import Located
from tessella.core.graph._graph import Graph, GraphNode, Value, View
from tessella.core.graph._vocabulary import ELEMENTWISE, folded

_SAME_VALUES = ("sharding_constraint", "optimization_barrier")


class Storage:
    """Afterwards, a value has a producer only if that is one of `work`, or a scalar's."""

    def __init__(self, graph: Graph, kernels: Mapping[str, type[StockOp]]) -> None:
        self.work: list[GraphNode] = []
        """The nodes that take a kernel. They are free until one is selected."""
        self.uses: collections.Counter[Value] = collections.Counter()
        self._kernels = kernels
        self._broadcasts: dict[View, GraphNode] = {}
        self._visit(graph)
        # A broadcast is free only while kernels read through it.
        for view in dict.fromkeys(each.view for each in graph.results):
            if node := self._broadcasts.get(view):
                (narrow,) = node.outputs
                self._copy(node, narrow, Value(narrow.shape, narrow.stored.dtype))

    def _visit(self, graph: Graph) -> None:
        for node in graph.flat():
            tag, views = node.params.get("tag"), _views(node)
            node.is_free = bool(views) or isinstance(tag, Located)
            seen = views or [value.view for value in node.outputs]
            for value, view in zip(node.outputs, seen, strict=True):
                value.view, value.producer = view, None
            if isinstance(tag, Located):
                self._locate(node, tag)
            elif views and node.name == "broadcast_in_dim" and _is_broadcast(node.outputs[0]):
                self._broadcasts[views[0]] = node
            elif not views and node.name in self._kernels and len(node.outputs) == 1:
                self._compute(node)
            elif not views:
                self._leave(node, tag)
        self._use(graph.results)

    def _use(self, values: Iterable[Value]) -> None:
        self.uses.update(each.stored for each in values)

    def _compute(self, node: GraphNode) -> None:
        inputs, (result,), node.is_free = node.inputs, node.outputs, True
        if node.name in ELEMENTWISE:
            result.view = View(result, np.broadcast_shapes(*(each.view.shape for each in inputs)))
        if self._kernels[node.name].keeps_format:
            result.location = Located(block_float=inputs[0].stored.location.block_float)
        # The compiler works out masks and the like.
        if node.name not in ("dot_general", "gather") and all(e.stored.is_constant for e in inputs):
            result.is_constant = True
            result.scalar = folded(node.name, [each.stored.scalar for each in inputs], node.params)
            return
        result.producer = node
        self._use(inputs)
        # Arithmetic on plain scalars is the host's own.
        if any(math.prod(e.view.shape) > 1 or e.stored.location.tiles for e in (*inputs, result)):
            self.work.append(node)

    def _leave(self, node: GraphNode, tag: object) -> None:
        """A primitive, an op that has no kernel, or control flow, whose values are in DRAM."""
        self._use(node.inputs)
        for region in node.regions:
            self._visit(region)
        if not isinstance(tag, Op):
            return
        for value in node.outputs:
            value.location = Located(tiles=tag.result_tiles)
        for value, tensor in zip(node.outputs, tag.results, strict=False):
            block_float = tensor.dtype if tensor.dtype in BLOCK_FLOATS else None
            tiles = tag.result_tiles
            value.location = Located(home=tensor.home, block_float=block_float, tiles=tiles)

    def _locate(self, node: GraphNode, tag: Located) -> None:
        x, (result,) = node.inputs[-1], node.outputs
        where = dataclasses.replace(tag, is_result=False)
        own = x.stored.location
        is_own_to_place = x.stored.producer and not (own.home or own.tiles or own.in_banks)
        if not tag.is_result or (not _is_broadcast(x) and (is_own_to_place or own == where)):
            x.stored.location, result.view = where, x.view
        else:
            result.location, result.dtype = where, x.stored.dtype
            self._use([x])
            self._copy(node, x, result)

    def _copy(self, node: GraphNode, source: Value, target: Value) -> None:
        node.name, node.inputs, node.outputs = "copy", [source], [target]
        self.work.append(node)


def _views(node: GraphNode) -> list[View]:
    """The results of a node that moves no data. Empty for any other."""
    name, inputs = node.name, node.inputs
    if name in _SAME_VALUES and len(inputs) == len(node.outputs):
        return [each.view for each in inputs]
    if len(node.outputs) != 1:
        return []
    (result,) = node.outputs
    shape, ones = result.shape, (1,) * len(result.shape)
    if name in ("constant", "iota"):
        return [View(result, shape if result.scalar is None else ones)]
    x = inputs[0] if inputs else result
    if name == "broadcast_in_dim":
        sizes = dict(zip(node.params["broadcast_dimensions"], x.view.shape, strict=True))
        return [View(x.stored, tuple(sizes.get(axis, 1) for axis in range(len(shape))))]
    if name == "cast" and x.origin == result.origin:
        return [x.view]
    if name == "reshape" and math.prod(x.view.shape) == 1:
        return [View(x.stored, ones)]
    if name == "reshape" and _is_broadcast(x):
        return _without_unit_axes(x, shape)
    is_same_memory = (
        name == "bitcast_convert_type"
        or (name == "reshape" and _keeps_pages(x.shape, shape))
        or (name in ("slice", "dynamic_slice") and _takes_whole_matrices(x, shape))
    )
    return [View(x.stored, shape)] if is_same_memory else []


def _is_broadcast(value: Value) -> bool:
    return math.prod(value.view.shape) < math.prod(value.shape)


def _without_unit_axes(x: Value, after: tuple[int, ...]) -> list[View]:
    """The reshaped view, if the reshape only adds or drops axes of size 1."""
    if [size for size in x.shape if size != 1] != [size for size in after if size != 1]:
        return []
    sizes = (own for own, size in zip(x.view.shape, x.shape, strict=True) if size != 1)
    return [View(x.stored, tuple(1 if size == 1 else next(sizes) for size in after))]


def _keeps_pages(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    widths = {math.prod(before[-1:]), math.prod(after[-1:])} - {1}
    return len(widths) <= 1 or not any(width % PAGE for width in widths)


def _takes_whole_matrices(x: Value, after: tuple[int, ...]) -> bool:
    """As a scan over layers does. In DRAM that is only another address."""
    where = x.stored.location
    is_in_dram = not where.home and not where.tiles and x.view.shape == x.shape
    return is_in_dram and len(x.shape) > 2 and x.shape[1:] == after[1:] and after[0] == 1
