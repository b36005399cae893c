"""Reads an offloaded function's StableHLO into a graph. A function is read anew for each call."""

import dataclasses
import functools
from typing import Any

from jax.extend.mlir.dialects import stablehlo

from tessella.compiler import _hlo
from tessella.core import _tags
from tessella.core._scope import Settings, settings_of
from tessella.core.graph._graph import Graph, GraphNode, Value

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
_LISTS = {
    "transpose": {"permutation": "permutation"},
    "broadcast_in_dim": {"broadcast_dimensions": "broadcast_dimensions"},
    "slice": {name: name for name in ("start_indices", "limit_indices", "strides")},
    "rev": {"dimensions": "dimensions"},
}
"""Each op's parameters that are lists, with the attributes that hold them."""


def from_stablehlo(symbols: Any, function: str, settings: Settings) -> Graph:
    return _Importer(symbols).function(function, settings)


class _Importer:
    def __init__(self, symbols: Any) -> None:
        self._symbols = symbols
        self._type = functools.cache(_hlo.shape_and_dtype)

    def function(self, name: str, settings: Settings) -> Graph:
        (block,) = _hlo.blocks(self._symbols[name].operation)
        return self._block(block, settings_of(name) or settings, {})

    def _replaced(self, name: str, tag: Any, settings: Settings) -> Graph:
        options = {name: getattr(tag, name) for name in ("math_fidelity", "fp32_accumulate")}
        graph = self.function(name, dataclasses.replace(settings, **options))
        own = dataclasses.replace(tag)  # each kernel's nodes have one of their own
        for node in graph.flat():
            node.bound_as = own
        return graph

    def _value(self, value: _hlo.Value) -> Value:
        return Value(*self._type(value.type), origin=value.type)

    def _block(self, block: _hlo.Block, settings: Settings, values: dict[Any, Value]) -> Graph:
        *ops, end = _hlo.operations(block)
        arguments = [values.setdefault(a, self._value(a)) for a in block.arguments]
        nodes = [self._node(op, settings, values) for op in ops]
        return Graph(arguments, nodes, [values[each] for each in end.operands])

    def _node(self, op: _hlo.Operation, settings: Settings, values: dict[Any, Value]) -> GraphNode:
        composite, inputs = _hlo.composite_name(op), [values[each] for each in op.operands]
        name = (composite if composite.startswith("chlo.") else op.name).partition(".")[2]
        name, regions = _NAMES.get(name, name), []
        outputs = [values.setdefault(r, self._value(r)) for r in op.results]
        if replaced := _hlo.replaced_function(op, self._symbols):
            name, regions = "call", [self._replaced(replaced, _tags.tag_of(op), settings)]
        elif composite in (_tags.COMPOSITE, _hlo.SHADOW):
            name = "tagged"
        elif name == "call":
            regions = [self.function(_hlo.callee(op), settings)]
        elif name in ("while", "cond", "shard_map"):
            values |= _unchanged(op, inputs) if name == "while" else {}
            regions = [self._block(block, settings, values) for block in _hlo.blocks(op)]
        elif any(min(each.shape, default=0) < 0 for each in (*inputs, *outputs)):
            name = "unsized"
        elif name == "reduce" and len(outputs) == 1 and _is_over_a_batch_of_one(op, inputs[0]):
            name, inputs = "reshape", inputs[:1]
        elif name == "slice" and outputs[0].shape == inputs[0].shape:  # as in a split into one
            name = "reshape"
        elif name in ("constant", "iota"):  # any other constant is data, such as weights
            outputs[0].scalar = _hlo.splat(op) if name == "constant" else None
            outputs[0].is_constant = name == "iota" or outputs[0].scalar is not None
        return GraphNode(name, inputs, outputs, _params(name, op), regions, op, settings)


def _is_over_a_batch_of_one(reduce: _hlo.Operation, x: Value) -> bool:
    """As the gradient of a broadcast may be. A port launches a sum along rows, however short."""
    return all(x.shape[i] == 1 and i < len(x.shape) - 1 for i in reduce.attributes["dimensions"])


def _unchanged(loop: _hlo.Operation, inputs: list[Value]) -> dict[Any, Value]:
    """What a loop never changes is the same value inside."""
    *_, body = blocks = _hlo.blocks(loop)
    carried = enumerate(zip(_hlo.operations(body)[-1].operands, body.arguments, strict=True))
    return {b.arguments[i]: inputs[i] for i, (new, old) in carried if new == old for b in blocks}


def _params(name: str, op: _hlo.Operation) -> dict[str, Any]:
    if name == "tagged":
        return {"tag": _tags.tag_of(op)}
    if name == "compare":
        return {"direction": _hlo.direction(op)}
    dialect: Any = stablehlo
    if name in ("iota", "sort", "concatenate"):
        return {
            "dimension": _hlo.attribute(op, "iota_dimension" if name == "iota" else "dimension")
        }
    if name == "reduce":
        return {"axes": tuple(op.attributes["dimensions"]), "by": _combiner(op)}
    if name in ("reduce_window", "select_and_scatter"):
        rank = len(op.attributes["window_dimensions"])
        steps = ("window_dimensions", "window_strides", "window_dilations")
        return {"by": _combiner(op), **{each: _steps(op, each, rank) for each in steps}}
    if name == "convolution":
        axes = dialect.ConvDimensionNumbers(op.attributes["dimension_numbers"])
        steps, rank = (
            ("window_strides", "lhs_dilation", "rhs_dilation"),
            len(axes.input_spatial_dimensions),
        )
        orders = (
            (
                axes.input_batch_dimension,
                axes.input_feature_dimension,
                *axes.input_spatial_dimensions,
            ),
            (
                axes.kernel_output_feature_dimension,
                axes.kernel_input_feature_dimension,
                *axes.kernel_spatial_dimensions,
            ),
            (
                axes.output_batch_dimension,
                axes.output_feature_dimension,
                *axes.output_spatial_dimensions,
            ),
        )
        own = {
            "dimension_numbers": orders,
            "feature_group_count": _hlo.attribute(op, "feature_group_count"),
        }
        return own | {each: _steps(op, each, rank) for each in steps}
    if name == "dot_general":
        axes = dialect.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        numbers = tuple(
            tuple(tuple(getattr(axes, f"{side}_{kind}_dimensions")) for side in ("lhs", "rhs"))
            for kind in ("contracting", "batching")
        )
        return {"dimension_numbers": numbers}
    return {key: tuple(op.attributes[held]) for key, held in _LISTS.get(name, {}).items()}


def _combiner(reduction: _hlo.Operation) -> str:
    first = _hlo.operations(_hlo.blocks(reduction)[0])[0].name
    return {"stablehlo.add": "sum", "stablehlo.maximum": "max"}.get(first, first)


def _steps(op: _hlo.Operation, name: str, rank: int) -> tuple[int, ...]:
    return tuple(op.attributes[name]) if name in op.attributes else (1,) * rank
