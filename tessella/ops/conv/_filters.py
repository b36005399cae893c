"""Filters in the forms in which ttnn's kernel multiplies by them."""

import dataclasses
from typing import Any

import numpy as np

from tessella._integers import ceil_div
from tessella.ops.conv._op import Conv
from tessella.ops.conv._shards import ALIGNMENT


def with_joined_pixels(op: Conv) -> Conv:
    """Returns the convolution that takes each stride of a narrow image's rows as one pixel.

    The image's bytes stay as they are. Its channels then fill the room that would be padding, and
    a kernel row is as much shorter. Tenstorrent's ports fold their first layer's stride likewise.
    """
    (x, w, *bias), count = op.operands, op.stride[1]
    batch, height, width, channels = x.shape
    is_plain = op.dilation[1] == op.groups == 1 and op.input_dilation == (1, 1) and op.padding
    if (
        not (is_plain and op.has_halo and count > 1)
        or count * channels > ALIGNMENT
        or width % count
    ):
        return op
    left = ceil_div(op.sides(1)[0], count)
    taps = ceil_div(-op.sides(1)[0] % count + op.kernel[1], count)
    right = op.result.shape[2] + taps - 1 - left - width // count
    if right < 0 or x.home or (op.kernel[0], taps) == (1, 1):
        return op
    x = dataclasses.replace(x, shape=(batch, height, width // count, count * channels))
    w = dataclasses.replace(w, shape=(op.kernel[0], taps, count * channels, w.shape[-1]))
    return dataclasses.replace(
        op,
        operands=(x, w, *bias),
        kernel=(op.kernel[0], taps),
        stride=(op.stride[0], 1),
        padding=(op.sides(0), (left, right)),
    )


def joined_filter(xp: Any, w: Any, count: int, left: int) -> Any:
    """Returns an HWIO filter for so many pixels as one. `left` is the padding of the image."""
    before = -left % count
    w = xp.pad(w, [(0, 0), (before, -(before + w.shape[1]) % count), (0, 0), (0, 0)])
    return w.reshape(len(w), -1, count * w.shape[2], w.shape[3])


def dense_filter(w: np.ndarray, groups: int) -> np.ndarray:
    """Returns an HWIO filter of groups as that of one, with zeros between the groups."""
    *_, depth, width = w.shape
    meets = np.arange(groups * depth)[:, None] // depth == np.arange(width) // (width // groups)
    return np.where(meets, np.tile(w, (groups, 1)), np.float32(0))
