"""Reads an offloaded function's StableHLO into a graph, with each call's ops in its place."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tessella.compiler import _collectives, _hlo
from tessella.compiler._hlo_parameters import parameters
from tessella.core import _tags
from tessella.core._meaning import Fused, Meaning, OwnKernel, Stored
from tessella.core._op import Op, PrimitiveOp
from tessella.core._patterns import descriptions
from tessella.core._scope import Settings, settings_of
from tessella.core._tags import Computed, Located, Tag
from tessella.core.exact._as_written import loaded_as, written_by
from tessella.core.graph._graph import Graph, GraphNode, Site, Value
from tessella.core.graph._rewriting import FLOW, like

_NAMES = {
    "composite": "call",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "exponential": "exp",
    "logistic": "sigmoid",
    "convert": "cast",
    "reverse": "rev",
    "bitcast_convert": "bitcast_convert_type",
    "case": "cond",
    "manual_computation": "shard_map",
}


def from_stablehlo(symbols: Any, function: str, settings: Settings) -> Graph:
    return _Importer(symbols).function(function, settings)


def described(op: Tag) -> Callable[[Graph], Any] | None:
    """Returns the function that gives a fused kernel's attributes from its body, if it has one."""
    describe = descriptions.get(op.kind)
    return functools.partial(describe, op) if describe and isinstance(op, Op) else None


class _Frame(NamedTuple):
    """The state of reading one block."""

    nodes: list[GraphNode]
    values: dict[_hlo.Value, Value]
    settings: Settings
    bound: Computed | None = None
    callers: tuple[_hlo.Operation, ...] = ()
    positions: tuple[int, ...] = ()


