"""An offloaded function's ops as one graph, through the functions that it calls."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.kernels._request import CollectiveRequest, NormRequest, ReshardRequest
from tessella.kernels.stock._request import SIMPLE, StockRequest
from tessella.ops import _tags
from tessella.ops._clock import _hlo
from tessella.ops._clock._hlo import Block, Operation, Value
from tessella.ops._clock._offloaded._scope import Scope, scope_of

_LIKE_EXP = (
    *("log", "log_plus_one", "exponential_minus_one", "erf", "erfc", "sine", "cosine", "power"),
)
ELEMENTWISE = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "square": "mul",
    "divide": "div",
    "exponential": "exp",
    "logistic": "sigmoid",
    "convert": "cast",
    **{name: name for name in ("sqrt", "rsqrt", "tanh", *_LIKE_EXP, *SIMPLE)},
}
"""The stock kernel for each StableHLO op."""
COPIES = ("slice", "dynamic_slice", "dynamic_update_slice", "concatenate", "pad", "reverse")
_OTHER_KERNELS = ("dot_general", "reduce", "transpose", "gather", *COPIES)
_SAME_VALUES = ("sharding_constraint", "optimization_barrier", "bitcast_convert")


@dataclasses.dataclass(eq=False)
class Entry:
    """What one op of a block is. With no request, and not free, it is left to the host."""

    request: StockRequest | None = None
    is_free: bool = False
    bodies: Sequence[Pricing] = ()
    """Of its regions, or of the function that it calls."""


Pricing = Sequence[Entry]
"""By position, so that it also fits a copy of the block."""


@dataclasses.dataclass(eq=False)
class Stored:
    """An array in the chip's memory."""

    dtype: str
    producer: Work | None = None
    location: _tags.Located = dataclasses.field(default_factory=_tags.Located)
    is_constant: bool = False
    scalar: float | None = None
    uses: int = 0


@dataclasses.dataclass(frozen=True)
class View:
    stored: Stored
    shape: tuple[int, ...]
    """With 1 along the axes that it is broadcast over."""


@dataclasses.dataclass(eq=False)
class Work:
    name: str
    inputs: list[View]
    result: View
    op: Operation
    scope: Scope
    entry: Entry
    """Free, until it is given a request."""


class Graph:
    def __init__(self, symbols: Any) -> None:
        self._symbols = symbols
        self.works: list[Work] = []

    def function(
        self, name: str, scope: Scope, arguments: Sequence[View] = ()
    ) -> tuple[Pricing, list[View]]:
        (block,) = _hlo.blocks(self._symbols[name].operation)
        return self._block(block, scope, dict(zip(block.arguments, arguments, strict=False)))

    def _block(
        self, block: Block, scope: Scope, views: dict[Value, View]
    ) -> tuple[Pricing, list[View]]:
        *ops, end = _hlo.operations(block)
        pricing = [self._entry(op, scope, views) for op in ops]
        return pricing, [_view(views, value) for value in end.operands]

    def _entry(self, op: Operation, scope: Scope, views: dict[Value, View]) -> Entry:
        inputs, composite = [_view(views, value) for value in op.operands], _hlo.composite_name(op)
        name = (composite if composite.startswith("chlo.") else op.name).partition(".")[2]
        if composite in (_tags.COMPOSITE, _hlo.SHADOW):
            return self._tagged(op, inputs, views)
        if name in ("call", "composite"):
            callee = _hlo.attribute(op, _hlo.CALLEE_ATTRIBUTES[op.name])
            pricing, results = self.function(callee, scope_of(callee) or scope, inputs)
            views.update(zip(op.results, results, strict=True))
            return Entry(bodies=[pricing])
        if not all(
            isinstance(v.type, ir.RankedTensorType) and v.type.has_static_shape
            for v in (*op.operands, *op.results)
        ):
            return self._opaque(op, scope, inputs, views)
        if free := _free_views(name, op, inputs):
            views.update(zip(op.results, free, strict=True))
            return Entry(is_free=True)
        if len(op.results) != 1 or name not in (*ELEMENTWISE, *_OTHER_KERNELS, "reshape"):
            return self._opaque(op, scope, inputs, views)
        shape = tuple(op.results[0].type.shape)
        if name in ELEMENTWISE:
            shape = np.broadcast_shapes(*(each.shape for each in inputs))
        result = views[op.results[0]] = View(Stored(_hlo.dtype_of(op.results[0])), shape)
        entry = Entry(is_free=True)
        if all(each.stored.is_constant for each in inputs):  # the compiler works it out
            result.stored.is_constant = True
            result.stored.scalar = folded(name, [each.stored.scalar for each in inputs])
            return entry
        result.stored.producer = Work(name, inputs, result, op, scope, entry)
        use(inputs)
        # Arithmetic on plain scalars is the host's own.
        if any(math.prod(e.shape) > 1 or e.stored.location.tiles for e in (*inputs, result)):
            self.works.append(result.stored.producer)
        return entry

    def _opaque(
        self, op: Operation, scope: Scope, inputs: list[View], views: dict[Value, View]
    ) -> Entry:
        """Control flow, whose arguments and results are in DRAM, or an op that has no kernel."""
        use(inputs)
        if op.name not in ("stablehlo.while", "stablehlo.case", "sdy.manual_computation"):
            return Entry()
        bodies = [self._block(block, scope, views) for block in _hlo.blocks(op)]
        for _, results in bodies:
            use(results)
        return Entry(bodies=[pricing for pricing, _ in bodies])

    def _tagged(self, op: Operation, inputs: list[View], views: dict[Value, View]) -> Entry:
        tag = _tags.tag_of(op)
        if isinstance(tag, _tags.Located):
            inputs[-1].stored.location, views[op.results[0]] = tag, inputs[-1]
            return Entry(is_free=True)
        use(inputs)
        places = []
        if isinstance(tag, NormRequest):
            places = [(tag.home(name), dtype, tag.tiles) for name, dtype in tag.results]
        elif isinstance(tag, ReshardRequest | CollectiveRequest):
            places = [(tag.target, tag.dtype, None)]
        elif isinstance(tag, StockRequest):
            places = [(tag.result.home, tag.result.dtype, None)]
        for value, (home, dtype, tiles) in zip(op.results, places, strict=False):
            block_float = dtype if dtype in BLOCK_FLOATS else None
            _view(views, value).stored.location = _tags.Located(
                home=home, block_float=block_float, tiles=tiles
            )
        return Entry()


