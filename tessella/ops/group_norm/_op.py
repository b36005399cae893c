"""ttnn's GroupNorm. A core masks out one group at a time, and the cores share its statistics."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tags import XLA
from tessella.core._tensor import Tensor
from tessella.core._timing import programs_of, timing
from tessella.core._ttnn_text import call
from tessella.core.programs import _vertices as vertices
from tessella.core.programs._streams import elementwise_program
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.group_norm._grid import LEAST_SHARED_BANDS, Grid, grid_for, suits_kernel
from tessella.ops.group_norm._program import group_norm_program
from tessella.ops.group_norm._steps import averaging, steps_of
from tessella.sim import _program as ir

_FEW_CHANNELS, _NARROW_GROUP = 2 * PAGE, 4
"""The most channels, in all and in a group, for which ordinary launches take the kernel's place."""


class GroupNorm(StockOp, kw_only=True):
    """x and its result are [examples, positions, channels]. Any other operand is one row."""

    kind = "group_norm"
    groups: Annotated[int, "groups"]
    eps: Annotated[float, "eps"] = 0.0
    channel_axis: Annotated[int, "channel_axis"] = 0
    """That of the model's x, from its last. It is 0 on an IPU, and in earlier exports."""
    parameters: Annotated[tuple[str, ...], "parameters"] = ()
    """Which of `gamma` and `beta` follow x."""
    shard_bands: Annotated[int | None, "shard_bands"] = None
    """The page rows of the shards whose bits it has, or 0 for none. None until that is settled."""
    keeps_kernel: bool = False
    """Whether it takes ttnn's kernel even where that is slower, as a card's profile has it."""

    @property
    def is_ttnns(self) -> bool:
        """Whether a port can make it, with ttnn's kernel or in steps."""
        return self.channel_axis < 0 and not self.is_backward

    @property
    def has_grid(self) -> bool:
        """Whether its shape suits ttnn's kernel."""
        return self.channel_axis < 0 and suits_kernel(self.shape, self.groups)

    @property
    def takes_kernel(self) -> bool:
        return self.has_grid and not (self.is_backward or self._is_faster_in_steps)

    @property
    def _is_faster_in_steps(self) -> bool:
        """The kernel takes whole pages for each group, and its cores meet twice for each."""
        _, positions, channels = self.shape
        is_narrow = channels <= min(_FEW_CHANNELS, _NARROW_GROUP * self.groups)
        is_asked_for = self.operands[0].shard or self.shard_bands or self.keeps_kernel
        return is_narrow and positions >= LEAST_SHARED_BANDS * PAGE and not is_asked_for

    @property
    def is_float32(self) -> bool:
        """Whether a port must cast around that kernel, which takes only bfloat16."""
        return "float32" in (self.operands[0].dtype, self.result.dtype)

    def needed_order(self, rank: int) -> tuple[int, ...]:
        channels = rank + self.channel_axis
        others = (axis for axis in range(rank) if axis != channels)
        return (*others, channels) if self.can_move and self.channel_axis < -1 else ()

    def takes_order(self, order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """It takes the examples first and the channels last. The positions' order changes bits."""
        if self.channel_axis:
            return order == self.needed_order(len(order))
        return self.can_move and order[0] == 0

    def in_order(self, order: tuple[int, ...], shapes: Sequence[tuple[int, ...]]) -> Self:
        def by_channels(x: Tensor) -> Tensor:
            examples, channels = x.shape[0], shapes[0][-1]
            return dataclasses.replace(
                x, shape=(examples, x.size // (examples * channels), channels)
            )

        if self.channel_axis:
            return self
        operands, results = (list(map(by_channels, each)) for each in (self.operands, self.results))
        return self.relocated(operands, results)

    def backward(self, varied: Sequence[bool]) -> Op | None:
        alone = dataclasses.replace(self, operands=self.operands[:1], parameters=())
        return None if self.is_backward else alone.differentiated([any(varied)])

    # Bits

    def defaults(self) -> dict[str, Any]:
        """For float32, which has no kernel of its own, the port takes the most exact."""
        if not self.takes_kernel:
            return super().defaults()
        is_wide = self.is_float32
        return {"math_fidelity": "HiFi4", "fp32_accumulate": is_wide, "approximate": not is_wide}

    @property
    def writes_its_operands_format(self) -> bool:
        return self.is_ttnns

    @property
    def working_format(self) -> str | None:
        name = super().working_format
        return name if name in (None, "float32") else "bfloat16"

    def pinned(self) -> Self:
        return dataclasses.replace(super().pinned(), shard_bands=self._own_shard_bands)

    def settled_as(self, kernel: Self) -> Self:
        return dataclasses.replace(super().settled_as(kernel), shard_bands=kernel.shard_bands)

    def known_as(self, bits: str) -> Self:
        return super().known_as(XLA if self.is_float32 else bits)

    @property
    def _own_shard_bands(self) -> int:
        """The page rows of x's shards, if ttnn takes those. They hold whole groups."""
        (height, width), (_, positions, channels) = self.operands[0].shard or (0, 0), self.shape
        bands = ceil_div(positions, PAGE)
        is_even = height and not max(height, bands) % min(height, bands)
        return height if is_even and not width * PAGE * self.groups % channels else 0

    @property
    def is_like_ttsims(self) -> bool:
        if not self.is_ttnns or self.is_float32:
            return False
        height, _ = self.operands[0].shard or (0, 0)
        return self.shard_bands == height if self.takes_kernel else averaging(self).is_like_ttsims

    @property
    def grid(self) -> Grid:
        return grid_for(self.shape, self.groups, self.device.grid or (1, 1), self.cores)

    @property
    def sharing(self) -> tuple[int, int | None]:
        """The cores that share an example, and the blocks of each unless x is sharded."""
        if self.shard_bands:
            return max(self.shape[1] // PAGE // self.shard_bands, 1), None
        return self.grid.team, self.grid.blocks

    def config(self) -> dict[str, str]:
        if not self.takes_kernel or self.operands[0].shard:
            return super().config()
        return super().config() | {
            "core_grid": call("CoreGrid", {"x": self.grid.columns, "y": self.grid.rows}),
            "inplace": "False",
            "num_out_blocks": str(self.grid.blocks),
            "compute_kernel_config": self.compute_config,
        }

    # Programs

    @property
    def published_kind(self) -> str:
        return "" if self.is_ttnns and not self.takes_kernel else super().published_kind

    def tensix(self) -> list[ir.Program]:
        if self.is_ttnns and not self.takes_kernel:
            return [p for each in steps_of(self) for p in programs_of(timing(each).op).launches]
        if not (self.is_ttnns and self.is_float32):
            return [group_norm_program(self)]
        x, *parameters = self.operands
        narrow = Tensor(x.shape, "bfloat16")
        before, after = (
            elementwise_program(self.launching(Elementwise, name="cast", operands=(a,), result=b))
            for a, b in ((x, narrow), (narrow, self.result))
        )
        return [before, group_norm_program(self.relocated([narrow, *parameters], [narrow])), after]

    def ipu_spread(self) -> vertices.SpreadWork:
        workers, working, _ = vertices.spread_elements(self)
        own, dtype = ceil_div(self.result.size, workers), self.dtype
        team = ceil_div(workers, self.result.shape[0] * self.groups)
        total = vertices.sums(dtype, 1, own, True) + vertices.across_tiles(
            Tensor((1,), dtype), team
        )
        total += vertices.exchange("statistic", 4)
        scalar, square, affine = (
            ir.Operate(n, own, (dtype,), dtype) for n in ("scalar", "mul", "scaled_add")
        )
        code = [*total, scalar, square, *total, scalar, affine]
        return vertices.SpreadWork(workers, working, code * self.passes)
