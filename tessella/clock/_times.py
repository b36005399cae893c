"""Arithmetic on times, which are NumPy arrays until data decides them and StableHLO after.

A time is int64 [2, tiles]. Row `DONE` says when each tile's work ends. Row `READY` says when it
could start the next launch, which is later by the gap between launches.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo

from tessella.compiler._hlo import Value
from tessella.core import _emit

Time = Any

DONE, READY = 0, 1
NEVER = -(2**60)
"""Added to a tile's time to leave it out of a maximum."""


def is_known(time: Time) -> bool:
    return isinstance(time, np.ndarray)


def tensor_type(*shape: int) -> Any:
    return ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(64))


def emitted(time: Time) -> Value:
    return _emit.integers(time.astype(np.int64)) if is_known(time) else time


def latest(times: Iterable[Time | None]) -> Time | None:
    result = None
    for time in {id(time): time for time in times if time is not None}.values():
        if result is None:
            result = time
        elif is_known(result) and is_known(time):
            result = np.maximum(result, time)
        else:
            result = hlo.maximum(emitted(result), emitted(time))
    return result


def shifted(time: Time, cycles: np.ndarray) -> Time:
    if is_known(time):
        return time + cycles
    return hlo.add(time, emitted(np.broadcast_to(cycles, time.type.shape)))


def slowest(time: Time, *, each_row: bool) -> Time:
    """Gives every tile the latest tile's time."""
    if is_known(time):
        return np.broadcast_to(time.max(1 if each_row else None, keepdims=True), time.shape)
    most = maximum_over(time, [1] if each_row else [0, 1])
    return hlo.broadcast_in_dim(time.type, most, [0] if each_row else [])


def maximum_over(value: Value, axes: list[int]) -> Value:
    kept = (size for axis, size in enumerate(value.type.shape) if axis not in axes)
    op = hlo.ReduceOp([tensor_type(*kept)], [value], [emitted(np.array(4 * NEVER))], axes)
    with_maximum_body(op)
    return op.results[0]


def with_maximum_body(reduction: Any) -> None:
    block = reduction.regions[0].blocks.append(tensor_type(), tensor_type())
    with ir.InsertionPoint(block):
        hlo.return_([hlo.maximum(*block.arguments)])


def counter_words(time: Time, tiles: Sequence[int]) -> Value:
    """When `tiles` are done, as uint32 [tiles, 2] with the low word first."""
    if is_known(time):
        words = np.stack(np.divmod(time[DONE, list(tiles)], 2**32)[::-1], 1).astype(np.uint32)
        return _emit.integers(words)
    runs = np.split(np.array(tiles), np.flatnonzero(np.diff(tiles) != 1) + 1)
    parts = [hlo.slice(time, [DONE, int(r[0])], [DONE + 1, int(r[-1]) + 1], [1, 1]) for r in runs]
    done = hlo.reshape(tensor_type(len(tiles)), hlo.concatenate(parts, 1))
    words_type = ir.RankedTensorType.get([len(tiles), 2], ir.IntegerType.get_unsigned(32))
    return hlo.bitcast_convert(words_type, done)
