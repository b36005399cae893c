"""Works out what an offloaded function stores, and where: its views, weights and placements."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tags import MODELLED, XLA, Located
from tessella.core.graph._graph import Graph, GraphNode, Value, View
from tessella.core.graph._passes import deciding_inputs, rests_on_a_guess, takes_one_layer
from tessella.core.graph._vocabulary import COLLECTIVES, ELEMENTWISE, ON_DATA
from tessella.ops.copy._op import Copy

_SAME_VALUES = ("sharding_constraint", "optimization_barrier")
_KEEP_FORMAT = ("transpose", "reshape", "slice", "dynamic_slice")
_LARGEST_KEY = 8
"""So few integers, such as random keys and indices, are the host's."""


def bodies(graph: Graph) -> Iterator[Graph]:
    """The function, and the bodies of its control flow at any depth."""
    yield graph
    for node in graph.flat():
        for region in node.regions:
            yield from bodies(region)


class Storage:
    """Afterwards, a value has a producer only if that is one of `work`, or a scalar's."""

    def __init__(self, graph: Graph, kernels: Mapping[str, type[StockOp]]) -> None:
        self.work: dict[Graph, list[GraphNode]] = {}
        """The nodes of each body that take a kernel."""
        self.uses: collections.Counter[Value] = collections.Counter()
        self.written: dict[GraphNode, list[Op]] = {}
        """Copies for results that are broadcasts or constants, after the nodes that make them."""
        self._kernels, self._casts = kernels, dict[tuple[Graph, View, str], Value]()
        makers = {value: node for node in graph.flat() for value in node.outputs}
        _mark_weights(graph)
        self._visit(graph)
        # A broadcast is free only while kernels read through it.
        for value in dict.fromkeys(graph.results):
            if (
                (_is_broadcast(value) or value.stored.is_constant)
                and value in makers
                and value.size > 1
            ):
                whole = value.written_out()
                copy = Copy(
                    name="copy",
                    operands=(whole,),
                    result=whole,
                    device=makers[value].settings.device,
                    bits=MODELLED if makers[value].settings.values == "chip" else XLA,
                )
                self.written.setdefault(makers[value], []).append(copy)

    def _visit(self, graph: Graph) -> None:
        work = self.work[graph] = []
        for node in (each for each in graph.flat() if each.name != "fused"):
            tag, views = node.params.get("tag"), _views(node) or self._repeated_cast(node, graph)
            node.is_free = bool(views) or isinstance(tag, Located)
            seen = views or [value.view for value in node.outputs]
            for value, view in zip(node.outputs, seen, strict=True):
                value.view, value.producer = view, None
            if isinstance(tag, Located):
                work += self._located(node, tag)
            elif views:
                continue
            elif node.outputs and all(each.is_weight for each in node.outputs):
                node.is_free = True
                for value in node.outputs:
                    value.location = (
                        node.inputs[0].stored.location if node.name in _KEEP_FORMAT else Located()
                    )
            elif node.name in self._kernels or (isinstance(tag, Op) and tag.can_move):
                work += self._computed(node)
            else:
                self._leave(node, tag)
        self._use(graph.results)

    def _use(self, values: Iterable[Value]) -> None:
        self.uses.update({each.stored for each in values})

    def _repeated_cast(self, node: GraphNode, graph: Graph) -> list[View]:
        if node.name != "cast":
            return []
        (x,), (result,) = node.inputs, node.outputs
        first = self._casts.setdefault((graph, x.view, str(result.origin)), result)
        return [] if first is result else [first.view]

    def _computed(self, node: GraphNode) -> list[GraphNode]:
        inputs, results, node.is_free = node.inputs, node.outputs, True
        tag = node.params.get("tag")
        if node.name in ELEMENTWISE:
            shape = np.broadcast_shapes(*(each.view.shape for each in inputs))
            results[0].view = View(results[0], shape)
        if node.name not in ON_DATA and inputs and all(each.stored.is_constant for each in inputs):
            for value in results:
                value.is_constant = True
            return []
        for value in results:
            value.producer = node
        self._use(inputs)
        if all(map(_is_hosts, (*inputs, *results))):
            return []
        node.op = tag
        return [node]

    def _leave(self, node: GraphNode, tag: object) -> None:
        """A primitive, an op that has no kernel, or control flow, whose values are in DRAM."""
        self._use(node.inputs)
        for region in node.regions:
            self._visit(region)
        if not isinstance(tag, Op):
            return
        node.op = tag if isinstance(tag, StockOp) else None
        for value in node.outputs:
            value.location = Located(tiles=tag.result_tiles)
        for value, tensor in zip(node.outputs, tag.results, strict=False):
            block_float = tensor.dtype if tensor.dtype in BLOCK_FLOATS else None
            tiles = tag.result_tiles
            value.location = Located(home=tensor.home, block_float=block_float, tiles=tiles)
            value.matrix = tensor if tensor.size == value.size else None

    def _located(self, node: GraphNode, tag: Located) -> list[GraphNode]:
        x, (result,) = node.inputs[-1], node.outputs
        where = dataclasses.replace(tag, is_result=False, is_weight=False, is_guessed=False)
        own, stored = x.stored.location, x.stored
        if result.is_weight:  # it is loaded as it is wanted
            result.location = where if where != Located() else own
            result.is_placed = result.location != Located()
            result.view = (
                x.view
                if stored.is_weight and not stored.is_constant and result.location == own
                else result.view
            )
            return []
        is_reshaped = where.home and where.home.shard and x.stored_shape() != x.shape
        is_own_to_place = stored.producer and not (stored.is_placed or own.tiles or is_reshaped)
        if not tag.is_result or (not _is_broadcast(x) and (is_own_to_place or own == where)):
            stored.location, stored.is_placed, result.view = (
                where,
                where != Located() or tag.is_result,
                x.view,
            )
            return []
        result.location, result.dtype, result.is_placed = where, stored.dtype, True
        node.name, node.inputs, result.producer = "copy", [x], node
        self._use([x])
        return [node]


