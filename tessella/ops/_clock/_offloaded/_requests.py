"""From an offloaded function to the stock kernel that each of its ops asks for."""

import dataclasses
import math
from typing import Any

from jax.extend.mlir.dialects import stablehlo

from tessella.kernels.stock._request import Array, StockRequest
from tessella.ops._clock._offloaded._fusions import fused
from tessella.ops._clock._offloaded._graph import (
    COPIES,
    ELEMENTWISE,
    Graph,
    Pricing,
    View,
    Work,
)
from tessella.ops._clock._offloaded._scope import Scope

_KERNELS = ELEMENTWISE | {"dot_general": "matmul"} | dict.fromkeys((*COPIES, "reshape"), "copy")


def pricing_of(symbols: Any, function: str, scope: Scope) -> Pricing:
    graph = Graph(symbols)
    pricing, results = graph.function(function, scope)
    graph.store(results)
    for work in fused(graph.works):
        work.entry.request = _request(work)
    return pricing


def _array(view: View, shape: tuple[int, ...] | None = None) -> Array:
    where = view.stored.location
    dtype = where.block_float or view.stored.dtype
    return Array(view.shape if shape is None else shape, dtype, where.home, where.in_banks)


def _request(work: Work) -> StockRequest:
    name, scope, axes = _KERNELS.get(work.name, work.name), work.scope, tuple[int, ...]()
    operands, result = [_array(each) for each in work.inputs], _array(work.result)
    if name == "matmul":
        *operands, result = _as_matrices(work)
    elif name in ("reduce", "transpose"):
        axes = tuple(work.op.attributes["dimensions" if name == "reduce" else "permutation"])
        operands = [_array(work.inputs[0], tuple(work.op.operands[0].type.shape))]
    elif name == "softmax":
        axes = (len(result.shape) - 1,)
    elif name in ("copy", "gather"):  # it reads as much as it writes, and updates in place
        source = work.inputs[work.name == "dynamic_update_slice"]
        shape = source.shape if work.name == "dynamic_update_slice" else result.shape
        operands, result = [_array(source, shape)], _array(work.result, shape)
    request = StockRequest(
        name=name,
        operands=tuple(operands),
        result=result,
        device=scope.device,
        axes=tuple(sorted(axes)) if name == "reduce" else axes,
        math_fidelity=scope.math_fidelity,
        fp32_accumulate=scope.fp32_accumulate,
        max_cores=scope.max_cores,
    )
    return _on_tiles(work, request) or request


def _as_matrices(work: Work) -> tuple[Array, Array, Array]:
    """The axes are taken to be in the order that the kernel needs."""
    dialect: Any = stablehlo
    axes = dialect.DotDimensionNumbers(work.op.attributes["dot_dimension_numbers"])
    left, right = (value.type.shape for value in work.op.operands)
    batch = math.prod(left[axis] for axis in axes.lhs_batching_dimensions)
    k = math.prod(left[axis] for axis in axes.lhs_contracting_dimensions)
    m, n = (math.prod(shape) // max(batch * k, 1) for shape in (left, right))
    a, b = work.inputs
    return _array(a, (batch, m, k)), _array(b, (batch, k, n)), _array(work.result, (batch, m, n))


def _on_tiles(work: Work, request: StockRequest) -> StockRequest | None:
    """The same for one tile's shards, if the op keeps each tile to its own."""
    varying = [
        view
        for view in work.inputs
        if view.shape[:1] not in ((), (1,)) or view.stored.location.tiles
    ]
    places = {view.stored.location.tiles for view in varying}
    if len(places) != 1 or not (tiles := places.pop()) or request.name in ("copy", "gather"):
        return None
    across = request.name == "reduce" and 0 in request.axes
    mixes = 0 in request.axes and request.name == "softmax"
    mixes |= request.name == "transpose" and request.axes[0] != 0
    if request.name == "matmul":
        dialect: Any = stablehlo
        axes = dialect.DotDimensionNumbers(work.op.attributes["dot_dimension_numbers"])
        mixes = not axes.lhs_batching_dimensions[:1] == axes.rhs_batching_dimensions[:1] == [0]
    elif any(view.shape[:1] != (len(tiles),) for view in varying):
        return None
    if mixes:
        return None

    def shard(array: Array) -> Array:
        first, *rest = array.shape or (1,)
        return dataclasses.replace(array, shape=(max(first // len(tiles), 1), *rest))

    if not across:
        work.result.stored.location = varying[0].stored.location
    return dataclasses.replace(
        request,
        operands=tuple(map(shard, request.operands)),
        result=request.result if across else shard(request.result),
        tiles=tiles,
        across_tiles=across,
    )
