"""Makes a plan of a graph: each node becomes a view, work at loading, a launch or host work."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.passes._lives import Lives
from tessella.compiler.passes._views import SAME_VALUES, extent_of_view
from tessella.compiler.plan._ir import (
    Alias,
    Branch,
    Host,
    Launch,
    Loop,
    OnEachChip,
    Plan,
    Step,
    changing,
)
from tessella.core._meaning import Meaning, Ordinary, Stored
from tessella.core._op import Op
from tessella.core._patterns import NodeRequest, Selection, selections
from tessella.core._scope import Settings
from tessella.core._stock import StockOp
from tessella.core._stored import Array, folded
from tessella.core._tags import Located, OnHost
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._lowered import types_of
from tessella.core.graph._rewriting import FLOW
from tessella.core.graph._vocabulary import ELEMENTWISE, FREE_CAST, WRITTEN_CAST
from tessella.ops.copy._op import Copy

_KEEP_FORMAT = ("transpose", "reshape", "slice", "dynamic_slice")
_PREPARATIONS = ("bias", "fold_scales", "cast", "transpose", "reshape")
_LARGEST_KEY = 8
"""So few integers, such as random keys and indices, are the host's."""
_NOWHERE = {"home": None, "in_banks": False, "narrowed_to": None, "tiles": None}


def selected(graph: Graph, settings: Settings) -> Plan:
    """Returns the plan in which all that the caller has not placed is in DRAM, in its own dtype."""
    selector = _Selector(settings)
    plan = selector.plan(graph, has_prelude=True, is_whole=True)
    return plan.with_arrays(selector.changes)


@dataclasses.dataclass
class _Body:
    """The steps of one body so far."""

    prelude: list[Step]
    """Its own, or that of the body around it."""
    loaded: set[Array]
    """The arrays that the prelude may read."""
    lives: Lives
    steps: list[Step] = dataclasses.field(default_factory=list)
    place: int = 0
    casts: dict[tuple[Value, str], Array] = dataclasses.field(default_factory=dict)


