"""Chooses the order in which each array's axes are stored, and leaves the transposes that remain.

A transpose or a reshape is only noted where the function has it. An op that does not care, such as
an add, then works on its operands as they lie, and its result lies in the same order. Elements are
moved only where a kernel or the caller needs another order than the one that is stored. So inverse
permutations cancel, and a network that is channels-first throughout pays once at each end.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tessella.core._meaning import Reordered
from tessella.core._stored import keeps_pages
from tessella.core._tags import Tag
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._groups import Views, permuted, reshaped
from tessella.core.graph._passes import kernel_of, readers_of
from tessella.core.graph._permuting import (
    Order,
    identity,
    order_after,
    params_in_order,
    pooling_order,
    takes_any_order,
)
from tessella.core.graph._rewriting import Rewriter, like
from tessella.core.graph._strides import Strides
from tessella.core.graph._vocabulary import WRITTEN_CAST

_LAZY = ("reshape", "squeeze", "transpose")
_POOLS = ("reduce_window", "select_and_scatter")


class _Lying(NamedTuple):
    """Where the elements of one of the model's arrays are."""

    source: Value
    """A value of the new graph."""
    strides: Strides
    beside: GraphNode | None
    """The node that is blamed if they have to be moved."""


class _Spread(NamedTuple):
    """A broadcast, which is made again in each order that is asked for."""

    node: GraphNode
    places: tuple[int, ...]
    """The axis that each of its operand's axes has become."""


def ordered(graph: Graph, *, is_lowered: bool) -> Graph:
    """Returns the graph with every array in the order in which it is stored.

    Putting a transpose off can repeat it, if several results come of one array. So the function's
    own transposes stay where they are unless that moves more elements.
    """
    lazy = _Orderer(is_lowered=is_lowered, defers=True)
    best = lazy.graph(graph)
    has_been_chosen = any(x.order for x in graph.arguments)  # by the function around it
    if has_been_chosen or not lazy.moved or not lazy.has_deferred:
        return best
    eager = _Orderer(is_lowered=is_lowered, defers=False)
    other = eager.graph(graph)
    # A tie goes to channels last, which a loop around a convolution may then carry.
    has_images = any(node.name == "conv2d" for node in graph.nodes)
    return best if lazy.moved < eager.moved or (lazy.moved == eager.moved and has_images) else other


