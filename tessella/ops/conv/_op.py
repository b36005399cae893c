"""A convolution of NHWC by HWIO, with a bias and an activation if it has them."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self, cast

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._meshes import is_symbolic
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._stock import Choice
from tessella.core._tensor import Home, Tensor, even_share
from tessella.core._timing import cycles_of
from tessella.core._ttnn_text import activation_text, call, dtype_text, shard_layout
from tessella.core.programs._products import activation_of
from tessella.core.programs._vertices import SpreadWork
from tessella.ops.conv import _tensix
from tessella.ops.conv._fold import Fold
from tessella.ops.conv._halo import PADDING_BYTES, Preparation
from tessella.ops.conv._runs import Run, run_of, run_with
from tessella.ops.conv._shards import ALIGNMENT, BLOCK, HEIGHT, WIDTH, Cut, grid_for, ttnns_cut
from tessella.ops.conv._windows import Windowed
from tessella.ops.copy._op import Copy
from tessella.ops.matmul import _ipu
from tessella.ops.matmul._op import Matmul
from tessella.ops.reshard._op import Reshard
from tessella.sim._program import Program

_WORTH_A_RESHARD = 1.1
"""Assumed: a port leaves height shards only for a kernel that is so much faster."""
_MOST_TAPS = 1024
"""Assumed: a port would unfold a larger window into a matmul's rows."""
_WIDEST_WINDOW = 2**16
"""With more elements in a row of its window, no cut of ttnn's kernel holds that and its weights."""