def use(views: Sequence[View]) -> None:
    for view in views:
        view.stored.uses += 1


def _view(views: dict[Value, View], value: Value) -> View:
    if value not in views:
        is_array = isinstance(value.type, ir.RankedTensorType)
        shape = tuple(value.type.shape) if is_array else ()
        views[value] = View(Stored(_hlo.dtype_of(value) if is_array else "uint8"), shape)
    return views[value]


def _free_views(name: str, op: Operation, inputs: list[View]) -> list[View]:
    """The results of an op that moves no data. Empty for any other."""
    if name in _SAME_VALUES and len(inputs) == len(op.results):
        return (
            inputs
            if name != "bitcast_convert"
            else [View(inputs[0].stored, tuple(op.results[0].type.shape))]
        )
    shape = tuple(op.results[0].type.shape) if len(op.results) == 1 else ()
    if name in ("constant", "iota"):
        scalar = _hlo.splat(op) if name == "constant" else None
        stored = Stored(_hlo.dtype_of(op.results[0]), is_constant=True, scalar=scalar)
        return [View(stored, shape if scalar is None else (1,) * len(shape))]
    if name == "broadcast_in_dim":
        sizes = dict(zip(op.attributes["broadcast_dimensions"], inputs[0].shape, strict=True))
        return [View(inputs[0].stored, tuple(sizes.get(axis, 1) for axis in range(len(shape))))]
    if name == "convert" and op.operands[0].type == op.results[0].type:
        return inputs
    if name == "reshape":
        if math.prod(inputs[0].shape) == 1:
            return [View(inputs[0].stored, (1,) * len(shape))]
        widths = {math.prod(op.operands[0].type.shape[-1:]), math.prod(shape[-1:])} - {1}
        if len(widths) <= 1 or not any(width % PAGE for width in widths):
            return [View(inputs[0].stored, shape)]
    return []


_erf = np.vectorize(math.erf)
_NUMPY: dict[str, Any] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "negate": np.negative,
    "square": np.square,
    "power": np.power,
    "exponential": np.exp,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "convert": np.positive,
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}


def folded(name: str, operands: Sequence[Any]) -> Any:
    """The op's value, if it and its operands' values are known here."""
    if name not in _NUMPY or any(each is None for each in operands):
        return None
    with np.errstate(all="ignore"):
        return _NUMPY[name](*operands)