class _Orderer(Rewriter):
    def __init__(self, *, is_lowered: bool, defers: bool) -> None:
        """`defers` says whether an op may work in another order than the model's."""
        super().__init__(enters_bodies=is_lowered)
        self.moved, self.has_deferred, self._defers = 0, False, defers
        self._lying: dict[Value, _Lying] = {}
        self._spread: dict[Value, _Spread] = {}
        self._made: dict[tuple[object, ...], Value] = {}
        self._bodies: dict[Value, list[GraphNode]] = {}
        """The nodes of the body that each new value belongs to. It is moved there, and once."""
        self._readers: dict[Value, list[GraphNode | None]] = {}
        self._open: list[tuple[list[GraphNode], bool]] = []
        """The nodes of each body that is being written, outermost first, and if it is a branch."""
        self._branches: set[Graph] = set()
        self._carried: dict[Graph, Sequence[Order]] = {}

    # Where arrays lie

    def graph(self, old: Graph) -> Graph:
        new = super().graph(old)
        ended, _ = self._open.pop()
        if self._open:  # what was made in a body does not exist outside it
            self._made = {key: y for key, y in self._made.items() if self._bodies[y] is not ended}
        return new

    def enter(self, body: Graph) -> list[Value]:
        self._open.append((self.nodes, body in self._branches))
        self._branches.update(b for node in body.nodes if node.name == "cond" for b in node.regions)
        self._readers |= readers_of(body.nodes, body.results)
        orders = self._carried.get(body) or [x.order for x in body.arguments]
        return [self._stored(*each, None) for each in zip(body.arguments, orders, strict=True)]

    def leave(self, body: Graph) -> list[Value]:
        orders = self._carried.get(body, ())
        if len(orders) != len(body.results):  # a loop's test gives only its decision
            return super().leave(body)
        return [self._in_order(*each) for each in zip(body.results, orders, strict=True)]

    def define(self, old: Value) -> Value:
        return self._stored(old, (), old.producer)

    def read(self, old: Value) -> Value:
        return self._in_order(old, ())

    def _stored(self, old: Value, order: Order, beside: GraphNode | None) -> Value:
        """Returns a new value that holds the old one's axes in that order."""
        order = () if order == identity(len(order)) else order
        new = like(old, shape=_shape_in(old.shape, order), order=order or old.order)
        back = [order.index(axis) for axis in range(len(order))]
        self._lying[old] = _Lying(new, _permuted(Strides.whole(old.size), new.shape, back), beside)
        self._bodies[new] = self.nodes
        return new

    def _where(self, old: Value) -> _Lying:
        if old in self._spread:
            return _Lying(self.read(old), Strides.whole(old.size), old.producer)
        if old not in self._lying:  # a jaxpr's constant, or a value from around a body on trial
            self._bodies[self.define(old)] = self._open[0][0]
        return self._lying[old]

    def _order_of(self, old: Value) -> Order | None:
        """Returns the order in which its axes lie, or None if some axis is cut or interleaved."""
        axes = self._where(old).strides.by_axis(old.shape)
        if axes is None or any(len(each.runs) > 1 for each in axes):
            return None
        steps = {axis: each.runs[0][1] for axis, each in enumerate(axes) if each.runs}
        longer = iter(sorted(steps, key=lambda axis: -steps[axis]))
        return tuple(next(longer) if axis in steps else axis for axis in range(len(axes)))

    def _lies_in(self, old: Value, order: Order) -> bool:
        return _permuted(self._where(old).strides, old.shape, order) == Strides.whole(old.size)

    def _in_order(self, old: Value, order: Order) -> Value:
        """Returns a new value with the old one's axes in that order, and moves it if need be."""
        order = () if order == identity(len(order)) else order
        if old in self._spread:
            return self._broadcast(old, order or identity(len(old.shape)))
        source, strides, beside = self._where(old)
        if order and strides.by_axis(old.shape) is None:
            source, strides = self.read(old), Strides.whole(old.size)
        strides = _permuted(strides, old.shape, order)
        beside = beside or next(filter(None, self._readers.get(old, ())), None)
        if beside is None:
            return source
        shape = _shape_in(old.shape, order)
        return self._viewed(
            beside, source, (*_moves(source.shape, strides, shape), reshaped(shape))
        )

    def _viewed(self, beside: GraphNode, x: Value, views: Views) -> Value:
        for view in views:
            if (y := self._made.get((x, view))) is None:
                with self._writing_beside(x):
                    self._made[x, view] = y = self.view(beside, x, (view,))
                    self._bodies.setdefault(y, self.nodes)
                if view.is_permutation and y is not x and not _is_loaded(x):
                    self.moved += x.size
            x = y
        return x

    def _broadcast(self, old: Value, order: Order) -> Value:
        if (old, order) not in self._made:
            node, places = self._spread[old]
            targets = [order.index(place) for place in places]
            own = tuple(sorted(range(len(places)), key=targets.__getitem__))
            x = self._in_order(node.inputs[0], own)
            params = {"broadcast_dimensions": tuple(sorted(targets))}
            with self._writing_beside(x):
                y = self.step(node, "broadcast_in_dim", params, x, _shape_in(old.shape, order))
                self._bodies[y] = self.nodes
            y.is_weight, self._made[old, order] = old.is_weight, y
        return self._made[old, order]

    @contextlib.contextmanager
    def _writing_beside(self, x: Value) -> Iterator[None]:
        """Has new nodes go before any loop that x is made outside of, but never out of a branch."""
        around, own = self.nodes, self._bodies[x]
        depth = next(i for i, (nodes, _) in enumerate(self._open) if nodes is own)
        branches = (nodes for nodes, is_branch in self._open[depth + 1 :] if is_branch)
        self.nodes = [own, *branches][-1]
        yield
        self.nodes = around

    # The nodes

    def visit(self, node: GraphNode) -> None:
        arrays = (*node.inputs, *node.outputs)
        if not all(x.size > 0 and min(x.shape, default=0) >= 0 for x in arrays):
            self.keep(node)
        elif node.name in _LAZY or _only_adds_axes(node):
            self._note(node)
        elif node.name == "broadcast_in_dim":
            self._spread[node.outputs[0]] = _Spread(node, node.params["broadcast_dimensions"])
        elif node.name == "while" and self.enters_bodies:
            self._loop(node)
        elif getattr(kernel_of(node), "has_heads", False) and kernel_of(node).can_move:
            self._with_heads(node)
        elif order := self._working_order(node):
            self._work_in(node, order)
        else:
            self.keep(node)

    def _note(self, view: GraphNode) -> None:
        (x,), (y,) = view.inputs, view.outputs
        if x in self._spread and view.name == "transpose":
            node, places = self._spread[x]
            moved = tuple(view.params["permutation"].index(place) for place in places)
            self._spread[y] = _Spread(node, moved)
            return
        source, strides, beside = self._where(x)
        # The chip does a weight's view if it is returned, and the host does a filter's.
        if (source.is_weight and not y.is_weight) or view.params.get("on_host"):
            self.keep(view)
            return
        if strides.viewed(view) is None:
            source, strides = self.read(x), Strides.whole(x.size)
        is_to_blame = view.name == "transpose" or strides == Strides.whole(x.size)
        self._lying[y] = _Lying(
            source, strides.viewed(view) or strides, view if is_to_blame else beside
        )

    def _working_order(self, node: GraphNode) -> Order:
        """Returns the order in which the node works. It is empty for the model's own."""
        if not node.inputs or not (rank := max(len(x.shape) for x in node.inputs)):
            return ()
        if node.name.startswith(_POOLS):
            return pooling_order(node)
        if isinstance(kernel := kernel_of(node), Tag) and kernel.needed_order(rank):
            return kernel.needed_order(rank)
        bound = node.bound.order if node.bound else None
        if bound is not None and len(bound) in (0, rank) and node.name == "reduce":
            return bound
        order = self._commonest_order(node, rank) if self._defers else ()
        if order and not takes_any_order(node, order):
            order = ()
        if bound is not None and len(bound) in (0, rank) and takes_any_order(node, bound):
            # The blocks of a block float are along the innermost axis, so that one is settled.
            last, settled = ((each or identity(rank))[-1] for each in (order, bound))
            order = order if last == settled else bound
        self.has_deferred |= bool(order)
        return order

    def _commonest_order(self, node: GraphNode, rank: int) -> Order:
        """Returns the order in which most of its operands' elements lie. A tie is deferred."""
        arrays = [
            x
            for x in node.inputs
            if len(x.shape) == rank and x not in self._spread and not _is_loaded(x)
        ]
        if all(self._lies_in(x, ()) for x in arrays):
            return ()
        orders = [*dict.fromkeys(filter(None, map(self._order_of, arrays)))]
        orders.sort(key=lambda order: order == identity(rank))

        def unmoved(order: Order) -> int:
            return sum(x.size for x in arrays if self._lies_in(x, order))

        order = max([*orders, ()], key=unmoved)
        if order in ((), identity(rank)):
            return ()
        # An axis of size 1 may grow, as in a pad, and then takes the place that its source has.
        source = self._where(next(x for x in arrays if self._lies_in(x, order))).source
        is_its_order = len(source.order) == rank and all(
            self._lies_in(x, source.order) == self._lies_in(x, order) for x in arrays
        )
        return source.order if is_its_order else order

    def _work_in(self, node: GraphNode, order: Order) -> None:
        orders = [order if len(x.shape) == len(order) else () for x in node.inputs]
        made = [order_after(node, order, y) for y in node.outputs]
        if node.name == "tagged":
            self._fused_in(node, orders, made, order=order)
            return
        inputs = [self._in_order(*each) for each in zip(node.inputs, orders, strict=True)]
        outputs = [self._stored(*each, node) for each in zip(node.outputs, made, strict=True)]
        params = params_in_order(node, order) if self.enters_bodies else node.params
        self.add(node, inputs=inputs, outputs=outputs, params=params, order=order)

    def _fused_in(
        self, node: GraphNode, orders: Sequence[Order], made: Sequence[Order], order: Order = ()
    ) -> None:
        """Adds a fused kernel whose arrays lie in those orders. Its meaning keeps the model's."""
        inputs = [self._in_order(*each) for each in zip(node.inputs, orders, strict=True)]
        outputs = [self._stored(*each, node) for each in zip(node.outputs, made, strict=True)]
        meaning = node.meaning and Reordered(node.meaning, tuple(orders), tuple(made))
        params = dict(node.params)
        if order:
            params["tag"] = params["tag"].in_order(order, [x.shape for x in inputs])
        self.add(node, inputs=inputs, outputs=outputs, params=params, meaning=meaning, order=order)

    def _with_heads(self, node: GraphNode) -> None:
        """Adds attention. It reads and writes a token's heads either together or apart."""
        count = len(node.inputs)
        wanted: Sequence[Order | None] = node.params.get("orders") or [None] * (
            count + len(node.outputs)
        )
        orders = [
            self._either(own, kernels) if (own := self._lying_order(x)) is not None else kernels
            for x, kernels in zip(node.inputs, wanted[:count], strict=True)
        ]
        made = [
            self._either(self._awaited_order(y), kernels)
            for y, kernels in zip(node.outputs, wanted[count:], strict=True)
        ]
        self._fused_in(node, [each or () for each in orders], made)

    def _lying_order(self, x: Value) -> tuple[Value, Order] | None:
        order = None if x in self._spread or _is_loaded(x) else self._order_of(x)
        return None if order is None else (x, order)

    @staticmethod
    def _either(own: tuple[Value, Order], kernels: Order | None) -> Order:
        """Returns an array's own order if only its tokens are elsewhere than the kernel's are."""
        x, order = own
        if not kernels:
            return order if kernels is None else ()

        def others(axes: Order) -> list[int]:
            return [axis for axis in axes if x.shape[axis] > 1 and axis != kernels[-2]]

        is_alike = others(order) == others(kernels)
        return (
            order
            if is_alike and _innermost(x.shape, order) == _innermost(x.shape, kernels)
            else kernels
        )

    def _awaited_order(self, y: Value) -> tuple[Value, Order]:
        """Returns the order of its axes in which the views after it leave it."""
        strides, last = Strides.whole(y.size), y
        while len(readers := self._readers.get(last, [])) == 1 and (view := readers[0]):
            if view.name in _LAZY or _only_adds_axes(view):
                if (seen := strides.viewed(view)) is None:
                    return y, identity(len(y.shape))
                strides = seen
            elif view.name not in ("cast", WRITTEN_CAST, "stored"):
                break
            last = view.outputs[0]
        steps = [math.prod(y.shape[axis + 1 :]) for axis in range(len(y.shape))]

        def place(axis: int) -> tuple[int, int]:
            runs = enumerate(strides.runs)
            return next((i for i, (n, step) in runs if step <= steps[axis] < n * step), -1), axis

        return y, tuple(sorted(range(len(y.shape)), key=place))

    def _loop(self, loop: GraphNode) -> None:
        """Adds a loop, which carries each array in the order in which a trip leaves it."""
        test, body = loop.regions
        orders: Sequence[Order] = [()] * len(loop.inputs)
        if self._defers and any(node.name == "transpose" for node in body.nodes):
            trial = _Orderer(is_lowered=True, defers=True)
            trial.graph(body)
            orders = [() if x in trial._spread else trial._order_of(x) or () for x in body.results]
            self.has_deferred |= any(own != tuple(sorted(own)) for own in orders)
        self._carried |= {test: orders, body: orders}
        inputs = [self._in_order(*each) for each in zip(loop.inputs, orders, strict=True)]
        before = self.moved
        regions = [self.graph(test), self.graph(body)]
        self.moved += (self.moved - before) * max((loop.params["trips"] or 2) - 1, 0)
        outputs = [self._stored(*each, loop) for each in zip(loop.outputs, orders, strict=True)]
        self.add(loop, inputs=inputs, outputs=outputs, regions=regions)