class Conv(Windowed, kw_only=True):
    kind, contracts, has_weights = "conv2d", True, True
    groups: Annotated[int, "groups"] = 1
    sums_images: Annotated[bool, "sums_images"] = False
    """Whether it sums over the images, as the gradient of a kernel does."""
    is_folded: Annotated[bool, "is_folded"] = False
    """Whether it folds windows that do not overlap, as ttnn does by itself for a given layout."""
    act_block_h: Annotated[int | None, "act_block_h"] = None
    """In pages. None is the tallest that fits."""
    act_double_buffer: Annotated[bool, "act_double_buffer"] = False
    weights_double_buffer: Annotated[bool, "weights_double_buffer"] = False

    def reads_rows(self, operand: int) -> bool:
        """An image of a few channels is row-major, since pages would be mostly padding."""
        is_narrow = self.operands[0].shape[-1] <= ALIGNMENT and not self.is_pointwise
        is_by_height = self.cut is None or self.cut.layout == HEIGHT
        return operand == 0 and (self.is_row_major or (is_narrow and is_by_height))

    # The convolutions that are matmuls

    @property
    def is_pointwise(self) -> bool:
        """Whether ttnn multiplies the input as it lies. It does not with width shards."""
        is_plain = self.kernel == self.stride == self.input_dilation == (1, 1)
        same_pixels = self.operands[0].shape[:3] == self.result.shape[:3]
        return is_plain and same_pixels and not (self.cut and self.cut.layout == WIDTH)

    @property
    def windows_are_tiles(self) -> bool:
        """Whether each pixel is in one window, of several pixels, and none is padded."""
        size = list(map(operator.mul, self.result.shape[1:3], self.kernel))
        is_plain = self.dilation == self.input_dilation == (1, 1) and self.groups == 1
        is_padded = any((*self.sides(0), *self.sides(1)))
        is_covered = self.kernel == self.stride != (1, 1) and size == list(self.shape[1:3])
        return is_covered and is_plain and not is_padded

    @property
    def has_patches(self) -> bool:
        """Whether each window is folded into a matmul's row. Those of a narrow image are."""
        is_open = not (self.cut or self.operands[0].shard) and self.shape[-1] <= ALIGNMENT
        return (self.is_folded or is_open) and self.windows_are_tiles

    @property
    def unfolds(self) -> bool:
        """Whether its windows become a matmul's rows. Patches do, and so do very large windows."""
        is_large = math.prod(self.kernel) > _MOST_TAPS
        is_wide = self.kernel[1] > 1 and self.kernel[1] * self.shape[-1] > _WIDEST_WINDOW
        return self.has_patches or self.sums_images or is_large or is_wide

    @property
    def has_halo(self) -> bool:
        return super().has_halo and not (self.is_pointwise or self.unfolds)

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """M, K and N, with only the channels that meet."""
        *window, n = self.operands[1].shape
        return math.prod(self.result.shape[:3]), math.prod(window), n

    @property
    def extents(self) -> tuple[int, ...]:
        return self._sizes

    def as_matmul(self) -> Matmul:
        x, w, *bias = self.in_memory()
        m, k, n = math.prod(self.result.shape[:3]), math.prod(w.shape[:-1]), w.shape[-1]
        a, b, made = (
            dataclasses.replace(t, shape=(1, *s))
            for t, s in ((x, (m, k)), (w, (k, n)), (self.result, (m, n)))
        )
        if self.cut:  # ttnn's conv2d gives the bias the weights' format
            bias = [dataclasses.replace(each, dtype=w.dtype) for each in bias]
        fields: dict[str, Any] = {
            "operands": (a, b, *bias),
            "result": made,
            "activation": self.activation,
            "in0_block_w": self.cut.pages if self.cut else None,
        }
        return self.launching(Matmul, name="matmul", left_open=self.left_open, **fields)

    def expanded(self) -> Sequence[Op]:
        if self.is_haloed or self.device.family == "ipu" or not (self.is_pointwise or self.unfolds):
            return super().expanded()
        product = self.as_matmul()
        if self.is_pointwise:
            return [product]
        if self.groups > 1 and not self.sums_images:
            product = _for_each_group(product, self.groups)
        rows = product.operands[0].at(None)
        source = rows.at(self.operands[0].home)
        if self.has_patches:
            fold = self.launching(
                Fold, name="fold", operands=(source,), result=rows, parts=self.kernel[0]
            )
            before: list[Op] = [
                fold,
                self.launching(Copy, name="tilize", operands=(rows,), result=rows),
            ]
        else:
            before = [self.launching(Copy, name="tilize", operands=(source,), result=rows)]
        return [*before, product.relocated([rows, *product.operands[1:]], product.results)]

    def in_memory(self) -> Sequence[Tensor]:
        """On Tensix, ttnn expands the weights of groups to those of one dense convolution."""
        x, weights, *bias = self.operands
        if self.device.family == "ipu" or self.unfolds:
            return self.operands
        *window, _, width = weights.shape
        return [x, dataclasses.replace(weights, shape=(*window, x.shape[-1], width)), *bias]

    # Bits

    def within(self, settings: Settings) -> Self:
        """Returns it with the cut of a sharded input or result, or else with the fastest."""
        op = super().within(settings)
        if op.cut or not op.has_halo:
            return op
        x, y = op.operands[0], op.result
        if x.home and x.shard:
            return dataclasses.replace(op, cut=op.cut_at(x.home))
        if y.home and y.shard:
            return dataclasses.replace(op, cut=op.cut_for(shard_layout(y.home)))
        if is_symbolic(x.shape):
            return dataclasses.replace(op, cut=op.cut_for(HEIGHT))
        is_open = Choice.PACKER_L1_ACC in op.left_open and settings.packer_l1_acc is None
        if is_open and y.dtype in BLOCK_FLOATS:
            # Otherwise the sums wait in that format, so ports let the packer add if there is room.
            adding = dataclasses.replace(op, packer_l1_acc=True)._with_fastest_cut()
            run = run_of(in_dram := adding._in_dram())
            if run.fits_beside(in_dram) and not run.slices:
                return adding
        return op._with_fastest_cut()

    def _in_dram(self) -> Self:
        return self.relocated([x.at(None) for x in self.operands], [self.result.at(None)])

    def _with_fastest_cut(self) -> Self:
        """Height shards win where they are about as fast, since neighbours can keep to them."""
        in_dram, (by_height, *others) = self._in_dram(), self.cuts()

        def cycles(cut: Cut) -> float:
            runs = (run_with(op, cut) for op in itertools.islice(in_dram.tuned(), 2))
            fitting = [_own_cycles(run) for run in runs if run.fits_beside(in_dram)]
            return min(fitting, default=math.inf) * (1 if cut == by_height else _WORTH_A_RESHARD)

        fastest = min(by_height, *others, key=cycles) if others else by_height
        return dataclasses.replace(self, cut=fastest)

    def settled_as(self, kernel: Self) -> Self:
        return dataclasses.replace(super().settled_as(kernel), cut=kernel.cut)

    def blocks(self) -> Sequence[str]:
        if not (self.cut and self.has_halo):
            return ()
        return [f"{self.cut.layout.lower()} shards of {self.cut.channels} channels"]

    @property
    def is_like_ttsims(self) -> bool:
        if self.device.family == "ipu" or self.sums_images or self.is_backward:
            return False
        if self.is_pointwise or self.unfolds:
            return self.as_matmul().is_like_ttsims
        formats = {self.operands[0].dtype, self.result.dtype}
        if not self.fp32_accumulate:
            return formats <= {"bfloat16", "bfloat8_b"}
        return formats <= {"float32", "bfloat16", "bfloat8_b"} and self.activation in (None, "relu")

    # Layouts

    def cut_for(self, layout: str) -> Cut:
        """Returns ttnn's own cut for a layout."""
        x, (_, across) = self.operands[0], grid_for(layout, self.device, self.cores)
        if self.has_patches:
            x = self.as_matmul().operands[0]
        elif layout == BLOCK and self.reads_rows(0) and x.shape[-1] <= ALIGNMENT:
            return self.cut_for(HEIGHT)  # it has nothing to cut
        if not (self.has_patches or (self.is_pointwise and layout != WIDTH)):
            return ttnns_cut(layout, x, across, is_row_major=self.reads_rows(0))
        # A matmul's channels are not padded.
        pages = math.gcd(x.columns, self.result.columns) if layout == BLOCK else x.columns
        across = max(count for count in range(1, across + 1) if not pages % count)
        return ttnns_cut(layout, x, across, is_row_major=False)

    def cuts(self) -> Sequence[Cut]:
        """Block shards are as wide as a matmul's, which can then be used where they lie."""
        x, y, cuts = self.operands[0], self.result, [self.cut_for(HEIGHT)]
        if x.columns == 1:
            return cuts
        down, across = grid_for(BLOCK, self.device, self.cores)
        if min(down, across, y.bands) > 1:
            cuts.append(Cut(BLOCK, even_share(x.columns, across) * PAGE))
        return [*cuts, self.cut_for(WIDTH)] if y.bands < down else cuts

    def result_columns(self, cut: Cut, across: int) -> int:
        return ceil_div(self.result.columns, across)

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        if self.has_halo:
            yield from super().sharded(homes)

    def tuned(self) -> Iterator[Self]:
        yield self
        if self.has_halo and not self.act_block_h:
            yield dataclasses.replace(self, act_double_buffer=True, weights_double_buffer=True)
            yield dataclasses.replace(self, act_double_buffer=True, act_block_h=2)

    def fitted(self, room: int) -> Self:
        """Returns it with the tallest block of results that fits, or else with the least room."""
        if self.act_block_h:
            return dataclasses.replace(self, act_block_h=_tensix.block_height(self))
        heights = _tensix.block_heights(self)
        kernels = [dataclasses.replace(self, act_block_h=m) for m in heights]
        return min(kernels, key=lambda kernel: max(kernel.kernel_buffer_bytes(), room))

    def buffer_bytes(self) -> int:
        if self.has_halo or (kernels := self.expanded()) == [self]:
            return super().buffer_bytes()
        product = kernels[-1]
        # ttnn tilizes whole page rows, with room for two before and two after.
        rows = product.operands[0]
        tilized = 4 * rows.columns * max(rows.page_bytes, 2 * PAGE * PAGE)
        return max(product.buffer_bytes(), max(tilized, PADDING_BYTES) if self.has_patches else 0)

    def small_l1_bytes(self) -> int:
        """The tables of the halo and of the reader are there if they cannot be in DRAM."""
        if not (self.has_halo and _tensix.overflows_indices(self)):
            return 0
        launches = set(self.expanded())
        halos = (op for op in launches if isinstance(op, Preparation) and op.name == "halo")
        kernels = (op for op in launches if isinstance(op, Conv))
        return sum(op.table_bytes for op in halos) + sum(map(_tensix.most_index_bytes, kernels))

    def kernel_buffer_bytes(self) -> int:
        return _tensix.buffer_bytes(self)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"packer_l1_acc": False}

    def kernel_program(self) -> Program:
        return _tensix.program(self)

    def ipu_spread(self) -> SpreadWork:
        """As a matmul for each group, whose panels the exchange gathers."""
        m, k, n = self._sizes
        return _ipu.spread(self, self.groups, m, k, max(n // self.groups, 1))

    def config(self) -> dict[str, str]:
        if self.device.family == "ipu" or self.is_empty:
            return super().config()
        if self.is_pointwise or self.unfolds:
            return self.expanded()[-1].config()
        kernel = self if self.is_haloed else cast("Conv", run_of(self).kernel)
        height = _tensix.block_height(kernel)
        is_whole = kernel.own_cut.layout == WIDTH and height > 1
        fields = {
            "weights_dtype": dtype_text(self.operands[1].dtype),
            "shard_layout": f"ttnn.TensorMemoryLayout.{kernel.own_cut.layout}_SHARDED",
            "act_block_h_override": 0 if is_whole else height * PAGE,
            "enable_act_double_buffer": self.act_double_buffer,
            "enable_weights_double_buffer": self.weights_double_buffer,
            "enable_kernel_stride_folding": False,
            "reallocate_halo_output": False,
            "config_tensors_in_dram": not _tensix.overflows_indices(self),
        }
        if self.activation:
            fields["activation"] = activation_text(activation_of(self, self.activation))
        # For few blocks ttnn turns the packer's sums off, but block shards keep their format.
        adds = _tensix.adds_in_l1(kernel)
        return super().config() | {
            "dtype": dtype_text(self.result.dtype),
            "conv_config": call("Conv2dConfig", fields),
            "compute_config": dataclasses.replace(self, packer_l1_acc=adds).compute_config,
        }


def _for_each_group(product: Matmul, groups: int) -> Matmul:
    """Each group has rows of its own, and a part of the columns."""
    (a, b, *bias), y = product.operands, product.result
    (_, m, k), n = a.shape, y.shape[-1] // groups
    a, b, y = (
        dataclasses.replace(x, shape=(groups, *shape))
        for x, shape in ((a, (m, k)), (b, (k, n)), (y, (m, n)))
    )
    return product.relocated([a, b, *bias], [y])


def _own_cycles(run: Run) -> float:
    """Returns those of the launches that a plan cannot save by leaving the arrays in L1."""
    return sum(cycles_of(op) for op in run.launches if run.slices or not isinstance(op, Reshard))
