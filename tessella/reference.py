"""Textbook `jax.numpy` twins of Tessella's ops, to compare them with.

They take the same arguments as the ops and keep a placement, but simulate nothing: `strategy`
and `interpret` change nothing, and every floating-point type is accepted.
"""

from typing import Any as _Any

import jax as _jax
import jax.numpy as _jnp

from tessella.arrays._placement import common_device as _common_device
from tessella.arrays._placement import is_placed as _is_placed
from tessella.arrays._tile_sharded import TileShardedArray as _TileShardedArray
from tessella.chips._catalog import DeviceLike as _DeviceLike
from tessella.errors import UnsupportedError as _UnsupportedError

__all__ = ["cycle_count", "layer_norm", "residual_layer_norm"]


def layer_norm(
    x: _Any,
    gamma: _Any = None,
    beta: _Any = None,
    *,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: _DeviceLike = None,
    interpret: bool = False,
    memory_config: None = None,
) -> _Any:
    """(x - mean) / sqrt(variance + eps) * gamma + beta over the last axis, in float32 or wider."""
    values = _widened(x, x)
    centred = values - values.mean(-1, keepdims=True)
    y = centred / _jnp.sqrt((centred * centred).mean(-1, keepdims=True) + float(eps))
    if gamma is not None:
        y = y * _widened(gamma, x)
    if beta is not None:
        y = y + _widened(beta, x)
    return _like(x, y)


def residual_layer_norm(
    x: _Any,
    residual: _Any,
    gamma: _Any = None,
    beta: _Any = None,
    *,
    gate: _Any = None,
    write_h: bool = True,
    eps: float = 1e-5,
    strategy: str = "auto",
    device: _DeviceLike = None,
    interpret: bool = False,
    memory_config: None = None,
) -> tuple[_Any, _Any]:
    """h = x + residual * gate, rounded to x's dtype, and its `layer_norm`."""
    update = _widened(residual, x)
    if gate is not None:
        update = update * _widened(gate, x)
    h = _like(x, _widened(x, x) + update)
    return h if write_h else None, layer_norm(h, gamma, beta, eps=eps)


def cycle_count(*xs: _Any, sync: bool = False, device: _DeviceLike = None) -> tuple[_Any, ...]:
    """Returns `xs`, and a counter that reads zero."""
    leaves = _jax.tree.leaves(xs, is_leaf=_is_placed)
    chip = _common_device(((f"argument {i}", leaf) for i, leaf in enumerate(leaves)), device)
    tiles = leaves[0].tiles if leaves and _is_placed(leaves[0]) else range(chip.num_tiles)
    return *xs, _TileShardedArray(_jnp.zeros((len(tiles), 2), _jnp.uint32), tiles, chip)


def _values(x: _Any) -> _jax.Array:
    array: _jax.Array = x.array if _is_placed(x) else _jnp.asarray(x)
    return array


def _widened(operand: _Any, x: _Any) -> _jax.Array:
    """`operand` in the working precision, with its axes lined up with those of `x`."""
    values, like = _values(operand), _values(x)
    if not _jnp.issubdtype(like.dtype, _jnp.floating):
        raise _UnsupportedError(f"x is {like.dtype}; cast it with x.astype(jnp.float32)")
    if _is_placed(operand) and _is_placed(x):
        after_tiles = operand._tile_axis + 1
        row_axes = range(after_tiles, after_tiles + x._shard_rank - operand._shard_rank)
        values = _jnp.expand_dims(values, tuple(row_axes))
    values = _jnp.expand_dims(values, tuple(range(like.ndim - values.ndim)))
    return values.astype(like.dtype if like.dtype.itemsize > 4 else _jnp.float32)


def _like(x: _Any, values: _jax.Array) -> _Any:
    values = values.astype(_values(x).dtype)
    return x._holding(values) if _is_placed(x) else values
