"""A convolution of NHWC by HWIO, with a bias and an activation if it has them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._tensor import Home, Tensor
from tessella.core._ttnn_text import call
from tessella.core.programs._vertices import SpreadWork
from tessella.ops.conv import _tensix
from tessella.ops.conv._windows import Windowed
from tessella.ops.copy._op import Copy
from tessella.ops.matmul import _ipu
from tessella.ops.matmul._op import Matmul
from tessella.sim._program import Program

_MOST_TAPS = 1024
"""Assumed: a port would unfold a larger window into a matmul's rows."""


class Conv(Windowed, kw_only=True):
    kind, contracts, has_weights = "conv2d", True, True
    groups: Annotated[int, "groups"] = 1
    sums_images: Annotated[bool, "sums_images"] = False
    """Whether it sums over the images, as the gradient of a kernel does."""
    act_block_h: Annotated[int | None, "act_block_h"] = None
    """In pages. None is the tallest that fits."""
    act_double_buffer: Annotated[bool, "act_double_buffer"] = False
    weights_double_buffer: Annotated[bool, "weights_double_buffer"] = False

    @property
    def is_pointwise(self) -> bool:
        same_pixels = self.operands[0].shape[:3] == self.result.shape[:3]
        return self.kernel == (1, 1) and same_pixels and self.groups == 1

    @property
    def is_elementwise(self) -> bool:
        x = self.operands[0]
        return self.groups == x.shape[-1] == self.result.shape[-1] > 1 and x.shape[1] == 1

    @property
    def _unfolds(self) -> bool:
        """Patches that do not overlap are a matmul's rows. So are very large windows."""
        is_patches = self.kernel == self.stride and self.operands[0].shape[-1] < PAGE
        return is_patches or self.sums_images or math.prod(self.kernel) > _MOST_TAPS

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """M, K and N, with only the channels that meet."""
        *window, n = self.operands[1].shape
        return math.prod(self.result.shape[:3]), math.prod(window), n

    @property
    def extents(self) -> tuple[int, ...]:
        return self._sizes

    def as_matmul(self) -> Matmul:
        (m, k, n), (x, w, *bias) = self._sizes, self.operands
        a, b, made = (
            dataclasses.replace(t, shape=(1, *s))
            for t, s in ((x, (m, k)), (w, (k, n)), (self.result, (m, n)))
        )
        fields: dict[str, Any] = {
            "operands": (a, b, *bias),
            "result": made,
            "activation": self.activation,
        }
        if not (self.is_pointwise or self._unfolds):  # a block is a row of the kernel
            fields["in0_block_w"] = ceil_div(k // self.kernel[0], PAGE)
        return self.launching(Matmul, name="matmul", left_open=self.left_open, **fields)

    def expanded(self) -> Sequence[Op]:
        if (
            self.is_haloed
            or self.device.family == "ipu"
            or not (self.is_pointwise or self._unfolds)
        ):
            return super().expanded()
        product = self.as_matmul()
        if self.is_pointwise:
            return [product]
        rows = product.operands[0].at(None)
        unfold = self.launching(
            Copy, name="tilize", operands=(rows.at(self.operands[0].home),), result=rows
        )
        return [unfold, product.relocated([rows, *product.operands[1:]], product.results)]

    def in_memory(self) -> Sequence[Tensor]:
        """On Tensix, ttnn expands the weights of groups to those of one dense convolution."""
        x, weights, *bias = self.operands
        if self.device.family == "ipu" or self.is_elementwise or self._unfolds:
            return self.operands
        *window, _, width = weights.shape
        return [x, dataclasses.replace(weights, shape=(*window, x.shape[-1], width)), *bias]

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        return iter(()) if self._unfolds else super().sharded(homes)

    def tuned(self) -> Iterator[Self]:
        yield self
        if not self.act_block_h:
            yield dataclasses.replace(self, act_double_buffer=True, weights_double_buffer=True)
            yield dataclasses.replace(self, act_double_buffer=True, act_block_h=2)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"packer_l1_acc": False}

    def kernel_program(self) -> Program:
        return _tensix.program(self)

    def ipu_spread(self) -> SpreadWork:
        """As a matmul for each group, whose panels the exchange gathers."""
        m, k, n = self._sizes
        return _ipu.spread(self, self.groups, m, k, max(n // self.groups, 1))

    def config(self) -> dict[str, str]:
        if not self.is_haloed:
            return super().config()
        down = len(self.home.cores) // self.home.across
        layout = "HEIGHT" if self.home.across == 1 else "WIDTH" if down == 1 else "BLOCK"
        fields = {
            "weights_dtype": f"ttnn.{self.operands[1].dtype}",
            "shard_layout": f"ttnn.TensorMemoryLayout.{layout}_SHARDED",
            "act_block_h_override": _tensix.blocking(self)[0] * PAGE,
            "enable_act_double_buffer": self.act_double_buffer,
            "enable_weights_double_buffer": self.weights_double_buffer,
        }
        compute = {"compute_config": self.compute_config}
        return super().config() | {"conv_config": call("Conv2dConfig", fields)} | compute
