"""A decoder-only transformer in JAX, with every norm and residual add on Tessella's kernels."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import tessella as ts
from tessella.errors import _ArgumentError
from tessella.llm._architecture import Architecture
from tessella.llm._attention import Attend, attend_in_full
from tessella.llm._formats import Formats


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A callable pytree of weights, from `load_model`. Pass it to `jax.jit` as an argument."""

    _weights: dict[str, Any] = dataclasses.field(repr=False)
    """Those of the layers are stacked, so that one layer is compiled. Matrices are [K, N], and
    the columns of `qkv` go by key-value head: its queries, its key, its value."""
    _architecture: Architecture = dataclasses.field(metadata={"static": True})
    _formats: Formats = dataclasses.field(metadata={"static": True})

    def __call__(self, tokens: ArrayLike, *, ops: ModuleType = ts) -> jax.Array:
        """Float32 logits [..., length, vocabulary] for ids [..., length], with no cache.

        Args:
            tokens: under `jax.jit`, where it cannot be refused, an unknown id gives NaN.
            ops: `tessella`, on the default device, or `tessella.reference`.
        """
        shapes = self._architecture
        ids = checked_tokens(tokens, shapes.vocabulary, shapes.max_positions)
        rows = jnp.asarray(ids).reshape(-1, ids.shape[-1])
        positions = jnp.broadcast_to(jnp.arange(rows.shape[1], dtype=np.int32), rows.shape)
        y, _ = hidden_states(self, rows, positions, attend_in_full, None, ops)
        return logits_of(self, y)[..., : shapes.vocabulary].reshape(*ids.shape, -1)


def checked_tokens(tokens: Any, vocabulary: int, most: int) -> Any:
    is_traced = any(isinstance(t, jax.core.Tracer) for t in jax.tree.leaves(tokens))
    try:
        ids = jnp.asarray(tokens) if is_traced else np.asarray(tokens)
    except ValueError:
        raise _ArgumentError(f"tokens is {tokens!r:.60}; pass rows of ids of one length") from None
    length = ids.shape[-1] if ids.ndim else 0
    if not jnp.issubdtype(ids.dtype, jnp.integer) or not 1 <= length <= most:
        raise _ArgumentError(
            f"tokens is {ids.dtype} of shape {ids.shape}; pass integer ids with a last axis "
            f"of 1 to {most}"
        )
    if not is_traced and (unknown := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise _ArgumentError(f"no token has id {unknown[0]}; use ids from 0 to {vocabulary - 1}")
    return ids


def hidden_states(
    model: Model,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any,
    ops: ModuleType,
    add_chips: Callable[[jax.Array], jax.Array] = lambda x: x,
) -> tuple[jax.Array, Any]:
    """The last norm's result for [rows, length] tokens, and the cache after them.

    Args:
        add_chips: sums a partial result over the chips that the weights are split between.
    """
    shapes, weights = model._architecture, model._weights
    norm, residual_norm = (
        functools.partial(getattr(ops, prefix + name), eps=shapes.eps)
        for name in ["layer_norm" if shapes.is_gpt2 else "rms_norm"]
        for prefix in ("", "residual_")
    )
    h = weights["words"].at[tokens].get(mode="fill", wrap_negative_indices=False)
    if shapes.is_gpt2:
        h += weights["positions"].at[positions].get(mode="clip")
    rotate = (lambda x: x) if shapes.is_gpt2 else _rotation(shapes, positions)

    def layer(carried: Any, own: Any) -> Any:
        (h, y, cache), (index, window, w) = carried, own

        def linear(x: jax.Array, name: str, add: Any = lambda x: x) -> jax.Array:
            product = add(_product(x, w[name]))
            if name in shapes.biased:
                product += w[f"{name} bias"].astype(np.float32)[None, None]
            return jnp.asarray(product, x.dtype)

        group = shapes.heads // shapes.kv_heads
        qkv = linear(y, "qkv").reshape(*tokens.shape, -1, group + 2, shapes.head_size)
        q, k = jnp.split(rotate(qkv[..., :-1, :]), [group], axis=-2)
        mixed, cache = attend(q, k[..., 0, :], qkv[..., -1, :], window, index, cache)
        attended = linear(mixed.reshape(*tokens.shape, -1), "out", add_chips)
        h, y = residual_norm(h, attended, *w["mlp norm"])
        up = linear(y, "up")
        hidden = jax.nn.gelu(up) if shapes.is_gpt2 else jax.nn.silu(linear(y, "gate")) * up
        return (*residual_norm(h, linear(hidden, "down", add_chips), *w["next norm"]), cache), None

    windows = np.array([each or shapes.max_positions for each in shapes.windows], np.int32)
    layers = np.arange(shapes.layers, dtype=np.int32), windows, weights["layers"]
    (_, y, cache), _ = jax.lax.scan(layer, (h, norm(h, *weights["first norm"]), cache), layers)
    return y, cache


def logits_of(model: Model, y: jax.Array) -> jax.Array:
    """Over the padded vocabulary, or this chip's part of it."""
    return _product(y, model._weights["head"])


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(x.astype(np.float32), weight.astype(np.float32), precision="highest")


def _rotation(shapes: Architecture, positions: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """RoPE on [rows, length, key-value heads, heads, size], which pairs the two halves."""
    angles = positions.astype(np.float32)[..., None] * _frequencies(shapes)[None, None]
    cos, sin = (f(angles)[:, :, None, None] for f in (jnp.cos, jnp.sin))

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x.astype(np.float32), 2, axis=-1)
        turned = first * cos - second * sin, second * cos + first * sin
        return jnp.concatenate(turned, -1).astype(x.dtype)

    return rotate


def _frequencies(shapes: Architecture) -> np.ndarray:
    """Llama 3 slows the long waves by `factor`, keeps the short ones, and blends between."""
    frequencies = shapes.rope_theta ** -(np.arange(0, shapes.head_size, 2) / shapes.head_size)
    factor, *blend = shapes.rope_scaling or (1.0,)
    kept: Any = 0
    if blend:
        low, high, original = blend
        kept = np.interp(original * frequencies / (2 * np.pi), [low, high], [0, 1])
    return np.asarray(frequencies * (kept + (1 - kept) / factor), np.float32)
