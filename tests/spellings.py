"""Functions that people write in many ways. Each list has spellings of one function."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import lax

erf_gelu = functools.partial(jax.nn.gelu, approximate=False)


def _times_reciprocal(x):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e * (1 / e.sum(-1, keepdims=True))


def _unshifted(x):
    e = jnp.exp(x)
    return e / jnp.sum(e, axis=-1)[..., None]


def _by_power(x):
    e = jnp.exp(x - lax.stop_gradient(x.max(-1))[..., None])
    return e.sum(-1, keepdims=True) ** -1 * e


SOFTMAX = [
    jax.nn.softmax,
    _times_reciprocal,
    _unshifted,
    _by_power,
    lambda x: jnp.exp(jax.nn.log_softmax(x)),
    lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True)),
    lambda x: jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype),
    jax.vmap(jax.jit(jax.nn.softmax)),
]
GELU = [
    erf_gelu,
    lambda x: 0.5 * x * (1 + lax.erf(x / math.sqrt(2))),
    lambda x: x * (lax.erf(x * 2**-0.5) + 1) / 2,
]
TANH_GELU = [
    jax.nn.gelu,
    lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
    lambda x: x * 0.5 * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * jnp.power(x, 2.0)))),
]
SILU = [jax.nn.silu, lambda x: x / (1 + jnp.exp(-x)), lambda x: jax.nn.sigmoid(x) * x]
RELU = [jax.nn.relu, lambda x: jnp.maximum(x, 0), lambda x: jnp.where(x > 0, x, 0)]
GATED = [
    lambda a, b: jax.nn.silu(a) * b,
    lambda a, b: b * (a * jax.nn.sigmoid(a)),
    lambda a, b: a / (1 + jnp.exp(-a)) * b,
]
PRODUCT = [
    lambda x, w: x @ w.T,
    lambda x, w: jnp.einsum("mk,nk->mn", x, w),
    lambda x, w: (w @ x.T).T,
    lambda x, w: jnp.einsum("nk,mk->mn", w, x),
    lambda x, w: jax.vmap(lambda row: w @ row)(x),
    jnp.inner,
]


def _repeated(q, x):
    return jnp.repeat(x, q.shape[2] // x.shape[2], 2)


def _visible(q, window):
    lag = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    return (lag >= 0) & (lag < (window or q.shape[1]))


def _jaxs(q, k, v, causal, window):
    size = (window - 1, 0) if window else None
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal, local_window_size=size)


def _einsums(q, k, v, causal, window):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, _repeated(q, k)) / math.sqrt(q.shape[-1])
    scores = jnp.where(_visible(q, window), scores, -jnp.inf) if causal else scores
    return jnp.einsum("bhqk,bkhd->bqhd", _times_reciprocal(scores), _repeated(q, v))


def _matmuls(q, k, v, causal, window):
    tokens = q.shape[1]
    q, k, v = (_repeated(q, x).transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
    if causal:
        hidden = 1 - np.tri(tokens) + np.tri(tokens, k=-(window or tokens))
        scores += jnp.asarray(hidden * -1e4, scores.dtype)
    return (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3)


def _grouped(q, k, v, causal, window):
    groups = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = jnp.einsum("btkgd,bskd->bkgts", groups, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores, where=_visible(q, window) if causal else None)
    return jnp.einsum("bkgts,bskd->btkgd", weights, v).reshape(q.shape)


def _flaxs(attend):
    def attention(q, k, v, causal, window):
        mask = linen.make_causal_mask(q[..., 0, 0]) if causal else None
        mask = _visible(q, window)[None, None] if window else mask
        return attend(q, _repeated(q, k), _repeated(q, v), mask=mask)

    return attention


def _equinoxs(q, k, v, causal, window):
    mask = _visible(q, window) if causal else None
    one = functools.partial(eqx.nn._attention.dot_product_attention, mask=mask)
    return jax.vmap(jax.vmap(one, 1, 1))(q, _repeated(q, k), _repeated(q, v))


ATTENTION = [
    *(_jaxs, _einsums, _matmuls, _grouped, _equinoxs),
    *map(_flaxs, (linen.dot_product_attention, nnx.dot_product_attention)),
]


def _rotated_half(x, cosines, sines):
    first, second = jnp.split(x, 2, -1)
    whole = lambda table: jnp.concatenate([table, table], -1)
    return x * whole(cosines) + jnp.concatenate([-second, first], -1) * whole(sines)


def _by_halves(x, cosines, sines):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return jnp.concatenate([first * cosines - second * sines, sines * first + second * cosines], -1)


def _by_pairs(x, cosines, sines):
    even, odd = x[..., ::2], x[..., 1::2]
    pairs = jnp.stack([even * cosines - odd * sines, even * sines + odd * cosines], -1)
    return pairs.reshape(x.shape)


def _as_complex(x, cosines, sines):
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, 2)
    table = lax.complex(cosines.astype(jnp.float32), sines.astype(jnp.float32))
    turned = lax.complex(pairs[..., 0], pairs[..., 1]) * table
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape).astype(x.dtype)


ROPE_HALVES, ROPE_PAIRS = [_rotated_half, _by_halves], [_by_pairs, _as_complex]
