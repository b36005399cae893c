"""Rules for products, norms, softmax and attention."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella.errors import UnsupportedError
from tessella.frontends.torch.ops._table import Known, Type, along, rule, staged, widened

Optional = jax.Array | None


@rule("mm.default", "bmm.default", "matmul", "dot", "mv")
def _matmul(y: Type, a: jax.Array, b: jax.Array) -> Any:
    return _product(a, b)


def _product(a: jax.Array, b: jax.Array, dtype: Any = None) -> jax.Array:
    """Keeps batch axes of length 1, which `jnp.matmul` drops and then has to broadcast."""
    if a.ndim < 3 or a.shape[:-2] != b.shape[:-2]:
        return jnp.matmul(a, b, preferred_element_type=dtype)
    batch = tuple(range(a.ndim - 2))
    return lax.dot_general(a, b, (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)), None, dtype)


@rule("linear")
def _linear(y: Type, x: jax.Array, weight: jax.Array, bias: Optional = None) -> Any:
    product = jnp.matmul(x, weight.T)
    return product if bias is None else product + bias


@rule("addmm.default")
def _addmm(y: Type, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    product = jnp.matmul(a, b) if alpha == 1 else jnp.matmul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@rule("einsum")
def _einsum(y: Type, equation: str, operands: Sequence[jax.Array], path: Any = None) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if arrow and "..." in inputs and "..." not in output:  # torch sums over those axes
        whole = jnp.einsum(f"{inputs}->...{output}", *operands)
        return whole.sum(tuple(range(whole.ndim - len(output))))
    return jnp.einsum(inputs + arrow + output, *operands)


@rule("bilinear")
def _bilinear(y: Type, a: jax.Array, b: jax.Array, weight: jax.Array, bias: Optional = None) -> Any:
    product = jnp.einsum("...i,oij,...j->...o", a, weight, b)
    return product if bias is None else product + bias


@rule("_cdist_forward")
def _distances(y: Type, a: jax.Array, b: jax.Array, p: Any, mode: Any) -> Any:
    return jnp.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)


@rule("_grouped_mm", "transformers.grouped_mm_fallback")
def _grouped(y: Type, x: jax.Array, experts: jax.Array, offs: Any = None, *_: Any) -> Any:
    if (x.ndim, experts.ndim) != (2, 3):
        raise UnsupportedError("only rows can be grouped; pass a matrix, and one for each group")
    return lax.ragged_dot(x, experts, jnp.diff(offs, prepend=0).astype(jnp.int32))


def _normalised(
    x: jax.Array, axes: Sequence[int], eps: float, *, centres: bool = True
) -> jax.Array:
    x = widened(x)
    x = x - x.mean(axes, keepdims=True) if centres else x
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)


def _affine(x: jax.Array, weight: Optional, bias: Optional, axis: int) -> jax.Array:
    x = x if weight is None else x * along(widened(weight), axis, x.ndim)
    return x if bias is None else x + along(widened(bias), axis, x.ndim)


def _as_rows(x: jax.Array, row: Sequence[int]) -> jax.Array:
    return x.reshape(*x.shape[: -len(row)], math.prod(row))


@rule("layer_norm")
def _layer_norm(
    y: Type, x: Any, row: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    return _affine(_normalised(_as_rows(x, row), (-1,), eps), weight, bias, -1).reshape(y.shape)


@rule("rms_norm")
def _rms_norm(y: Type, x: Any, row: Any, weight: Optional = None, eps: float | None = None) -> Any:
    eps = float(jnp.finfo(jnp.promote_types(x.dtype, jnp.float32)).eps) if eps is None else eps
    rows = _normalised(_as_rows(x, row), (-1,), eps, centres=False)
    return _affine(rows, weight, None, -1).reshape(y.shape)


@rule("group_norm")
def _group_norm(
    y: Type, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    normalised = _normalised(grouped, tuple(range(2, grouped.ndim)), eps)
    return _affine(normalised.reshape(y.shape), weight, bias, 1)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    y: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    scale = lax.rsqrt(widened(variance) + eps)
    centred = widened(x) - along(widened(mean), 1, x.ndim)
    made = _affine(centred, scale if weight is None else scale * widened(weight), bias, 1)
    return made, *(np.zeros(unused.shape, unused.dtype) for unused in y[1:])


@rule("_softmax")
def _softmax(y: Type, x: jax.Array, dim: int, half_to_float: bool) -> Any:
    return jax.nn.softmax(widened(jnp.atleast_1d(x)), dim).reshape(y.shape)


@rule("_log_softmax")
def _log_softmax(y: Type, x: jax.Array, dim: int, half_to_float: bool) -> Any:
    return jax.nn.log_softmax(widened(jnp.atleast_1d(x)), dim).reshape(y.shape)


@rule("scaled_dot_product_attention", reads_constants=True)
def _attention(
    y: Type,
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        raise UnsupportedError(f"it drops {dropout_p} at random; pass dropout_p=0 in eval mode")
    q, k, v = map(staged, (q, k, v))
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = _product(q, k.mT, jnp.promote_types(q.dtype, jnp.float32))
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -np.inf)
    return _product(_masked_softmax(scores, attn_mask).astype(v.dtype), v)


def _masked_softmax(scores: jax.Array, mask: Any) -> jax.Array:
    """A row that sees no key gives zeros, as in torch. A constant mask shows if there is one."""
    if mask is None:
        return jax.nn.softmax(scores)
    is_boolean = mask.dtype == bool
    if isinstance(mask, Known):
        elements = np.atleast_1d(mask.elements)
        if (elements == is_boolean).all():
            return jax.nn.softmax(scores)
        if (elements if is_boolean else elements != -np.inf).any(-1).all():
            given = mask.array
            return jax.nn.softmax(
                jnp.where(given, scores, -np.inf) if is_boolean else scores + given
            )
    mask = staged(mask)
    if is_boolean:
        return jax.nn.softmax(scores, where=mask)
    scores += mask
    is_blind = lax.stop_gradient(scores).max(-1, keepdims=True) == -np.inf
    return jnp.where(is_blind, 0, jax.nn.softmax(jnp.where(is_blind, 0, scores)))
