"""Rules for convolutions, pools and resizing. Their channels come first."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from tessella.frontends.torch.ops._table import Type, along, rule, widened

Sizes = Sequence[int]


def _per_axis(sizes: int | Sizes, axes: int) -> tuple[int, ...]:
    return tuple(int(size) for size in np.broadcast_to(sizes, axes))


@rule("convolution")
def _convolution(
    y: Type,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    axes = x.ndim - 2
    given = stride, padding, dilation, output_padding
    stride, padding, dilation, output_padding = (_per_axis(each, axes) for each in given)
    pads, spread = [(pad, pad) for pad in padding], None
    if transposed:
        window = kernel.shape[2:]
        by_group = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(by_group.reshape(y.shape[1], -1, *window), range(2, x.ndim))
        edges = (gap * (n - 1) - pad for n, gap, pad in zip(window, dilation, padding, strict=True))
        pads = [(edge, edge + more) for edge, more in zip(edges, output_padding, strict=True)]
        stride, spread = (1,) * axes, stride
    made = lax.conv_general_dilated(x, kernel, stride, pads, spread, dilation, None, groups)
    return made if bias is None else made + along(bias, 1, x.ndim)


class _Windows:
    """Those of a pool, over all of x's axes. `ceil_mode` shows in the shape of the result."""

    def __init__(
        self, axes: int, y: Type, x: Any, size: Any, stride: Any, pad: Any, gap: Any
    ) -> None:
        def whole(sizes: Any, otherwise: int) -> tuple[int, ...]:
            return *[otherwise] * (x.ndim - axes), *_per_axis(sizes, axes)

        self.size, self.stride = whole(size, 1), whole(stride or size, 1)
        self.before, self.gap = whole(pad, 0), whole(gap, 1)
        # A window may be far larger than the image, as EfficientNet's is, and would be padded.
        most = (np.add(x.shape, np.multiply(self.before, 2)) - 1) // self.gap + 1
        self.size = tuple(np.minimum(self.size, most).tolist())
        reach = np.subtract(y.shape, 1) * self.stride + np.subtract(self.size, 1) * self.gap + 1
        after = np.maximum(reach - x.shape - self.before, self.before).tolist()
        self.pads = list(zip(self.before, after, strict=True))


def _max_pool(
    axes: int,
    y: Type,
    x: jax.Array,
    size: Sizes,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    dilation: int | Sizes = 1,
    ceil_mode: bool = False,
) -> Any:
    windows = _Windows(axes, y, x, size, stride, padding, dilation)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    least = np.array(-np.inf if is_float else jnp.iinfo(x.dtype).min, x.dtype)
    if max(windows.gap) == 1:
        return lax.reduce_window(x, least, lax.max, windows.size, windows.stride, windows.pads)
    # JAX cannot differentiate a dilated window.
    padded = lax.pad(x, least, [(*pair, 0) for pair in windows.pads])
    span = np.subtract(y.shape, 1) * windows.stride + 1
    starts = (np.multiply(tap, windows.gap) for tap in itertools.product(*map(range, windows.size)))
    taps = (
        lax.slice(padded, each.tolist(), (each + span).tolist(), windows.stride) for each in starts
    )
    return functools.reduce(jnp.maximum, taps)


