"""Evaluates expressions by a call to their native kernel."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from tessella.chips._description import Family
from tessella.numerics._alu import NumpyAlu
from tessella.numerics._arithmetic import arithmetic_of
from tessella.numerics._expression import Extent, Node
from tessella.numerics._steering import visible_work
from tessella.numerics.native._kernel import kernel_source
from tessella.numerics.native._library import TARGET, installed
from tessella.numerics.native._passes import Passes
from tessella.numerics.native._vectors import IN_MEMORY

_STEPS_FOR_A_THREAD = 2**18
"""Operations on an element. Fewer take less time than waking it."""
_STEPS_FOR_THE_BACKGROUND = 2**26
"""Fewer are over too soon to be worth dispatching asynchronously."""

Phase = tuple[int, int]
"""A `%Phase` of the runtime."""


def evaluate_natively(
    results: Sequence[tuple[Node, str]],
    operands: Mapping[str, jax.Array],
    *,
    shape: tuple[int, ...],
    group_axes: int,
    family: Family,
) -> list[jax.Array] | None:
    """As `evaluate_exactly`, on one CPU device. None if it is left to XLA."""
    groups, (*leading, width) = shape[:group_axes], shape[group_axes:]
    passes = Passes(results, width, arithmetic_of(family, NumpyAlu()).lanes)
    dtypes = {name: operands[name].dtype.name for name in passes.inputs}
    if not (passes.can_be_compiled and dtypes and {*dtypes.values()} <= IN_MEMORY.keys()):
        return None
    if (key := installed(kernel_source(passes, dtypes, family))) is None:
        return None
    count, rows = math.prod(groups), math.prod(leading)
    shapes = {
        Extent.FULL: shape,
        Extent.PER_ROW: (*shape[:-1], 1),
        Extent.PER_COLUMN: (*groups, *(1 for _ in leading), width),
    }
    types = [jax.ShapeDtypeStruct(shapes[node.extent], dtype) for node, dtype in results]
    lanes = jax.ShapeDtypeStruct((count, min(rows, passes.lanes), width), np.float32)
    steps = math.prod(shape) * sum(node.extent == Extent.FULL for node in passes.nodes)
    first = shared(count * passes.row_units(rows), steps)
    second = shared(count * passes.column_units, lanes.size * 4 * len(passes.column_sums))
    types += [lanes] * len(passes.column_sums)
    call = call_attribute(key, rows, first, second, [t.size * t.dtype.itemsize for t in types])
    run = jax.ffi.ffi_call(TARGET, types)
    arrays = [operands[name] for name in passes.inputs]
    if steps >= _STEPS_FOR_THE_BACKGROUND:
        arrays.append(visible_work())
    return list(run(*arrays, call=call))[: len(results)]


def call_attribute(
    key: int, rows: int, first: Phase, second: Phase, result_bytes: Sequence[int]
) -> np.ndarray:
    """A `%Call` of the runtime."""
    return np.array([key, rows, *first, *second, len(result_bytes), *result_bytes], np.int64)


def shared(units: int, steps: int) -> Phase:
    return units, min(units, max(1, steps // _STEPS_FOR_A_THREAD))