class _Selector:
    _body: _Body

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.changes: dict[Array, dict[str, Any]] = {}
        """What later nodes say of a stored array, as where the caller wants a result."""
        self._arrays: dict[Value, Array] = {}
        self._prepared: dict[Hashable, Value] = {}
        self._launched: set[Array] = set()
        """The arrays whose kernels can write them anywhere."""

    def plan(self, graph: Graph, *, has_prelude: bool = False, is_whole: bool = False) -> Plan:
        around = None if is_whole else self._body
        arguments = tuple(self._arrays.get(x) or self._new(x) for x in graph.arguments)
        if has_prelude or around is None:
            body = _Body([], {x for x in arguments if x.is_weight}, Lives(graph))
        else:
            body = _Body(around.prelude, around.loaded, Lives(graph))
        self._body = body
        for place, node in enumerate(graph.nodes):
            body.place = place
            self._visit(node)
        results = [self._arrays[x] for x in graph.results]
        if is_whole:
            written = {x: self._written_out(x) for x in dict.fromkeys(graph.results)}
            results = [written[x] for x in graph.results]
        self._body = around or body
        return Plan(
            device=self._settings.device,
            arguments=arguments,
            prelude=tuple(body.prelude) if has_prelude else (),
            body=tuple(body.steps),
            results=tuple(results),
        )

    # Arrays

    def _new(self, value: Value, **fields: Any) -> Array:
        known = {name: getattr(value, name) for name in ("is_weight", "is_constant", "scalar")}
        array = Array(shape=value.shape, dtype=value.dtype, order=value.order, **known | fields)
        self._arrays[value] = array
        return array

    def _current(self, x: Array) -> Array:
        """Returns a copy that has the changes so far. Steps keep the array itself."""
        return changing(self.changes)(x)

    def _place_of(self, x: Array) -> dict[str, Any]:
        stored = self._current(x.stored)
        return {name: getattr(stored, name) for name in _NOWHERE}

    def _change(self, x: Array, **fields: Any) -> None:
        self.changes.setdefault(x.stored, {}).update(fields)

    def _add(self, step: Step, *, is_loaded: bool) -> None:
        """Work on one layer's weights, which a loop picks, stays in the loop's body."""
        if is_loaded and self._body.loaded.issuperset(step.inputs):
            self._body.prelude.append(step)
            self._body.loaded.update(step.outputs)
        else:
            self._body.steps.append(step)

    # Nodes

    def _visit(self, node: GraphNode) -> None:
        inputs, tag = tuple(self._arrays[x] for x in node.inputs), node.params.get("tag")
        if node.name in FLOW:
            self._control(node, inputs)
        elif isinstance(tag, Located):
            self._located(node, tag, inputs[-1])
        elif self._is_a_view(node, inputs):
            pass
        elif node.outputs and all(x.is_weight or x.is_constant for x in node.outputs):
            self._loaded(node, inputs)
        elif node.params.get("on_host"):
            self._body.loaded.update(inputs)
            self._loaded(node, inputs)
        elif isinstance(tag, Op) and not tag.can_move:
            self._placed_kernel(node, tag, inputs)
        elif isinstance(tag, Op) or node.name in selections:
            self._kernel(node, inputs)
        else:
            self._host(node, inputs, lacks_kernel=tag is None or isinstance(tag, OnHost))

    def _is_a_view(self, node: GraphNode, inputs: Sequence[Array]) -> bool:
        """Adds the node as an alias, if it moves no data."""
        if node.name in SAME_VALUES and len(inputs) == len(node.outputs):
            extents = [x.extent for x in inputs]
        elif len(node.outputs) == 1 and inputs:
            (y,), key = node.outputs, (node.inputs[0], node.outputs[0].dtype)
            if node.name == "cast" and key in self._body.casts:
                self._arrays[y] = self._body.casts[key]
                return True
            extent = extent_of_view(node, self._current(inputs[0]))
            if extent is None or self._body.lives.is_overwritten(node):
                return False
            extents = [extent]
        else:
            return False
        if node.name == WRITTEN_CAST:
            self._change(inputs[0], narrowed_to=node.outputs[0].dtype)
        self._alias(node, inputs, extents)
        return True

    def _alias(
        self, node: GraphNode, inputs: Sequence[Array], extents: Sequence[tuple[int, ...]]
    ) -> None:
        views = zip(node.outputs, inputs, extents, strict=False)
        outputs = tuple(self._new(y, base=x.stored, narrow_shape=own) for y, x, own in views)
        step = Alias(
            meaning=_meaning(node), inputs=tuple(inputs), outputs=outputs, site=node.origin
        )
        self._add(step, is_loaded=all(y.is_weight or y.is_constant for y in outputs))

    def _loaded(self, node: GraphNode, inputs: tuple[Array, ...]) -> None:
        """Adds work on weights. A layer that is used several times is prepared once."""
        if inputs and node.name in _PREPARATIONS and self._body.loaded.issuperset(inputs):
            (y,), shown = node.outputs, str(_meaning(node).attributes())
            key = node.name, shown, y.shape, y.dtype, *map(_contents, inputs)
            if (earlier := self._prepared.setdefault((id(self._body.prelude), key), y)) is not y:
                self._arrays[y] = self._arrays[earlier]
                return
        fields = self._place_of(inputs[0]) if node.name in _KEEP_FORMAT else {}
        if fields and self._current(inputs[0].stored).is_placed:
            fields["is_placed"] = True
        outputs = tuple(self._new(y, **fields, **_extent(node, y, inputs)) for y in node.outputs)
        step = Host(meaning=_meaning(node), inputs=inputs, outputs=outputs, site=node.origin)
        self._add(step, is_loaded=True)

    def _host(self, node: GraphNode, inputs: tuple[Array, ...], *, lacks_kernel: bool) -> None:
        outputs = tuple(self._new(y, **_extent(node, y, inputs)) for y in node.outputs)
        fields: dict[str, Any] = {"lacks_kernel": lacks_kernel, "tag": node.params.get("tag")}
        step = Host(
            meaning=_meaning(node), inputs=inputs, outputs=outputs, site=node.origin, **fields
        )
        self._body.steps.append(step)

    def _kernel(self, node: GraphNode, inputs: tuple[Array, ...], **placed: Any) -> None:
        seen = tuple(map(self._current, inputs))
        outputs = [self._new(y, **placed, **_extent(node, y, inputs)) for y in node.outputs]
        tag = node.params.get("tag")
        joins_chips = isinstance(tag, Op) and tag.joins_chips
        if all(map(_is_hosts, (*seen, *outputs))) and not joins_chips:
            self._host(node, inputs, lacks_kernel=False)
            return
        if isinstance(tag, Op):
            selection: Selection | None = Selection(tag)
        else:
            request = NodeRequest(node.name, node.params, seen, tuple(outputs), node.scope.device)
            selection = selections[node.name](request)
        if selection is None:
            self._host(node, inputs, lacks_kernel=True)
            return
        op, results = selection.op, _places(selection.results, selection.op.results, outputs)
        fields: list[dict[str, Any]] = [{} for _ in outputs]
        for place, tensor in zip(results, op.results, strict=False):
            fields[place]["matrix"] = tensor.shape if tensor.size == outputs[place].size else None
        if isinstance(op, StockOp) and not op.tiles and (varying := _on_one_set_of_tiles(seen)):
            tiles = varying[0].stored.tiles or ()
            if op.keeps_to_tiles([math.prod(x.extent[:1]) for x in varying], tiles):
                op = op.for_shards(tiles)
                fields[0] |= self._place_of(varying[0]) if op.result_tiles else {}
        if (target := selection.updates) is not None:
            own = self._own_copy(node, target)
            inputs, fields[0] = (*inputs[:target], own, *inputs[target + 1 :]), {"base": own.stored}
        for place, y in enumerate(node.outputs):
            self._arrays[y] = outputs[place] = dataclasses.replace(outputs[place], **fields[place])
        if node.name == "cast":
            self._body.casts[node.inputs[0], node.outputs[0].dtype] = outputs[0]
        self._launched.update(outputs)
        self._body.steps.append(
            Launch(
                op=op,
                meaning=_meaning(node),
                inputs=inputs,
                outputs=tuple(outputs),
                operands=_places(selection.operands, op.operands, inputs),
                results=results,
                settings=node.scope,
                site=node.origin,
                can_move=True,
                bound=node.bound,
                recipe=selection.recipe,
                orders=tuple(node.params.get("orders", ())),
            )
        )

    def _own_copy(self, node: GraphNode, place: int, *, is_shared: bool = False) -> Array:
        """Returns an array that the node may change: its input, or else a copy.

        It takes a copy of one that is needed again, and of a weight, a constant or a broadcast.
        """
        value = node.inputs[place]
        x, is_needed = self._arrays[value], self._body.lives.outlasts(value, self._body.place)
        can_be_changed = _can_be_changed(x) and x.size == x.stored.size
        return x if can_be_changed and not (is_needed or is_shared) else self._copied(x, node)

    def _copied(self, x: Array, beside: GraphNode) -> Array:
        """Launches a copy with all of an array's elements in DRAM, and returns that."""
        whole = self._current(x).tensor(folded(x.shape)).at(None)
        y = Array(shape=x.shape, dtype=x.dtype, order=x.order, matrix=whole.shape)
        op = Copy.open(beside.scope.device, name="copy", operands=(whole,), result=whole)
        arrays: dict[str, Any] = {
            "inputs": (x,),
            "outputs": (y,),
            "operands": (0,),
            "results": (0,),
        }
        fields: dict[str, Any] = {"settings": beside.scope, "site": beside.origin, "can_move": True}
        self._body.steps.append(Launch(op=op, meaning=Stored(), **arrays, **fields))
        return y

    def _written_out(self, result: Value) -> Array:
        """A broadcast or a constant is free only while kernels read through it."""
        x = self._arrays[result]
        needs_writing = (x.is_broadcast or x.stored.is_constant) and x.size > 1
        return self._copied(x, result.producer) if needs_writing and result.producer else x

    def _placed_kernel(self, node: GraphNode, op: Op, inputs: tuple[Array, ...]) -> None:
        """Adds a kernel whose caller has said where its arrays are."""
        outputs = []
        for place, y in enumerate(node.outputs):
            fields: dict[str, Any] = {"tiles": op.result_tiles, "is_placed": True}
            for tensor in op.results[place : place + 1]:
                fields["narrowed_to"] = tensor.dtype if tensor.dtype in BLOCK_FLOATS else None
                fields |= {
                    "home": tensor.home,
                    "matrix": tensor.shape if tensor.size == y.size else None,
                }
            targets = (x for x in inputs if x.shape == y.shape and _can_be_changed(x))
            if getattr(op, "in_place", False) and (target := next(targets, None)):
                fields = {"base": target.stored}
            outputs.append(self._new(y, **fields))
        if op.only_loads and inputs[-1].is_constant:
            step = Host(
                meaning=_meaning(node), inputs=inputs, outputs=tuple(outputs), site=node.origin
            )
            self._add(step, is_loaded=True)
            return
        self._body.steps.append(
            Launch(
                op=op,
                meaning=_meaning(node),
                inputs=inputs,
                outputs=tuple(outputs),
                operands=_places(None, op.operands, inputs),
                results=_places(None, op.results, outputs),
                settings=node.scope,
                site=node.origin,
                bound=node.bound,
            )
        )

    def _located(self, node: GraphNode, tag: Located, x: Array) -> None:
        """Notes where the caller has an array or wants one, and copies it there if need be."""
        where: dict[str, Any] = {"home": tag.home, "in_banks": tag.in_banks, "tiles": tag.tiles}
        where["narrowed_to"] = tag.block_float
        seen, own, (result,) = self._current(x), self._place_of(x), node.outputs
        if result.is_weight:  # it is loaded as it is wanted
            if x.stored.is_weight and where in (own, _NOWHERE):
                self._alias(node, [x], [x.extent])
            else:
                placed = own if where == _NOWHERE else where
                y = self._new(result, **placed, is_placed=placed != _NOWHERE)
                step = Host(meaning=_meaning(node), inputs=(x,), outputs=(y,), site=node.origin)
                self._add(step, is_loaded=True)
            return
        is_reshaped = tag.home and tag.home.shard and seen.stored_shape() != x.shape
        is_fixed = seen.stored.is_placed or own["tiles"] or is_reshaped
        can_be_put = x.stored in self._launched and not is_fixed
        if not tag.is_result or (not x.is_broadcast and (can_be_put or own == where)):
            self._change(x, **where, is_placed=where != _NOWHERE or tag.is_result)
            self._alias(node, [x], [x.extent])
            return
        copy = dataclasses.replace(node, name="copy", params={}, outputs=list(node.outputs))
        self._kernel(copy, (x,), **where, is_placed=True, is_constant=False)

    def _control(self, node: GraphNode, inputs: tuple[Array, ...]) -> None:
        fields: dict[str, Any] = {"site": node.origin}
        if node.name == "while":
            self._loop(node)
            return
        has_prelude = node.name == "shard_map"
        bodies = tuple(self.plan(body, has_prelude=has_prelude) for body in node.regions)
        fields |= {
            "inputs": inputs,
            "outputs": tuple(map(self._new, node.outputs)),
            "bodies": bodies,
        }
        if node.name == "cond":
            self._body.steps.append(Branch(taken=node.params["taken"], **fields))
        else:
            self._body.steps.append(OnEachChip(**fields))

    def _loop(self, node: GraphNode) -> None:
        """What a loop changes in place stays in its input's memory. The rest has its own."""
        test, body = (self.plan(each) for each in node.regions)
        given, inputs, outputs = [self._arrays[x] for x in node.inputs], list[Array](), []
        captured = [x for each in (test, body) for step in each.body for x in step.reads()]
        for place, (x, y) in enumerate(zip(given, node.outputs, strict=True)):
            is_in_place = body.results[place].stored is body.arguments[place] and _can_be_changed(x)
            others = (*inputs, *given[place + 1 :], *captured)
            is_shared = any(each.stored is x.stored for each in others)
            inputs.append(self._own_copy(node, place, is_shared=is_shared) if is_in_place else x)
            outputs.append(self._new(y, base=inputs[-1].stored if is_in_place else None))
        arrays: dict[str, Any] = {"inputs": tuple(inputs), "outputs": tuple(outputs)}
        loop = Loop(bodies=(test, body), trips=node.params["trips"], site=node.origin, **arrays)
        self._body.steps.append(loop)