def _is_hosts(value: Value) -> bool:
    """Arithmetic on plain scalars is the host's own."""
    most = _LARGEST_KEY if "int" in value.dtype else 1
    return math.prod(value.view.shape) <= most and not value.stored.location.tiles


def _mark_weights(graph: Graph) -> None:
    """Marks all that depends on weights alone, and is not on the way to a result."""

    def mark(body: Graph) -> None:
        for node in body.flat():
            tag, given = node.params.get("tag"), deciding_inputs(node)
            for region in node.regions:
                shards = zip(region.arguments, node.inputs, strict=False)
                for shard, whole in shards if node.name == "shard_map" else ():
                    shard.is_weight, shard.is_guessed = whole.is_weight, whole.is_guessed
                mark(region)
            if isinstance(tag, Located) and tag.is_weight:
                given[-1].is_weight = True
                given[-1].is_guessed |= tag.is_guessed
            is_data = node.name == "constant" and not node.outputs[0].is_constant
            is_fixed = all(each.is_weight or each.is_constant for each in given)
            is_fixed &= not rests_on_a_guess(node)
            can_move = tag.can_move if isinstance(tag, Op) else node.name not in COLLECTIVES
            for value in node.outputs if is_fixed and can_move and not node.regions else ():
                value.is_weight = is_data or any(each.is_weight for each in given)
                value.is_guessed = any(each.is_guessed for each in given)
                value.is_constant |= (
                    bool(given) and not value.is_weight and node.name not in ON_DATA
                )

    mark(graph)
    pending = list(graph.results)
    while pending:
        node = pending.pop().producer
        is_loaded = (
            node is None
            or node.name == "constant"
            or getattr(node.params.get("tag"), "is_weight", False)
        )
        if node and not is_loaded and any(each.is_weight for each in node.outputs):
            for value in node.outputs:
                value.is_weight = False
            pending += node.inputs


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
    is_policys = node.settings.activations and "float" in x.dtype and "float" in result.dtype
    if name == "cast" and (x.origin == result.origin or is_policys):
        return [x.view]
    if name == "reshape" and math.prod(x.view.shape) == 1:
        return [View(x.stored, ones)]
    if name == "reshape" and _is_broadcast(x):
        return _without_unit_axes(x, shape)
    if name == "transpose" and _is_broadcast(x):
        own = tuple(x.view.shape[axis] for axis in node.params["permutation"])
        return [View(x.stored, own)] if sum(size > 1 for size in own) < 2 else []
    is_same_memory = (
        name == "bitcast_convert_type"
        or (name == "reshape" and _keeps_pages(x.shape, shape))
        or (name in ("slice", "dynamic_slice") and _takes_whole_matrices(x, shape))
        or (name in ("transpose", "reshape") and result.is_weight)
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
    return len(widths) <= 1 or len(after) == 1 or not any(width % PAGE for width in widths)


def _takes_whole_matrices(x: Value, after: tuple[int, ...]) -> bool:
    """In DRAM that is only another address."""
    where = x.stored.location
    is_in_dram = not where.home and not where.tiles and x.view.shape == x.shape
    return is_in_dram and (len(x.shape) > 2 or x.is_weight) and takes_one_layer(x, after)