def _avg_pool(
    axes: int,
    y: Type,
    x: jax.Array,
    size: Sizes,
    stride: Sizes = (),
    padding: int | Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    windows, x = _Windows(axes, y, x, size, stride, padding, 1), widened(x)
    zero = np.zeros((), x.dtype)
    sums = lax.reduce_window(x, zero, lax.add, windows.size, windows.stride, windows.pads)
    counts = np.ones((), int)
    for axis in range(-axes, 0):
        counted = windows.before[axis] if count_include_pad else 0
        starts = np.arange(y.shape[axis]) * windows.stride[axis] - windows.before[axis]
        ends = np.minimum(starts + windows.size[axis], x.shape[axis] + counted)
        counts = np.multiply.outer(counts, ends - np.maximum(starts, -counted))
    is_one_count = counts.min() == counts.max()
    return sums / (
        divisor_override or (int(counts.min()) if is_one_count else counts.astype(x.dtype))
    )


def _adaptive_pool(axes: int, reduce: Any, y: Type, x: jax.Array) -> Any:
    """Its windows may overlap, and differ in length."""
    for axis in range(x.ndim - axes, x.ndim):
        old, new = x.shape[axis], y.shape[axis]
        runs = ((i * old // new, -(-(i + 1) * old // new)) for i in range(new))
        x = jnp.stack([reduce(lax.slice_in_dim(x, a, b, 1, axis), axis) for a, b in runs], axis)
    return x


def _adaptive_avg_pool(axes: int, y: Type, x: jax.Array, size: Any) -> Any:
    window, left = np.divmod(x.shape[-axes:], y.shape[-axes:])
    if left.any():
        return _adaptive_pool(axes, jnp.mean, y, widened(x))
    return _avg_pool(axes, y, x, window.tolist())


def _adaptive_max_pool(axes: int, y: Any, x: jax.Array, size: Any) -> Any:
    return _adaptive_pool(axes, jnp.max, y[0], x), None


for _axes in (2, 3):
    rule(f"_adaptive_avg_pool{_axes}d")(functools.partial(_adaptive_avg_pool, _axes))
    rule(f"adaptive_max_pool{_axes}d")(functools.partial(_adaptive_max_pool, _axes))
for _axes in (1, 2, 3):
    rule(f"max_pool{_axes}d")(functools.partial(_max_pool, _axes))
    rule(f"avg_pool{_axes}d")(functools.partial(_avg_pool, _axes))


def _resized_by_torch(rows: Any, y: Type, axis: int, scales: Any, **options: Any) -> np.ndarray:
    """Returns rows that torch has resized as it does that axis, so that the rounding is torch's."""
    target = {"scale_factor": (1.0, scales[axis - 2])} if scales else {"size": (1, y.shape[axis])}
    resized = torch.nn.functional.interpolate(rows[None, :, None], **target, **options)
    return np.asarray(resized[0, :, 0])


def _nearest(mode: str, y: Type, x: jax.Array, size: Any, scales: Any) -> Any:
    for axis in range(2, x.ndim):
        own = np.arange(x.shape[axis])
        places = _resized_by_torch(torch.tensor(own[None]).float(), y, axis, scales, mode=mode)[0]
        count = y.shape[axis] // x.shape[axis]
        if np.array_equal(places, own.repeat(count)):
            x = jnp.repeat(x, count, axis)
        else:
            x = jnp.take(x, places.astype(np.int32), axis)
    return x


def _antialiased(mode: str, y: Type, x: Any, size: Any, align_corners: bool, scales: Any) -> Any:
    """Torch has no decomposition of it, so its weights are read off an identity matrix."""
    x = widened(x)
    for axis in (3, 2):
        options = {"mode": mode, "align_corners": align_corners, "antialias": True}
        identity = torch.eye(x.shape[axis], dtype=torch.float32, device="cpu")
        weights = _resized_by_torch(identity, y, axis, scales, **options)
        taps = np.argsort(weights == 0, 0, stable=True)[: np.count_nonzero(weights, 0).max()]
        factors = np.take_along_axis(weights, taps, 0)
        x = sum(
            jnp.take(x, places.astype(np.int32), axis) * along(jnp.asarray(factor), axis, x.ndim)
            for places, factor in zip(taps, factors, strict=True)
        )
    return x


for _axes in (1, 2, 3):
    rule(f"upsample_nearest{_axes}d.vec")(functools.partial(_nearest, "nearest"))
    rule(f"_upsample_nearest_exact{_axes}d.vec")(functools.partial(_nearest, "nearest-exact"))
for _mode in ("bilinear", "bicubic"):
    rule(f"_upsample_{_mode}2d_aa.vec")(functools.partial(_antialiased, _mode))
