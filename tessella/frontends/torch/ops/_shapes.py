"""Rules for the ops that make, cast and rearrange arrays, and for control flow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella.errors import UnsupportedError
from tessella.frontends.torch.ops._table import Type, cast, rule


@rule("alias", "clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type")
def _same(y: Type, x: jax.Array, *_: Any) -> Any:
    return x


@rule("detach")
def _detach(y: Type, x: jax.Array) -> Any:
    return lax.stop_gradient(x)


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze", "prims.squeeze", "prims.split_dim")
def _reshaped(y: Type, x: jax.Array, *_: Any) -> Any:
    return x.reshape(y.shape)


@rule("view.dtype")
def _bits_as(y: Type, x: jax.Array, dtype: Any) -> Any:
    return x.view(y.dtype)


@rule("expand")
def _expand(y: Type, x: jax.Array, *_: Any, implicit: bool = False) -> Any:
    return jnp.broadcast_to(x, y.shape)


@rule("prims.broadcast_in_dim")
def _broadcast_in_dim(y: Type, x: jax.Array, shape: Any, axes: Sequence[int]) -> Any:
    return lax.broadcast_in_dim(x, y.shape, tuple(axes))


@rule("copy")
def _copy(y: Type, target: jax.Array, source: Any, *_: Any) -> Any:
    return jnp.broadcast_to(cast(source, y.dtype), y.shape)


@rule("permute")
def _permute(y: Type, x: jax.Array, order: Sequence[int]) -> Any:
    return jnp.transpose(x, tuple(order))


@rule("transpose.int")
def _transpose(y: Type, x: jax.Array, a: int, b: int) -> Any:
    return jnp.swapaxes(x, a, b) if x.ndim else x


@rule("cat")
def _cat(y: Type, arrays: Sequence[jax.Array], dim: int = 0) -> Any:
    """Torch lets an empty vector stand beside arrays of any shape."""
    parts = [x.astype(y.dtype) for x in arrays if x.size]
    return jnp.concatenate(parts, dim) if parts else _empty(y)


@rule("split_with_sizes")
def _split(y: Sequence[Type], x: jax.Array, sizes: Sequence[int], dim: int = 0) -> Any:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, end - n, end, 1, dim) for n, end in zip(sizes, ends, strict=True)]


@rule("repeat")
def _repeat(y: Type, x: jax.Array, counts: Sequence[int]) -> Any:
    return jnp.tile(x, tuple(counts))


@rule("flip")
def _flip(y: Type, x: jax.Array, dims: Sequence[int]) -> Any:
    return jnp.flip(x, tuple(dims)) if x.ndim else x


@rule("roll")
def _roll(y: Type, x: jax.Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    return jnp.roll(x, tuple(shifts), tuple(dims) or None)


@rule("diagonal")
def _diagonal(y: Type, x: jax.Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return jnp.diagonal(x, offset, dim1, dim2)


@rule("diagonal_scatter")
def _diagonal_scatter(y: Type, x: jax.Array, part: jax.Array, *where: int) -> Any:
    places = np.diagonal(np.arange(x.size, dtype=np.int32).reshape(x.shape), *where)
    return x.ravel().at[places].set(part).reshape(x.shape)


@rule("constant_pad_nd")
def _pad(y: Type, x: jax.Array, pads: Sequence[int], value: Any = 0) -> Any:
    return lax.pad(x, cast(value, x.dtype), [(*pair, 0) for pair in _by_axis(x, pads)])


def _pad_from_inside(mode: str) -> Callable[..., Any]:
    def pad(y: Type, x: jax.Array, pads: Sequence[int]) -> Any:
        pairs = np.array(_by_axis(x, pads))
        grown = jnp.pad(x, pairs.clip(min=0), mode)
        return lax.pad(grown, cast(0, x.dtype), [(a, b, 0) for a, b in pairs.clip(max=0).tolist()])

    return pad


rule(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(_pad_from_inside("reflect"))
rule(*(f"replication_pad{n}d" for n in (1, 2, 3)))(_pad_from_inside("edge"))


def _by_axis(x: jax.Array, pads: Sequence[int]) -> list[tuple[int, int]]:
    """Torch lists the last axis first, and leaves out the first ones."""
    pairs = list(zip(pads[::2], pads[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@rule("as_strided", reads_strides=True)
def _as_strided(
    y: Type, x: jax.Array, shape: Any, strides: Any, offset: int | None = None, *, stored: Any
) -> Any:
    return x.ravel()[_places_in(x, y.shape, strides, offset, stored)]


@rule("as_strided_scatter", reads_strides=True)
def _as_strided_scatter(
    y: Type, x: Any, part: Any, shape: Any, strides: Any, offset: int | None = None, *, stored: Any
) -> Any:
    return x.ravel().at[_places_in(x, shape, strides, offset, stored)].set(part).reshape(x.shape)


def _places_in(x: jax.Array, shape: Any, strides: Any, offset: int | None, stored: Any) -> Any:
    """Returns where each element of a view of x's storage is among x's own, in their order."""

    def addresses(shape: Any, strides: Any, start: int) -> np.ndarray:
        steps = zip(np.indices(shape, sparse=True), strides, strict=True)
        return np.asarray(sum((index * stride for index, stride in steps), start))

    own, wanted = (
        addresses(x.shape, *stored),
        addresses(shape, strides, stored[1] if offset is None else offset),
    )
    places = np.full(max(own.max(initial=0), wanted.max(initial=0)) + 1, -1, np.int32)
    places[own.ravel()] = np.arange(x.size)
    if (places[wanted] < 0).any():
        raise UnsupportedError("it reads outside its operand; take the view of the whole tensor")
    return places[wanted]


@rule("empty", "empty_strided", "empty_permuted", "new_empty_strided", "prims.empty_strided")
def _empty(y: Type, *_: Any, **__: Any) -> Any:
    return jnp.zeros(y.shape, y.dtype)


@rule("full", "full_like", "fill.Scalar")
def _full(y: Type, like: Any, value: Any) -> Any:
    return jnp.full(y.shape, cast(value, y.dtype))


@rule("scalar_tensor")
def _scalar(y: Type, value: Any) -> Any:
    return _full(y, None, value)


@rule("arange.start_step")
def _arange(y: Type, start: float, end: float, step: float = 1) -> Any:
    return start + step * jnp.arange(math.prod(y.shape))


@rule("linspace.default")
def _linspace(y: Type, start: float, end: float, steps: int) -> Any:
    """Torch's decomposition rounds otherwise than its kernel, which makes all but huge ones."""
    return jnp.linspace(cast(start, y.dtype), cast(end, y.dtype), steps)


@rule("higher_order.cond")
def _cond(y: Any, choice: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return lax.cond(jnp.reshape(choice, ()), if_true.__call__, if_false.__call__, *operands)


@rule("higher_order.while_loop")
def _while_loop(y: Any, goes_on: Any, body: Any, carried: Sequence[Any], others: Any) -> Any:
    return lax.while_loop(
        lambda state: goes_on(*state, *others)[0].reshape(()),
        lambda state: body(*state, *others),
        list(carried),
    )
