"""Textbook `jax.numpy` twins of Tessella's ops, to compare them with.

They take the same arguments as the ops and keep a placement, but simulate nothing: `strategy`
and `interpret` change nothing, and every floating-point type is accepted.
"""

from typing import Any

import jax
import jax.numpy as jnp

from tessella.arrays._placement import device_of, is_placed
from tessella.arrays._tile_sharded import TileShardedArray
from tessella.chips._catalog import DeviceLike
from tessella.errors import UnsupportedError

__all__ = ["cycle_count", "layer_norm", "residual_layer_norm"]


def layer_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: None = None,
) -> Any:
    """(x - mean) / sqrt(variance + eps) * gamma + beta over the last axis, in float32 or wider."""
    values = _widened(x, x)
    centred = values - values.mean(-1, keepdims=True)
    y = centred / jnp.sqrt((centred * centred).mean(-1, keepdims=True) + float(eps))
    if gamma is not None:
        y = y * _widened(gamma, x)
    if beta is not None:
        y = y + _widened(beta, x)
    return _like(x, y)


def residual_layer_norm(
    x: Any,
    residual: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    gate: Any = None,
    write_h: bool = True,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: DeviceLike = None,
    interpret: bool = False,
    memory_config: None = None,
) -> tuple[Any, Any]:
    """h = x + residual * gate, rounded to x's dtype, and its `layer_norm`."""
    update = _widened(residual, x)
    if gate is not None:
        update = update * _widened(gate, x)
    h = _like(x, _widened(x, x) + update)
    return h if write_h else None, layer_norm(h, gamma, beta, eps=eps)


def cycle_count(*xs: Any, sync: bool = False, device: DeviceLike = None) -> tuple[Any, ...]:
    """Returns `xs`, and a counter that reads zero."""
    leaves = jax.tree.leaves(xs, is_leaf=is_placed)
    chip = device_of(xs, device)
    tiles = leaves[0].tiles if leaves and is_placed(leaves[0]) else range(chip.num_tiles)
    return *xs, TileShardedArray(jnp.zeros((len(tiles), 2), jnp.uint32), tiles, chip)


def _values(x: Any) -> jax.Array:
    array: jax.Array = x.array if is_placed(x) else jnp.asarray(x)
    return array


def _widened(operand: Any, x: Any) -> jax.Array:
    """`operand` in the working precision, with its axes lined up with those of `x`."""
    values, like = _values(operand), _values(x)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        raise UnsupportedError(f"x is {like.dtype}; cast it with x.astype(jnp.float32)")
    if is_placed(operand) and is_placed(x):
        after_tiles = operand._tile_axis + 1
        row_axes = range(after_tiles, after_tiles + x._shard_rank - operand._shard_rank)
        values = jnp.expand_dims(values, tuple(row_axes))
    values = jnp.expand_dims(values, tuple(range(like.ndim - values.ndim)))
    return values.astype(like.dtype if like.dtype.itemsize > 4 else jnp.float32)


def _like(x: Any, values: jax.Array) -> Any:
    values = values.astype(_values(x).dtype)
    return x._holding(values) if is_placed(x) else values