def _meaning(node: GraphNode) -> Meaning:
    name = (
        "cast"
        if node.name in (FREE_CAST, WRITTEN_CAST)
        else node.params.get("collective", node.name)
    )
    params = {} if "tag" in node.params else node.params
    return node.meaning or Ordinary(name, params, types_of(node.outputs))


def _extent(node: GraphNode, y: Value, inputs: Sequence[Array]) -> dict[str, Any]:
    """An elementwise op of broadcasts works only on what they are made from."""
    if node.name == "constant" and y.scalar is not None:
        return {"narrow_shape": (1,) * len(y.shape)}
    if node.name in ELEMENTWISE and inputs:
        return {"narrow_shape": np.broadcast_shapes(*(x.extent for x in inputs))}
    return {}


def _contents(x: Array) -> Hashable:
    """Returns a key that is equal for two views of the prelude's which hold the same elements."""
    if x.scalar is not None:
        return x.scalar, x.dtype
    is_whole = math.prod(x.extent) == x.stored.size and x.dtype == x.stored.dtype
    return (x.stored, x.shape, x.extent) if is_whole else x


def _places(
    given: tuple[int, ...] | None, tensors: Sequence[object], arrays: Sequence[Array]
) -> tuple[int, ...]:
    return tuple(range(min(len(tensors), len(arrays)))) if given is None else given


def _is_hosts(x: Array) -> bool:
    """Arithmetic on plain scalars is the host's own."""
    most = _LARGEST_KEY if "int" in x.dtype else 1
    return math.prod(x.extent) <= most and not x.stored.tiles


def _can_be_changed(x: Array) -> bool:
    return not (x.is_broadcast or x.stored.is_constant or x.stored.is_weight) and x.size > 1


def _on_one_set_of_tiles(inputs: Sequence[Array]) -> list[Array]:
    """Returns the inputs that vary along their first axis, if they are all on the same tiles."""
    varying = [x for x in inputs if x.extent[:1] not in ((), (1,)) or x.stored.tiles]
    places = {x.stored.tiles for x in varying}
    return varying if len(places) == 1 and places.pop() else []
