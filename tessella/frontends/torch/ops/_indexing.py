"""Rules for slices, gathers and scatters. A gather that is out of range gives NaN, as in JAX."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella.errors import UnsupportedError
from tessella.frontends.torch.ops._table import Known, Type, cast, rule, staged

_ALL = slice(None)


def _on_axis(x: Any, axis: int, index: Any) -> tuple[Any, ...]:
    return *[_ALL] * (axis % x.ndim), index


@rule("slice")
def _slice(y: Type, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return x if y.shape == x.shape else lax.slice_in_dim(x, start, max(start, end), step, dim)


@rule("select.int")
def _select(y: Type, x: jax.Array, dim: int, index: int) -> Any:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@rule("slice_scatter")
def _slice_scatter(
    y: Type, x: Any, part: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Whole runs are joined, since a port has no updates in place."""
    start, end, _ = slice(start, end).indices(x.shape[dim])
    part = part.astype(x.dtype)
    if step != 1:
        return x.at[_on_axis(x, dim, slice(start, end, step))].set(part)
    before = lax.slice_in_dim(x, 0, start, 1, dim)
    after = lax.slice_in_dim(x, max(start, end), None, 1, dim)
    return jnp.concatenate([each for each in (before, part, after) if each.size] or [x], dim)


@rule("select_scatter")
def _select_scatter(y: Type, x: jax.Array, part: jax.Array, dim: int, index: int) -> Any:
    start = index % x.shape[dim]
    return _slice_scatter(y, x, jnp.expand_dims(part, dim), dim, start, start + 1)


@rule("embedding")
def _embedding(y: Type, table: jax.Array, ids: jax.Array, padding: int = -1, *_: Any) -> Any:
    return jnp.take(table if padding < 0 else _with_fixed_row(table, padding), ids, axis=0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _with_fixed_row(table: jax.Array, row: int) -> jax.Array:
    """The row of the padding token gets no gradient."""
    return table


@_with_fixed_row.defjvp
def _without_the_row(row: int, primals: Any, tangents: Any) -> Any:
    return primals[0], jnp.where(jnp.arange(len(primals[0]))[:, None] == row, 0, tangents[0])


@rule("index.Tensor", "_unsafe_index", reads_constants=True)
def _index(y: Type, x: Any, indices: Sequence[Any]) -> Any:
    x = staged(x)
    if (slices := _as_slices(indices, x.shape)) is not None:
        return x[slices].reshape(y.shape)
    return x.at[_subscript(indices)].get(mode="fill")


@rule("index_select", reads_constants=True)
def _index_select(y: Type, x: Any, dim: int, index: Any) -> Any:
    x = jnp.atleast_1d(staged(x))
    if (slices := _as_slices([*[None] * (dim % x.ndim), index], x.shape)) is not None:
        return x[slices].reshape(y.shape)
    return jnp.take(x, staged(index).ravel(), dim).reshape(y.shape)


def _subscript(indices: Sequence[Any]) -> tuple[Any, ...]:
    def subscript(index: Any) -> Any:
        return index.value if isinstance(index, Known) and index.dtype == bool else staged(index)

    return tuple(_ALL if index is None else subscript(index) for index in indices)


def _as_slices(indices: Sequence[Any], shape: Sequence[int]) -> tuple[slice, ...] | None:
    """Returns slices that pick the same elements in the same order, if there are any.

    Transformers reads its padding mask with such indices, and a port has no gather for that.
    """
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [indices[axis] for axis in axes]
    if not all(isinstance(x, Known) and x.dtype.kind == "i" and x.elements.size for x in given):
        return None
    slices = [_ALL] * len(indices)
    for axis, index in zip(axes, given, strict=True):
        slices[axis] = slice(int(index.elements.min()), int(index.elements.max()) + 1)
        if slices[axis].start < 0 or slices[axis].stop > shape[axis]:
            return None
    picked = np.broadcast_arrays(*(indices[axis].value - slices[axis].start for axis in axes))
    sizes = [slices[axis].stop - slices[axis].start for axis in axes]
    if axes[-1] - axes[0] >= len(axes) or picked[0].size != math.prod(sizes):
        return None
    places = np.ravel(np.ravel_multi_index(picked, sizes))
    return tuple(slices) if np.array_equal(places, np.arange(places.size)) else None


@rule("index_put", "_unsafe_index_put", reads_constants=True)
def _index_put(y: Type, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    x, values = staged(x), cast(staged(values), y.dtype)
    masks = [each for each in indices if isinstance(each, jax.Array) and each.dtype == bool]
    if not masks:
        place = x.at[_subscript(indices)]
        return place.add(values) if accumulate else place.set(values)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    after = x.ndim - axes[0] - masks[0].ndim
    if len(axes) > 1 or math.prod(values.shape[: max(values.ndim - after, 0)]) != 1:
        raise UnsupportedError("how many elements it writes depends on data; use torch.where")
    values = values.reshape(values.shape[max(values.ndim - after, 0) :])
    mask = masks[0].reshape(*masks[0].shape, *[1] * after)
    return jnp.where(mask, x + values if accumulate else values, x)


@rule("masked_scatter")
def _masked_scatter(y: Type, x: jax.Array, mask: jax.Array, source: jax.Array) -> Any:
    mask = jnp.broadcast_to(mask, y.shape)
    places = jnp.maximum(jnp.cumsum(mask.ravel()) - 1, 0).reshape(y.shape)
    return jnp.where(mask, jnp.take(source.ravel(), places), x) if source.size else x


@rule("gather", reads_constants=True)
def _gather(y: Type, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    if not y.size:
        return jnp.zeros(y.shape, y.dtype)
    if isinstance(x, Known) and not x.elements.ndim:  # as RoBERTa's token types are
        return jnp.full(y.shape, x.elements)
    x, index = (jnp.atleast_1d(staged(each)) for each in (x, index))
    used = (_ALL if axis == dim % x.ndim else slice(n) for axis, n in enumerate(index.shape))
    return jnp.take_along_axis(x[tuple(used)], index, dim).reshape(y.shape)


@rule("scatter")
def _scatter(y: Type, x: Any, dim: int, index: Any, source: Any, reduce: str = "set") -> Any:
    """`reduce` names a method of JAX's `at`."""
    if not index.size:
        return x
    x, index, source = jnp.atleast_1d(x), jnp.atleast_1d(index), cast(source, x.dtype)
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    values = source[tuple(map(slice, index.shape))] if source.ndim else source
    return getattr(x.at[tuple(places)], reduce)(values).reshape(y.shape)


@rule("scatter_add")
def _scatter_add(y: Type, x: jax.Array, dim: int, index: jax.Array, source: jax.Array) -> Any:
    return _scatter(y, x, dim, index, source, "add")


@rule("scatter_reduce")
def _scatter_reduce(
    y: Type, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Any:
    method = {"prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, "add")
    if not include_self:
        start = source if method in ("max", "min") else int(method == "multiply")
        x = _scatter(y, x, dim, index, start)
    made = _scatter(y, x, dim, index, source, method)
    if reduce != "mean":
        return made
    counts = jnp.maximum(_scatter(y, jnp.full(x.shape, int(include_self)), dim, index, 1, "add"), 1)
    return made // counts if jnp.issubdtype(x.dtype, jnp.integer) else made / counts
