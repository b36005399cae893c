"""Rules for reductions, scans and sorts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tessella.errors import UnsupportedError
from tessella.frontends.torch.ops._table import Type, rule, widened

Dims = int | Sequence[int] | None


def _axes(x: jax.Array, dim: Dims) -> tuple[int, ...] | None:
    """An empty list means every axis, and a single number has one axis to be named."""
    return None if not x.ndim else (dim,) if isinstance(dim, int) else tuple(dim or ()) or None


def _reduced(
    function: Callable[..., Any], y: Type, x: jax.Array, dim: Dims = None, keepdim: bool = False
) -> Any:
    return function(x.astype(y.dtype), _axes(x, dim), keepdims=keepdim)


for _name in ("sum", "mean", "prod", "amax", "amin"):
    rule(_name)(functools.partial(_reduced, getattr(jnp, _name)))
rule("max.default")(functools.partial(_reduced, jnp.max))
rule("min.default")(functools.partial(_reduced, jnp.min))


def _tested(
    function: Callable[..., Any], y: Type, x: jax.Array, dim: Dims = None, keepdim: bool = False
) -> Any:
    is_none_of_them = isinstance(dim, Sequence) and not dim
    return function(x.astype(bool), () if is_none_of_them else _axes(x, dim), keepdims=keepdim)


rule("any")(functools.partial(_tested, jnp.any))
rule("all")(functools.partial(_tested, jnp.all))


def _place_of(
    search: Callable[..., Any], y: Any, x: jax.Array, dim: int | None = None, keepdim: bool = False
) -> Any:
    return search(x, dim if x.ndim else None, keepdims=keepdim)


def _with_its_place(
    search: Callable[..., Any], reduce: Any, y: Any, x: jax.Array, dim: int, keepdim: bool = False
) -> Any:
    return _reduced(reduce, y[0], x, dim, keepdim), _place_of(search, y[1], x, dim, keepdim)


rule("argmax")(functools.partial(_place_of, jnp.argmax))
rule("argmin")(functools.partial(_place_of, jnp.argmin))
rule("max.dim")(functools.partial(_with_its_place, jnp.argmax, jnp.max))
rule("min.dim")(functools.partial(_with_its_place, jnp.argmin, jnp.min))


@rule("var.correction")
def _var(y: Type, x: Any, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
    x, axes = widened(x), _axes(x, dim)
    mean = x.mean(axes, keepdims=True)
    squares = jnp.square(abs(x - mean) if jnp.iscomplexobj(x) else x - mean)
    if correction == 0:
        return squares.mean(axes, keepdims=keepdim)
    count = x.size // max(mean.size, 1) - (1 if correction is None else correction)
    return squares.sum(axes, keepdims=keepdim) / max(count, 0)


@rule("var_mean.correction")
def _var_mean(
    y: Any, x: Any, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> Any:
    return _var(y[0], x, dim, correction, keepdim), _reduced(jnp.mean, y[1], x, dim, keepdim)


def _scanned(function: Callable[..., Any], y: Type, x: jax.Array, dim: int) -> Any:
    return function(widened(jnp.atleast_1d(x.astype(y.dtype))), dim).reshape(y.shape)


rule("cumsum")(functools.partial(_scanned, jnp.cumsum))
rule("cumprod")(functools.partial(_scanned, jnp.cumprod))
rule("logcumsumexp")(functools.partial(_scanned, lambda x, dim: lax.cumlogsumexp(x, dim % x.ndim)))


@rule("sort")
def _sort(y: Any, x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    row = jnp.atleast_1d(x)
    order = jnp.argsort(row, dim, descending=descending)
    return jnp.take_along_axis(row, order, dim).reshape(x.shape), order.reshape(x.shape)


@rule("topk")
def _topk(y: Any, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if largest and x.ndim:
        return [jnp.moveaxis(each, -1, dim) for each in lax.top_k(jnp.moveaxis(x, dim, -1), k)]
    return [each[tuple(map(slice, y[0].shape))] for each in _sort(y, x, dim)]


@rule("searchsorted.Tensor")
def _searchsorted(
    y: Type,
    bounds: Any,
    x: Any,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
    **_: Any,
) -> Any:
    bounds = bounds if sorter is None else jnp.take_along_axis(bounds, sorter, -1)
    bounds, x = bounds[..., None, :] if bounds.ndim > 1 else bounds, x[..., None]
    return (~(bounds > x if right or side == "right" else bounds >= x)).sum(-1)


@rule("histc")
def _histogram(y: Type, x: jax.Array, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if low == high:
        raise UnsupportedError("its range depends on data; give min and max")
    x = widened(x).reshape(-1, 1)
    places = jnp.minimum(jnp.floor((x - low) * bins / (high - low)), bins - 1)
    return ((places == jnp.arange(bins)) & (x <= high)).sum(0)
