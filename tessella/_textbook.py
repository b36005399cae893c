"""Matmul, softmax, attention and convolution on plain arrays, in float32 or wider."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella._integers import checked_integer
from tessella.errors import _ArgumentError

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "gelu_approx": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


def matmul(a: jax.Array, b: jax.Array, bias: Any = None, *, activation: str | None) -> jax.Array:
    with jax.numpy_rank_promotion("allow"):
        y = jnp.matmul(_wide(a), _wide(b), precision="highest")
    return _finished(y, bias, activation)


def softmax(x: jax.Array, mask: Any = None) -> jax.Array:
    x = _wide(x)
    mask = None if mask is None else jnp.broadcast_to(mask, x.shape)
    if mask is None or mask.dtype == bool:
        return jax.nn.softmax(x, where=mask)
    return jax.nn.softmax(x + mask.astype(x.dtype))


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Any = None, *, is_causal: bool, scale: Any
) -> jax.Array:
    k, v = (jnp.repeat(_wide(x), q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", _wide(q), k, precision="highest")
    scores *= 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)
    if mask is not None:
        mask = jnp.broadcast_to(mask.reshape(mask.shape[-scores.ndim :]), scores.shape)
    if mask is not None and mask.dtype != bool:
        scores, mask = scores + mask.astype(scores.dtype), None
    if is_causal:
        earlier = jnp.broadcast_to(jnp.tri(q.shape[-3], k.shape[-3], dtype=bool), scores.shape)
        mask = earlier if mask is None else mask & earlier
    return jnp.einsum("...hqk,...khd->...qhd", softmax(scores, mask), v, precision="highest")


def conv2d(
    x: jax.Array,
    w: jax.Array,
    bias: Any = None,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    activation: str | None,
) -> jax.Array:
    y = jax.lax.conv_general_dilated(
        _wide(x),
        _wide(w),
        pair("stride", stride),
        _padding(padding),
        rhs_dilation=pair("dilation", dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision="highest",
    )
    return _finished(y, bias, activation)


def pair(name: str, given: Any, least: int = 1) -> tuple[int, int]:
    sizes = given if isinstance(given, Sequence) and not isinstance(given, str) else (given, given)
    if len(sizes) != 2:
        raise _ArgumentError(
            f"{name}={given!r} has {len(sizes)} sizes; give one, or (height, width)"
        )
    return checked_integer(name, sizes[0], least), checked_integer(name, sizes[1], least)


def _padding(given: Any) -> Any:
    if isinstance(given, str) and given.upper() in ("SAME", "VALID"):
        return given.upper()
    if isinstance(given, str):
        raise _ArgumentError(f"unknown padding {given!r}; use SAME, VALID or numbers")
    sides = given if isinstance(given, Sequence) else (given, given)
    sides = (sides[:2], sides[2:]) if len(sides) == 4 else sides
    if len(sides) != 2:
        raise _ArgumentError(
            f"padding={given!r} has {len(sides)} sizes; give one, (height, width) or (top, bottom, "
            "left, right)"
        )
    return [pair("padding", each, 0) for each in sides]


def _wide(x: jax.Array) -> jax.Array:
    return x if x.dtype.itemsize > 4 else x.astype(jnp.float32)


def _finished(y: jax.Array, bias: Any, activation: str | None) -> jax.Array:
    if bias is not None:
        y += jnp.broadcast_to(bias.reshape(-1).astype(y.dtype), y.shape)
    return ACTIVATIONS[activation](y) if activation else y
