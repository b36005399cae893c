"""tt-lang's functions that make blocks, choose between them and change their shapes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tessella._integers import checked_integer
from tessella.errors import _ArgumentError
from tessella.ttl import _arithmetic
from tessella.ttl._blocks import (
    Block,
    checked_axes,
    compute_thread,
    evaluated,
    mapped,
    priced,
    unpacked_by_matrix_unit,
)

__all__ = ["broadcast", "fill", "mask", "mask_posinf", "squeeze", "transpose", "unsqueeze", "where"]


def broadcast(block: Block, dims: Sequence[int], shape: Sequence[int]) -> Block:
    """Repeats a block along axes of one tile. Along the last two, the first element is repeated."""
    thread, shape = compute_thread(block), tuple(shape)
    axes = checked_axes(thread, dims, len(block.shape))
    if block.shape != tuple(1 if axis in axes else size for axis, size in enumerate(shape)):
        raise thread.fault(
            _ArgumentError,
            f"broadcasts {block.shape} tiles to {shape} along {list(dims)}; those axes must have "
            "one tile, and the others must agree",
        )
    formats = unpacked_by_matrix_unit(thread, block)
    made = evaluated(thread, shape, _arithmetic.spread, [block], axes, shape)
    return priced(made, "copy", len(made), formats)


def fill(value: float, shape: Sequence[int]) -> Block:
    """Returns a block of that many tiles, with one value in every element."""
    thread, sizes = compute_thread(), tuple(checked_integer("a size", each, 1) for each in shape)
    bits = int(np.float32(float(value)).view(np.int32))
    made = evaluated(thread, sizes, _arithmetic.filled, [], number=bits)
    return priced(made, "abs", len(made), ())  # which is the shortest of the vector unit's routines


def mask(expr: Block, mask_blk: Block) -> Block:
    """Returns zero where the mask is 1, and the block elsewhere."""
    return mapped("select", _masked, [expr, mask_blk], 0)


def mask_posinf(expr: Block, mask_blk: Block) -> Block:
    """Returns infinity where the mask is 1, and the block elsewhere."""
    return mapped("select", _masked, [expr, mask_blk], np.inf)


def where(condition: Block, true_value: Block, false_value: Block) -> Block:
    """Returns the first value where the condition is exactly 1, and the second elsewhere."""
    return mapped("select", _chosen, [condition, true_value, false_value])


def squeeze(block: Block, dims: Sequence[int]) -> Block:
    """Removes axes of one tile from a block's shape."""
    thread = compute_thread(block)
    axes = checked_axes(thread, dims, len(block.shape))
    if any(block.shape[axis] != 1 for axis in axes):
        raise thread.fault(
            _ArgumentError, f"squeezes {list(dims)} of {block.shape}, which are not 1"
        )
    return block._reshaped(tuple(n for axis, n in enumerate(block.shape) if axis not in axes))


def unsqueeze(block: Block, dims: Sequence[int]) -> Block:
    """Adds axes of one tile, at those places of the new shape."""
    thread, shape = compute_thread(block), list(block.shape)
    for axis in checked_axes(thread, dims, len(shape) + len(dims)):
        shape.insert(axis, 1)
    return block._reshaped(tuple(shape))


def transpose(block: Block) -> Block:
    """Transposes a block of two axes: its tiles, and the elements of each."""
    thread = compute_thread(block)
    if len(block.shape) != 2:
        raise thread.fault(_ArgumentError, f"transposes {block.shape} tiles; squeeze to two axes")
    formats = unpacked_by_matrix_unit(thread, block)
    made = evaluated(thread, block.shape[::-1], _arithmetic.transposed, [block])
    return priced(made, "transpose", len(made), formats)


def _masked(x: Any, hidden: Any, value: Any) -> Any:
    return jnp.where(hidden == 1, value, x)


def _chosen(condition: Any, x: Any, y: Any) -> Any:
    return jnp.where(condition == 1, x, y)
