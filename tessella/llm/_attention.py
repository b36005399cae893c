"""Causal attention: over a whole sequence, or over a paged cache that it also writes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._integers import ceil_div
from tessella.core._conversions import converted

Attend = Callable[..., tuple[jax.Array, Any]]
"""Takes q [rows, length, key-value heads, group, size], k and v without the group, the layer's
window and index, and the cache. Returns the mixed values, shaped as q, and the cache."""

_KEYS_AT_ONCE = 128
_MASKED = np.finfo(np.float32).min


def attend_in_full(
    q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array, layer: jax.Array, cache: Any
) -> tuple[jax.Array, Any]:
    positions = jnp.arange(q.shape[1], dtype=np.int32)
    scores = jnp.where(_visible(positions[None], positions, window), _scores(q, k), _MASKED)
    return _mixed(jax.nn.softmax(scores), v).astype(q.dtype), cache


def attend_in_pages(table: jax.Array, positions: jax.Array, ends: jax.Array, stored: str) -> Attend:
    """The cache is two pools [layers, blocks, key-value heads, block size, size].

    Args:
        table: each row's blocks in order, then -1.
        ends: how many real tokens each row has. Nothing past them is written or read.
    """

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, window: jax.Array, layer: jax.Array, pools: Any
    ) -> tuple[jax.Array, Any]:
        blocks, block_size = pools[0].shape[1], pools[0].shape[3]
        targets = jnp.take_along_axis(table, positions // block_size, 1, mode="clip")
        targets = jnp.where((positions < ends[:, None]) & (targets >= 0), targets, blocks)
        pools = tuple(
            pool.at[layer, targets, :, positions % block_size].set(
                converted(x.astype(np.float32), stored, on_device=True).astype(pool.dtype),
                mode="drop",
            )
            for pool, x in zip(pools, (k, v), strict=True)
        )
        step = max(_KEYS_AT_ONCE // block_size, 1)

        def add_keys(index: jax.Array, so_far: Any) -> Any:
            largest, total, mixed = so_far
            columns = index * step + np.arange(step, dtype=np.int32)
            sources = jnp.maximum(table.at[:, columns].get(mode="clip"), 0)
            where = index * step * block_size + np.arange(step * block_size, dtype=np.int32)
            # A block's tail holds what its last owner left there, which may be NaN.
            is_own = (where[None] < ends[:, None])[..., None, None]
            keys, values = (
                jnp.where(is_own, x.swapaxes(2, 3).reshape(len(x), -1, *k.shape[2:]), 0)
                for x in (pool[layer, sources] for pool in pools)
            )
            visible = _visible(positions, where, window)
            scores = jnp.where(visible, _scores(q, keys), _MASKED)
            raised = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights = jnp.where(visible, jnp.exp(scores - raised), 0)
            kept = jnp.exp(largest - raised)
            total = total * kept + weights.sum(-1, keepdims=True)
            return raised, total, mixed * kept + _mixed(weights, values)

        zeros = jnp.zeros_like(q, np.float32)
        start = zeros[..., :1] + _MASKED, zeros[..., :1], zeros
        trips = ceil_div(ends.max(), step * block_size)  # type: ignore[arg-type]
        _, total, mixed = jax.lax.fori_loop(np.int32(0), trips, add_keys, start)
        return (mixed / jnp.maximum(total, 1)).astype(q.dtype), pools

    return attend


def _visible(queries: jax.Array, keys: jax.Array, window: jax.Array) -> jax.Array:
    back = queries[:, :, None, None, None] - keys[None, None, None, None]
    return (back >= 0) & (back < window)


def _scores(q: jax.Array, k: jax.Array) -> jax.Array:
    q, k = q.astype(np.float32), k.astype(np.float32)
    scale = np.float32(q.shape[-1] ** -0.5)
    return jnp.einsum("bqhgd,bkhd->bqhgk", q, k, precision="highest") * scale


def _mixed(weights: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.einsum("bqhgk,bkhd->bqhgd", weights, v.astype(np.float32), precision="highest")