def _is_loaded(x: Value) -> bool:
    """Returns whether the host can give it any order, before the model runs."""
    return x.is_weight or x.is_constant


def _only_adds_axes(node: GraphNode) -> bool:
    if node.name != "broadcast_in_dim":
        return False
    places = list(node.params["broadcast_dimensions"])
    return node.inputs[0].size == node.outputs[0].size > 1 and places == sorted(places)


def _shape_in(shape: tuple[int, ...], order: Order) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in order) if order else shape


def _innermost(shape: tuple[int, ...], order: Order) -> int | None:
    """Returns the last axis of that order that is longer than 1."""
    return next((axis for axis in reversed(order or identity(len(shape))) if shape[axis] > 1), None)


def _permuted(strides: Strides, shape: tuple[int, ...], order: Sequence[int]) -> Strides:
    axes = strides.by_axis(shape) if order else None
    return Strides.of(run for axis in order for run in axes[axis].runs) if axes else strides


def _moves(shape: tuple[int, ...], strides: Strides, target: tuple[int, ...]) -> Views:
    """Returns the views that put an array's elements in the order which the strides give.

    Axes that stay together in the target's shape move as one, if that leaves the pages whole.
    """
    if len(strides.runs) < 2:
        return ()
    ends = {end for size, step in strides.runs for end in (step, size * step)}
    kept = {step for axis in strides.by_axis(target) or () for _, step in axis.runs}
    own = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    merged, apart = _shape_cut_at(ends | kept), _shape_cut_at(ends | kept | own)
    if (ends | kept) != own:
        is_free = merged and keeps_pages(shape, merged)
        shape = (merged if is_free else apart) or _shape_cut_at(ends) or shape
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    within = collections.defaultdict[int, list[int]](list)
    for axis, step in enumerate(steps):
        runs = enumerate(strides.runs if shape[axis] > 1 else ())  # an axis of size 1 goes first
        within[next((i for i, (n, own) in runs if own <= step < n * own), -1)].append(axis)
    order = [axis for run in sorted(within) for axis in within[run]]
    return reshaped(shape), permuted(order)


def _shape_cut_at(steps: set[int]) -> tuple[int, ...] | None:
    """Returns the shape whose axes start at those strides, the largest of which is its size."""
    pairs = list(itertools.pairwise(sorted(steps, reverse=True)))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)
