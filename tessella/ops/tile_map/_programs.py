"""`tile_map`'s program: each tile makes the same passes over its own shards. It carries no data."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import size_in_bytes
from tessella.core._stock import FIDELITIES
from tessella.core._tensor import Tensor
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._building import Code
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.tile_map._op import TileMap

_SHORTEST_SHARED_SUM = 384
"""Below it, one worker finishes before six could start and combine."""
_SUM_STEPS, _RESULT_STEPS = 17, 12
"""Of a sum on one worker (Poplibs' reduction/CycleEstimationFunctions.cpp)."""


class Pass(NamedTuple):
    """It is stored as a list, so a new field goes last."""

    operation: str
    """An elementwise op, `reduce`, `matmul`, or `sequential` for work on one element at a time."""
    shape: tuple[int, ...]
    """Of the result, or of a reduction's operand; [batch, M, K, N]; or the sequential steps."""
    inputs: tuple[str, ...]
    """The dtypes of the operands that are not scalars."""
    output: str
    axes: tuple[int, ...] = ()
    times: int = 1


def bytes_on_tile(device: Device, shape: tuple[int, ...], itemsize: int) -> int:
    return _pages(shape, device._page_shape) * math.prod(device._page_shape) * itemsize


def _pages(shape: tuple[int, ...], page: tuple[int, int] = (PAGE, PAGE)) -> int:
    rows, width = math.prod(shape[:-1]), math.prod(shape[-1:])
    return ceil_div(rows, page[0]) * ceil_div(width, page[1])


def map_program(op: TileMap) -> ir.Program:
    is_ipu, shards = op.device.family == "ipu", collections.Counter(op.tiles)
    passes = op.passes
    steps = _on_ipu(passes) if is_ipu else map(_on_tensix, passes)
    code: Code = [ir.Repeat("trip", each.times, s) for each, s in zip(passes, steps, strict=True)]
    if op.fetches:
        size = size_in_bytes(math.prod(op.shape), op.dtype)
        code = [ir.Burst("shard", 1, size, "read"), ir.Barrier()]
    syncs = op.sync or op.fetches
    cohorts = [
        ir.Cohort(
            {tile: {} for tile, own in shards.items() if own == count},
            [ir.Buffer("shards and temporaries", "uint8", _room(op, count))],
            {
                "supervisor" if is_ipu else "compute thread": [
                    *[ir.Sync()] * syncs,
                    ir.Repeat("shard", count, code),
                ]
            },
        )
        for count in sorted(set(shards.values()))
    ]
    return ir.Program(op.device._page_shape, cohorts, synchronises_chip=syncs)


def _room(op: TileMap, shards: int) -> int:
    size = shards * op.shard_bytes + op.other_bytes
    return ceil_div(size, math.prod(op.device._page_shape))


def _on_ipu(passes: Sequence[Pass]) -> Iterator[Code]:
    """As in a hand-written vertex, loops of one length, and scalar work, start the workers once."""
    running = 0
    for each in passes:
        dtype, size = (*each.inputs, each.output)[0], math.prod(each.shape)
        if each.operation in ("matmul", "reduce"):
            running = 0
            yield _ipu_sums(each, dtype)
            continue
        has_scalar = each.operation in ("add", "sub", "mul") and len(each.inputs) == 1
        is_scalar = size == 1 or each.operation == "sequential"
        starts = not running or not (is_scalar or running in (1, size))
        running = max(running, 1) if is_scalar else size
        name = "scalar" if has_scalar and "float" in dtype else each.operation
        yield [ir.Operate(name, size, (dtype,), each.output, starts=starts)]


def _ipu_sums(each: Pass, dtype: str) -> Code:
    if each.operation == "reduce":
        results, terms, contiguous = vertices.reduction(Tensor(each.shape, dtype), each.axes)
    else:
        batch, m, terms, n = each.shape
        if min(m, n) > 1 and "float" in dtype:
            return vertices.products(dtype, each.output, *each.shape)
        results, contiguous = batch * m * n, True  # an accumulating instruction also multiplies
    if results * terms >= _SHORTEST_SHARED_SUM:
        return vertices.sums(dtype, results, terms, contiguous)
    steps = _SUM_STEPS + results * (_RESULT_STEPS + size_in_bytes(terms, dtype) // 8)
    return [ir.Operate("sequential", steps, (dtype,), each.output, starts=False)]


def _on_tensix(each: Pass) -> Code:
    name, pages, depth, output = each.operation, _pages(each.shape), 1, each.output
    if name == "sequential":
        return [ir.Operate(name, each.shape[0], (), None)]
    inputs, phases = each.inputs, FIDELITIES["HiFi4"]
    if name == "matmul":
        batch, *sizes = each.shape
        m, depth, n = (ceil_div(size, PAGE) for size in sizes)
        pages, inputs = batch * m * depth * n, inputs[:1]
    elif name == "reduce":
        depth = pages
    elif name == "cast":
        name = "copy" if "float" in output else "to_integer"
    elif name == "scaled_add":  # the matrix unit has no such instruction
        return _on_tensix(each._replace(operation="mul")) + _on_tensix(
            each._replace(operation="add")
        )
    return [ir.Configure(), ir.Operate(name, pages, inputs, output, phases, depth)]
