"""A product of [batch, M, K] by [batch or 1, K, N], perhaps with a bias and an activation."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import BLOCK, BLOCK_FLOATS
from tessella.core._op import Op
from tessella.core._scope import Settings
from tessella.core._stock import Choice, StockOp
from tessella.core._tensor import Home, Tensor, Tiles, interleaved_l1, sharded_home, usual_shardings
from tessella.core._timing import cycles_of
from tessella.core._ttnn_text import activation_text, dtype_text, shard_layout
from tessella.core.programs._building import Code
from tessella.core.programs._products import activation_of
from tessella.core.programs._vertices import SpreadWork
from tessella.ops.matmul import _ipu, _minimal
from tessella.ops.matmul._configs import described, is_cut_by_width
from tessella.ops.matmul._splits import Split, k_block, planned_k_blocks, splits
from tessella.ops.matmul._tensix import dram_sharded_program, multicast_program
from tessella.ops.reshard._op import Reshard
from tessella.sim import _program as ir

_WORTH_OTHER_BITS = 0.9
"""A gain that is smaller lies within the error of the two kernels' counts."""


class Matmul(StockOp, kw_only=True):
    kind, contracts, has_weights, shard_rank = "matmul", True, True, 2
    split: Annotated[Split | None, "split"] = None
    splits_as_ttnn: Annotated[bool, "splits_as_ttnn"] = False
    """Without a `split`, whether it takes ttnn's default or the fastest of a few."""
    in0_block_w: Annotated[int | None, "in0_block_w"] = None
    dram_readers: Annotated[int, "dram_readers"] = 1
    """The cores that share each bank of DRAM-sharded weights."""
    adds_two_blocks: Annotated[bool, "adds_two_blocks"] = False
    """Whether its caller has chosen a kernel whose packer adds up even two blocks of K."""
    minimal: Annotated[_minimal.Minimal | None, "minimal"] = None
    """If it is ttnn's `minimal_matmul`, how that cuts the result."""

    def within(self, settings: Settings) -> Self:
        op, is_open = super().within(settings), not (self.in0_block_w or self.splits_as_ttnn)
        plans = is_open and settings.optimize and self.device.family == "tensix"
        return op._with_planned_block()._with_faster_kernel() if plans and not op.is_empty else op

    def _with_planned_block(self) -> Self:
        """Returns it with a block of K that suits shards, unless that is slower as it lies now.

        The block is settled before any layout is, so this keeps a plan from losing time by it.
        """
        usual = dataclasses.replace(self, in0_block_w=k_block(self))
        for depth in planned_k_blocks(self):
            planned = dataclasses.replace(self, in0_block_w=depth)
            if planned == usual or cycles_of(planned) <= cycles_of(usual):
                return planned
        return usual

    def _with_faster_kernel(self) -> Self:
        """Returns it as `minimal_matmul`, if that is faster and L1 could not hold it in shards."""
        arrays, (batch, _, k, n) = (*self.operands, self.result), self._sizes
        is_open = Choice.KERNEL in self.left_open and self.packer_l1_acc and not self.max_cores
        is_plain = batch == 1 and not (k % PAGE or n % PAGE or self.is_backward)
        if not (is_open and is_plain) or any(x.shard or x.in_banks for x in arrays):
            return self
        streamed = sum(x.pages * x.page_bytes for x in (self.operands[0], self.result))
        if streamed <= self.cores * self.device._usable_memory or min(self.device.grid or (1,)) < 2:
            return self
        others = (
            dataclasses.replace(self, in0_block_w=depth, minimal=cut)
            for depth, cut in _minimal.cuts(self)
        )
        other = min(others, key=cycles_of, default=self)
        return other if cycles_of(other) < _WORTH_OTHER_BITS * cycles_of(self) else self

    def pinned(self) -> Self:
        depth = k_block(self) if self.device.family == "tensix" else None
        return dataclasses.replace(super().pinned(), in0_block_w=depth)

    def settled_as(self, kernel: Self) -> Self:
        settled = super().settled_as(kernel)
        return dataclasses.replace(settled, in0_block_w=kernel.in0_block_w, minimal=kernel.minimal)

    @property
    def takes_batched_kernel(self) -> bool:
        """Whether it has the bits of the batched kernel, where the kernels' bits differ."""
        if self.split:
            return self.split.kernel == "batched"
        return self.pages[0] > 1 and not (self.splits_as_ttnn or self.operands[1].in_banks)

    @property
    def _spills_once(self) -> bool:
        """Whether one sum waits in L1, as a block float or not according to the kernel."""
        is_narrow = self.result.dtype in BLOCK_FLOATS and not self.fp32_accumulate
        has_two = len(self.operands) == 2 and self.pages[2] == 2 * k_block(self)
        return self.packer_l1_acc and is_narrow and has_two and not self.minimal

    @property
    def is_like_ttsims(self) -> bool:
        """ttsim refuses Wormhole's float32 reload, except in the batched kernel."""
        arrays, k, has_bias = (*self.operands, self.result), self.pages[2], len(self.operands) > 2
        if self.device.family == "ipu":
            return False
        if self.result.dtype == "bfloat4_b" or any(
            x.dtype not in self.device.dtypes for x in arrays
        ):
            return False
        reloads = k > k_block(self) and not (has_bias and self.packer_l1_acc) and not self.minimal
        is_refused = reloads and self.device.architecture == "Wormhole"
        is_refused &= not self.takes_batched_kernel
        is_unknown = self.fp32_accumulate and (is_refused or self.activation not in (None, "relu"))
        # A sigmoid of the padding would share the last block's exponent.
        is_ragged = self.result.dtype in BLOCK_FLOATS and self.shape[-1] % BLOCK
        is_unknown |= bool(is_ragged and self.activation == "sigmoid")
        if self.adds_two_blocks and self._spills_once:  # a vmap or a layout may change the kernel
            is_unknown |= not is_cut_by_width(self, splits(self)[0])
        return not is_unknown and not k % k_block(self)

    def backward(self, varied: Sequence[bool]) -> Op | None:
        """JAX's own derivative of any other is matmuls already."""
        is_ragged = self.name == "ragged_dot" and not self.is_backward
        return self.differentiated(varied[:2]) if is_ragged else None

    def is_matrix(self, operand: int) -> bool:
        """A backward kernel takes the result's cotangent first."""
        return operand == (2 if self.is_backward else 1)

    def expanded(self) -> Sequence[Op]:
        if not self.is_backward:
            return self._between_reshards() if self._reads_banks else [self]
        dy, a, b = self.operands

        forward = dataclasses.replace(self, is_backward=False)
        return [
            forward.relocated((dy, _turned(b)) if dx.shape == a.shape else (_turned(a), dy), [dx])
            for dx in self.results
        ]

    @property
    def _reads_banks(self) -> bool:
        is_tensix = self.device.family == "tensix" and not self.is_empty
        return is_tensix and self.operands[1].in_banks and splits(self)[0].kernel == "banks"

    def _between_reshards(self) -> list[Op]:
        """The kernel beside DRAM's banks reads and writes only shards by width."""
        (a, *others), result, (_, _, k, n) = self.operands, self.result, self.pages
        blocks = k // k_block(self)
        cores = max(count for count in range(1, min(blocks, self.cores) + 1) if not blocks % count)

        def by_width(x: Tensor, pages: int, unit: int) -> Tensor:
            is_there = x.home and x.shard and shard_layout(x.home) == "WIDTH"
            if is_there and x.shard and not x.shard[1] % unit:
                return x
            return x.at(sharded_home(x, (x.bands, ceil_div(pages, cores)), self.device))

        given, made = by_width(a, k, k_block(self)), by_width(result, n, 1)
        moves = [
            [Reshard(x.home, y.home, self.device, x.dtype, shape=x.shape)] if x != y else []
            for x, y in ((a, given), (made, result))
        ]
        kernel = dataclasses.replace(self, in0_block_w=k_block(self))
        is_alone = not any(moves)
        return (
            [self]
            if is_alone
            else [*moves[0], kernel.relocated([given, *others], [made]), *moves[1]]
        )

    def defaults(self) -> dict[str, Any]:
        dtypes = [each.dtype for each in self.operands[:2]]
        if set(dtypes) == {"float32"}:
            return {"math_fidelity": "HiFi4", "fp32_accumulate": True}
        is_narrow = all(each in BLOCK_FLOATS for each in dtypes)
        return {"math_fidelity": "LoFi" if is_narrow else "HiFi2", "fp32_accumulate": False}

    def keeps_to_tiles(self, first_axes: Sequence[int], tiles: Tiles) -> bool:
        return self.name == "matmul" and not self.operands[1].shape[0] % len(tiles)

    @property
    def is_unbatched_product(self) -> bool:
        return self.operands[1].shape[0] == 1

    @property
    def shape(self) -> tuple[int, ...]:
        """Its batch, M, K and N."""
        return (*self.operands[0].shape, self.result.shape[-1])

    @property
    def extents(self) -> tuple[int, ...]:
        batch, m, k, n = self.shape
        return batch * m, k, n

    @property
    def published_options(self) -> tuple[str, ...]:
        if self.device.family == "ipu":
            return ()
        if self.minimal:
            return ("minimal",)
        a, b, *_ = self.operands
        formats = sorted({a.dtype, b.dtype} & {"float32", "bfloat4_b"})
        return splits(self)[0].kernel, *formats, *["sharded"] * bool(a.shard)

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """A batch that shares B is more rows."""
        batch, m, k, n = self.shape
        return (batch, m, k, n) if self.operands[1].shape[0] > 1 else (1, batch * m, k, n)

    @property
    def pages(self) -> tuple[int, int, int, int]:
        """The batch, and M, K and N in pages."""
        batch, *sizes = self._sizes
        m, k, n = (max(ceil_div(size, PAGE), 1) for size in sizes)
        return batch, max(self.operands[0].bands, 1) if batch == 1 else m, k, n

    def variants(self) -> Sequence[Self]:
        if self.device.family == "ipu" or self.is_empty or self.minimal:
            return [self]
        return [dataclasses.replace(self, split=each) for each in splits(self)]

    def tensix(self) -> list[ir.Program]:
        if self.minimal:
            return [_minimal.minimal_program(self, self.minimal)]
        split = splits(self)[0]
        if split.kernel == "banks":
            return [dram_sharded_program(self)]
        return [multicast_program(self, split)]

    def ipu_shard(self) -> Code:
        return _ipu.products(self, *self.shape) + _ipu.epilogue(self, self.result.size)

    def ipu_spread(self) -> SpreadWork:
        return _ipu.spread(self, *self._sizes)

    def sharded(self, homes: Sequence[Home]) -> Iterator[Self]:
        """The result is cut as A is or is interleaved. If A is interleaved, it is cut any way."""
        (a, *others), result = self.operands, self.result
        if self.pages[0] > 1 or self.split or self.is_backward or others[0].in_banks:
            return
        if self.minimal or any(x.shard for x in others):
            return
        for home in filter(self._takes_shards, homes):
            parts = home.across if len(home.cores) > home.across or result.bands > 1 else self.cores
            shard = (home.shard or (0, 0))[0], ceil_div(result.columns, parts)
            made = sharded_home(result, shard, self.device)
            if made and _are_cut_alike(home, made, self.device):
                yield self.relocated([a.at(home), *others], [result.at(made)])
                moved = self.relocated(
                    [a.at(home), *others], [result.at(interleaved_l1(self.device))]
                )
                yield dataclasses.replace(moved, split=Split(*shard))
        for made in () if a.shard else usual_shardings(result, self.device, self.cores):
            yield self.relocated(self.operands, [result.at(made)])

    def _takes_shards(self, home: Home) -> bool:
        """A's shards must hold whole blocks of K, and none may be short of its width."""
        width, k = (home.shard or (0, 0))[1], self.pages[2]
        return not (width % k_block(self) or k % width) and (
            shard_layout(home) == "BLOCK" or home.cores == tuple(range(len(home.cores)))
        )

    def with_weights_in_banks(self) -> Self | None:
        """One page row of A takes the kernel that runs beside DRAM's banks."""
        (a, b, *bias), (batch, m, _, n) = self.operands, self.pages
        is_plain = (
            not (self.split or self.minimal or self.is_backward or b.home) and self.name == "matmul"
        )
        if not is_plain or (batch, m) != (1, 1) or n < self.device._dram_banks:
            return None
        blocks = self.pages[2] // k_block(self)
        if not any(not blocks % count for count in range(2, self.cores + 1)):
            return None  # A would be one shard
        sharded = dataclasses.replace(b, in_banks=True)
        return self.pinned().relocated([a, sharded, *bias], self.results)

    def blocks(self) -> Sequence[str]:
        return [*["minimal_matmul"] * bool(self.minimal), f"in0_block_w={k_block(self)}"]

    def config(self) -> dict[str, str]:
        if self.device.family == "ipu":
            return super().config()
        # Without the packer's sums, every kernel has the same bits.
        adds = self.packer_l1_acc and (self.adds_two_blocks or not self._spills_once)
        return super().config() | {
            "dtype": dtype_text(self.result.dtype),
            **self._program_keywords(),
            "compute_kernel_config": dataclasses.replace(self, packer_l1_acc=adds).compute_config,
        }

    def _program_keywords(self) -> dict[str, str]:
        if not self.minimal:
            return {"program_config": described(self, splits(self)[0], k_block(self))}
        keywords = {"config": _minimal.described(self, self.minimal)}
        if self.activation:
            keywords["fused_activation"] = activation_text(activation_of(self, self.activation))
        return keywords


def _are_cut_alike(a: Home, result: Home, device: Device) -> bool:
    """Blocks must also be on the same cores, since those of A multicast to their own row."""
    if shard_layout(a) != shard_layout(result):
        return False
    return shard_layout(a) != "BLOCK" or a.cores == result.cores


def _turned(x: Tensor) -> Tensor:
    return dataclasses.replace(x, shape=(x.shape[0], *x.shape[:0:-1]))
