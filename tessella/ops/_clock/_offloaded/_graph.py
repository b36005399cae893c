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
from tessella.kernels._map import MapRequest
from tessella.kernels._request import CollectiveRequest, NormRequest, ReshardRequest
from tessella.kernels.stock._request import StockRequest
from tessella.ops import _tags
from tessella.ops._clock import _hlo
from tessella.ops._clock._hlo import Block, Operation, Value
from tessella.ops._clock._offloaded._folding import folded
from tessella.ops._clock._offloaded._scope import Scope, scope_of
from tessella.sim._stock_prices import SIMPLE

_LIKE_EXP = (
    *("log", "log_plus_one", "exponential_minus_one", "erf", "erfc", "sine", "cosine", "power"),
)
ELEMENTWISE = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "square": "mul",
    "fma": "mul",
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
        self._broadcasts: dict[View, Work] = {}

    def store(self, results: Sequence[View]) -> None:
        """A broadcast is free only while kernels read through it."""
        use(results)
        self.works += dict.fromkeys(filter(None, map(self._broadcasts.get, results)))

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
            return self._tagged(op, scope, inputs, views)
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
            entry = Entry(is_free=True)
            if name == "broadcast_in_dim" and _is_broadcast(free[0], op.results[0]):
                whole = View(Stored(free[0].stored.dtype), tuple(op.results[0].type.shape))
                self._broadcasts[free[0]] = Work("reshape", free, whole, op, scope, entry)
            return entry
        if len(op.results) != 1 or name not in (*ELEMENTWISE, *_OTHER_KERNELS, "reshape"):
            return self._opaque(op, scope, inputs, views)
        shape = tuple(op.results[0].type.shape)
        if name in ELEMENTWISE:
            shape = np.broadcast_shapes(*(each.shape for each in inputs))
        result = views[op.results[0]] = View(Stored(_hlo.dtype_of(op.results[0])), shape)
        entry = Entry(is_free=True)
        if name in (*COPIES, "transpose", "gather", "reshape"):
            result.stored.location = _tags.Located(
                block_float=inputs[0].stored.location.block_float
            )
        # The compiler works out masks and the like.
        if name not in ("dot_general", "gather") and all(e.stored.is_constant for e in inputs):
            result.stored.is_constant = True
            result.stored.scalar = folded(name, [each.stored.scalar for each in inputs], op)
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
        """Control flow, whose changing values are in DRAM, or an op that has no kernel."""
        use(inputs)
        if op.name not in ("stablehlo.while", "stablehlo.case", "sdy.manual_computation"):
            return Entry()
        if op.name == "stablehlo.while":  # what the loop never changes stays where it is
            *_, body = blocks = _hlo.blocks(op)
            for i, value in enumerate(_hlo.operations(body)[-1].operands):
                if value == body.arguments[i]:
                    views |= {block.arguments[i]: inputs[i] for block in blocks}
        bodies = [self._block(block, scope, views) for block in _hlo.blocks(op)]
        for _, results in bodies:
            use(results)
        return Entry(bodies=[pricing for pricing, _ in bodies])

    def _located(
        self, tag: _tags.Located, op: Operation, scope: Scope, x: View, views: dict[Value, View]
    ) -> Entry:
        where, entry = dataclasses.replace(tag, is_result=False), Entry(is_free=True)
        own = x.stored.location
        is_own_to_place = x.stored.producer and not (own.home or own.tiles or own.in_banks)
        is_whole = not _is_broadcast(x, op.results[0])
        if not tag.is_result or (is_whole and (is_own_to_place or own == where)):
            x.stored.location, views[op.results[0]] = where, x
            return entry
        copy = View(Stored(x.stored.dtype, location=where), tuple(op.results[0].type.shape))
        views[op.results[0]] = copy
        use([x])
        self.works.append(Work("reshape", [x], copy, op, scope, entry))
        return entry

    def _tagged(
        self, op: Operation, scope: Scope, inputs: list[View], views: dict[Value, View]
    ) -> Entry:
        tag = _tags.tag_of(op)
        if isinstance(tag, _tags.Located):
            return self._located(tag, op, scope, inputs[-1], views)
        use(inputs)
        places = []
        if isinstance(tag, NormRequest):
            places = [(tag.home(name), dtype, tag.tiles) for name, dtype in tag.results]
        elif isinstance(tag, ReshardRequest | CollectiveRequest):
            places = [(tag.target, tag.dtype, None)]
        elif isinstance(tag, StockRequest):
            places = [(tag.result.home, tag.result.dtype, None)]
        elif isinstance(tag, MapRequest):
            places = [(None, "", tag.tiles)] * len(op.results)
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
        is_data = name == "constant" and scalar is None  # such as weights that fn closes over
        stored = Stored(_hlo.dtype_of(op.results[0]), is_constant=not is_data, scalar=scalar)
        return [View(stored, shape if scalar is None else (1,) * len(shape))]
    if name == "broadcast_in_dim":
        sizes = dict(zip(op.attributes["broadcast_dimensions"], inputs[0].shape, strict=True))
        return [View(inputs[0].stored, tuple(sizes.get(axis, 1) for axis in range(len(shape))))]
    if name == "convert" and op.operands[0].type == op.results[0].type:
        return inputs
    if name == "reshape":
        if math.prod(inputs[0].shape) == 1:
            return [View(inputs[0].stored, (1,) * len(shape))]
        if _is_broadcast(inputs[0], op.operands[0]):
            return _without_unit_axes(inputs[0], tuple(op.operands[0].type.shape), shape)
        widths = {math.prod(op.operands[0].type.shape[-1:]), math.prod(shape[-1:])} - {1}
        if len(widths) <= 1 or not any(width % PAGE for width in widths):
            return [View(inputs[0].stored, shape)]
    if name in ("slice", "dynamic_slice") and _takes_whole_matrices(inputs[0], op):
        return [View(inputs[0].stored, shape)]
    return []


def _is_broadcast(view: View, value: Value) -> bool:
    return math.prod(view.shape) < math.prod(value.type.shape)


def _without_unit_axes(view: View, before: tuple[int, ...], after: tuple[int, ...]) -> list[View]:
    """The reshaped view, if the reshape only adds or drops axes of size 1."""
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return []
    sizes = (own for own, size in zip(view.shape, before, strict=True) if size != 1)
    return [View(view.stored, tuple(1 if size == 1 else next(sizes) for size in after))]


def _takes_whole_matrices(view: View, op: Operation) -> bool:
    """As a scan over layers does. In DRAM that is only another address."""
    before, after = (tuple(value.type.shape) for value in (op.operands[0], op.results[0]))
    where = view.stored.location
    is_in_dram = not where.home and not where.tiles and view.shape == before
    return is_in_dram and len(before) > 2 and before[1:] == after[1:] and after[0] == 1