class _Importer:
    def __init__(self, symbols: Any, *, opens_kernels: bool = False) -> None:
        """With `opens_kernels`, a fused kernel is read as the ops that it stands for."""
        self._symbols, self._opens_kernels = symbols, opens_kernels
        self._type = functools.cache(_hlo.shape_and_dtype)
        self._meanings: dict[str, Meaning] = {}

    def function(self, name: str, settings: Settings) -> Graph:
        return self._body(self._block_of(name), _Frame([], {}, settings_of(name) or settings))

    def _block_of(self, function: str) -> _hlo.Block:
        return _hlo.blocks(self._symbols[function].operation)[0]

    def _value(self, value: _hlo.Value) -> Value:
        return Value(*self._type(value.type), origin=value.type)

    def _body(self, block: _hlo.Block, around: _Frame) -> Graph:
        """Reads a function or a region. An argument that has a value already is left out."""
        frame = around._replace(nodes=[], callers=(), positions=())
        own = [each for each in block.arguments if each not in frame.values]
        arguments = [frame.values.setdefault(each, self._value(each)) for each in own]
        return Graph(arguments, frame.nodes, self._read(block, frame))

    def _read(self, block: _hlo.Block, frame: _Frame) -> list[Value]:
        *ops, end = _hlo.operations(block)
        for position, op in enumerate(ops):
            site = Site(op, frame.callers, (*frame.positions, position))
            inputs = [frame.values[each] for each in op.operands]
            frame.values.update(zip(op.results, self._results(site, inputs, frame), strict=True))
        return [frame.values[each] for each in end.operands]

    def _results(self, site: Site, inputs: list[Value], frame: _Frame) -> Sequence[Value]:
        op = site.op
        composite = _hlo.composite_name(op)
        name = (composite if composite.startswith("chlo.") else op.name).partition(".")[2]
        name = _NAMES.get(name, name)
        if composite in (_tags.COMPOSITE, _hlo.SHADOW):
            return self._tagged(site, inputs, frame)
        if name == "call":
            return self._called(_hlo.callee(op), site, inputs, frame)
        if name == "cast" and op.operands[0].type == op.results[0].type:
            return inputs
        if name == "while":
            return self._loop(site, inputs, frame)
        outputs, params = [self._value(each) for each in op.results], dict[str, Any]()
        regions = [self._body(block, frame) for block in _hlo.blocks(op)] if name in FLOW else []
        if name == "cond":
            params = {"taken": _hlo.constant_integer(op.operands[0])}
        elif _collectives.is_collective(op):
            tag = _collectives.tag(op, self._symbols, frame.settings.device)
            name, params = "tagged", {"tag": tag, "collective": name}
        elif any(min(each.shape, default=0) < 0 for each in (*inputs, *outputs)):
            name = name if name in FLOW else "unsized"
        elif name == "slice" and outputs[0].shape == inputs[0].shape:  # as in a split into one
            return inputs
        else:
            combiner = functools.cache(lambda: self._body(_hlo.blocks(op)[0], frame))
            params = parameters(name, op, combiner)
        if name in ("constant", "iota"):  # a constant that is no splat is data, such as weights
            outputs[0].scalar = _hlo.splat(op) if name == "constant" else None
            outputs[0].is_constant = name == "iota" or outputs[0].scalar is not None
        fields: dict[str, Any] = {"settings": frame.settings, "bound": frame.bound}
        frame.nodes.append(GraphNode(name, inputs, outputs, params, regions, site, **fields))
        return outputs

    def _called(self, function: str, site: Site, inputs: list[Value], frame: _Frame) -> list[Value]:
        block = self._block_of(function)
        inside = frame._replace(
            values=dict(zip(block.arguments, inputs, strict=True)),
            settings=settings_of(function) or frame.settings,
            callers=(*site.callers, site.op),
            positions=site.positions,
        )
        return self._read(block, inside)

    def _loop(self, site: Site, inputs: list[Value], frame: _Frame) -> list[Value]:
        """What a loop never changes is not carried, but read from around it."""
        blocks = _hlo.blocks(site.op)
        ends = zip(_hlo.operations(blocks[1])[-1].operands, blocks[1].arguments, strict=True)
        carried = [place for place, (new, old) in enumerate(ends) if new != old]
        for place in set(range(len(inputs))).difference(carried):
            frame.values.update({block.arguments[place]: inputs[place] for block in blocks})
        _, body = regions = [self._body(block, frame) for block in blocks]
        body.results = [body.results[place] for place in carried]
        outputs = {place: self._value(site.op.results[place]) for place in carried}
        given, params = [inputs[place] for place in carried], {"trips": _hlo.trip_count(site.op)}
        made = list(outputs.values())
        frame.nodes.append(GraphNode("while", given, made, params, regions, site, frame.settings))
        return [outputs.get(place, x) for place, x in enumerate(inputs)]

    # Tessella's own ops

    def _tagged(self, site: Site, inputs: list[Value], frame: _Frame) -> Sequence[Value]:
        tag, computed = _tags.tag_of(site.op), _tags.computed_of(site.op)
        if computed is None:
            return self._kernel(tag, site, inputs, frame)
        # The nodes of one kernel are known by sharing this object.
        frame = frame._replace(bound=dataclasses.replace(computed))
        if computed.stored_as:
            return [self._stored(inputs[-1], loaded_as(computed.stored_as), site, frame)]
        rounds_around = isinstance(computed.kernel, Op) and not computed.has_recipe
        if rounds_around:
            own = inputs[len(inputs) - len(computed.loads) :]
            inputs[len(inputs) - len(own) :] = [
                self._stored(x, loaded_as(name), site, frame) if name else x
                for x, name in zip(own, computed.loads, strict=True)
            ]
        if isinstance(tag, Computed):
            names = "math_fidelity", "fp32_accumulate"
            options = {name: getattr(tag.kernel or tag, name) for name in names}
            inside = frame._replace(settings=dataclasses.replace(frame.settings, **options))
            results = self._called(_hlo.ops_of(site.op, self._symbols), site, inputs, inside)
        else:
            results = list(self._kernel(tag, site, inputs, frame))
        if not (rounds_around and isinstance(computed.kernel, Op)):
            return results
        rounding = written_by(computed.kernel)
        return [
            self._stored(y, rounding, site, frame) if "float" in y.dtype else y for y in results
        ]

    def _stored(self, x: Value, rounding: Any, site: Site, frame: _Frame) -> Value:
        """Adds the rounding around an op whose own arithmetic is not known."""
        y = like(x)
        fields: dict[str, Any] = {
            "settings": frame.settings,
            "bound": frame.bound,
            "meaning": Stored(rounding),
        }
        frame.nodes.append(GraphNode("stored", [x], [y], {}, [], site, **fields))
        return y

    def _kernel(self, tag: Tag, site: Site, inputs: list[Value], frame: _Frame) -> Sequence[Value]:
        if self._opens_kernels and _hlo.has_its_ops(site.op):
            return self._called(_hlo.ops_of(site.op, self._symbols), site, inputs, frame)
        outputs, function = [self._value(each) for each in site.op.results], _hlo.callee(site.op)
        if function not in self._meanings:
            self._meanings[function] = self._meaning(tag, site.op, frame.settings)
        fields: dict[str, Any] = {"bound": frame.bound, "meaning": self._meanings[function]}
        node = GraphNode(
            "tagged", inputs, outputs, {"tag": tag}, [], site, frame.settings, **fields
        )
        frame.nodes.append(node)
        return outputs

    def _meaning(self, tag: Tag, composite: _hlo.Operation, settings: Settings) -> Meaning:
        if (
            isinstance(tag, PrimitiveOp)
            and tag.holds_arithmetic
            and not _hlo.has_its_ops(composite)
        ):
            return OwnKernel(tag)

        def read() -> Graph:
            importer = _Importer(self._symbols, opens_kernels=True)
            return importer.function(_hlo.ops_of(composite, self._symbols), settings)

        body = Fused(getattr(tag, "name", tag.kind), read, described(tag))
        if isinstance(tag, Located):
            return Stored((lambda x: body.values(x)[0]) if tag.block_float else None)
        return body
