"""A convolution's values: a matmul, whose rows are the windows.

ttnn's kernel tilizes the windows into the result's format, and takes them in blocks that follow its
shards. `_blocks.py` has those. Any other convolution is a matmul whose batch is the groups.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._tags import Tag
from tessella.core.exact._chip import OnChip, on_host, widened
from tessella.ops.conv._blocks import blocked_product
from tessella.ops.conv._filters import joined_filter
from tessella.ops.conv._op import Conv
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._values import blocking, product

_PARAMETERS = (
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation"),
    *("feature_group_count", "batch_group_count"),
)


def window_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a convolution's parameters that do not depend on the order of its axes."""
    return {name: params[name] for name in _PARAMETERS}


class Convolution(Tag):
    """The recipe for images and a kernel that have their channels last, and perhaps a bias."""

    kind = "convolution_by_windows"
    strides: Annotated[tuple[int, ...], "strides"]
    padding: Annotated[tuple[tuple[int, int], ...], "padding"]
    input_dilation: Annotated[tuple[int, ...], "input_dilation"]
    dilation: Annotated[tuple[int, ...], "dilation"]
    channel_groups: Annotated[int, "channel_groups"]
    image_groups: Annotated[int, "image_groups"]

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        return cls(*window_params(params).values())

    def __call__(self, chip: OnChip[Conv | Matmul], *operands: jax.Array) -> Sequence[jax.Array]:
        op = chip.op
        is_ttnns = isinstance(op, Conv) and not chip.is_ipu and (op.has_patches or not op.unfolds)
        if is_ttnns and len(self.strides) <= 2 and self.image_groups == 1:
            return [self._as_ttnn(cast("OnChip[Conv]", chip), *operands)]
        return self._by_groups(chip, *operands)

    def _as_ttnn(
        self, chip: OnChip[Conv], x: jax.Array, w: jax.Array, *biases: jax.Array
    ) -> jax.Array:
        op, x, w = chip.op, chip.loaded(0, x), widened(w)
        window, bias = w.shape[:-2], chip.loaded(2, biases[0]).ravel() if biases else None
        if bias is not None and (op.cut or op.has_halo):
            bias = on_host(bias, op.operands[1].dtype)
        if op.has_halo and op.operands[0].shape[-1] != x.shape[-1]:
            sides = op.sides(0), op.sides(1)
            w = joined_filter(
                jnp, w.reshape(-1, *w.shape[-3:]), self.strides[-1], self.padding[-1][0]
            )
            plane = Convolution(op.stride, sides, (1, 1), op.dilation, 1, 1)
            rows = plane._windows(x.reshape(len(x), *op.operands[0].shape[1:]), w.shape[:2])
            rows = rows.reshape(len(x), *op.result.shape[4 - x.ndim + 1 : 3], -1)
        else:
            rows = dataclasses.replace(self, channel_groups=1)._windows(x, window)[0]
            rows = rows.reshape(*rows.shape[: x.ndim - 1], -1)
        y = blocked_product(
            chip, rows.reshape(-1, rows.shape[-1]), w.reshape(-1, w.shape[-1]), bias
        )
        return y.reshape(*rows.shape[:-1], -1)

    def _by_groups(self, chip: OnChip[Conv | Matmul], *operands: jax.Array) -> Sequence[jax.Array]:
        x, w, *biases = (chip.loaded(*each) for each in enumerate(operands))
        groups, rows = self.channel_groups * self.image_groups, self._windows(x, w.shape[:-2])
        w = w.reshape(-1, groups, w.shape[-1] // groups).swapaxes(0, 1)
        bias = biases[0].reshape(groups, 1, -1) if biases else None
        op = chip.op if isinstance(chip.op, Matmul) else chip.op.as_matmul()
        blocks = blocking(op, is_batched=False)
        packs_later = groups > 1 and blocks.result in BLOCK_FLOATS  # a block spans groups
        blocks = dataclasses.replace(blocks, result="bfloat16") if packs_later else blocks
        y = product(chip, blocks, rows.reshape(groups, -1, w.shape[1]), w, bias)
        y = y.swapaxes(0, 1).reshape(*rows.shape[1 : x.ndim], -1)
        return [chip.packed(y) if packs_later else y]

    def _windows(self, x: jax.Array, window: tuple[int, ...]) -> jax.Array:
        """[groups, images, *pixels, *window, a group's channels]."""
        edges = [
            (*sides, gap - 1) for sides, gap in zip(self.padding, self.input_dilation, strict=True)
        ]
        x, rank = lax.pad(x, np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)]), len(window)
        for axis in reversed(range(rank)):
            taps = np.arange(window[axis], dtype=np.int32) * self.dilation[axis]
            starts = np.arange(0, x.shape[1 + axis] - taps[-1], self.strides[axis], dtype=np.int32)
            x = jnp.take(x, starts[:, None] + taps, 1 + axis, mode="clip")
        x = x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
        x = x.reshape(
            self.image_groups,
            -1,
            *x.shape[1:-1],
            self.channel_groups,
            x.shape[-1] // self.channel_groups,
        )
        return lax.collapse(jnp.moveaxis(x, -2, 0), 0, 2)
