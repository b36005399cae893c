"""ttnn's program configs for a matmul, with its names and fields. Sizes are in pages."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from tessella._integers import ceil_div, checked_integer
from tessella.arrays._cores import CoreCoord, CoreGrid
from tessella.chips._description import Device
from tessella.core._arguments import checked_flag
from tessella.core._stock import Choice
from tessella.core._tensor import Home
from tessella.core._ttnn_text import activation_text, call, is_by_column, shard_layout
from tessella.core.programs._products import activation_of
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.ops.matmul._splits import Kernel, Split, grid_of, splits
from tessella.ops.matmul._tensix import out_block, subblock_of

if TYPE_CHECKING:
    from tessella.ops.matmul._op import Matmul


_GRID = "compute_with_storage_grid_size"


def _columns_and_rows(grid: Any) -> tuple[int, int]:
    sizes = (grid.x, grid.y) if isinstance(grid, CoreCoord | CoreGrid) else grid
    if not isinstance(sizes, tuple | list) or len(sizes) != 2:
        raise _ArgumentError(f"{_GRID}={grid!r} is no grid; pass (columns, rows)")
    return checked_integer(_GRID, sizes[0], 1), checked_integer(_GRID, sizes[1], 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Config:
    in0_block_w: int
    per_core_M: int
    per_core_N: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith(("in0", "per_", "num_")) or (
                name[:4] == "out_" and value is not None
            ):
                object.__setattr__(self, name, checked_integer(name, value, 1))
            elif name in ("fuse_batch", "transpose_mcast", "mcast_in0"):
                checked_flag(name, value)
            elif name == _GRID:
                _columns_and_rows(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulMultiCoreReuseProgramConfig(_Config):
    """For a batch of products. Each core reads its own operands."""

    compute_with_storage_grid_size: CoreCoord | CoreGrid | tuple[int, int]
    out_subblock_h: int | None = None
    out_subblock_w: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Multicast(_Config):
    compute_with_storage_grid_size: CoreCoord | CoreGrid | tuple[int, int]
    out_subblock_h: int | None = None
    out_subblock_w: int | None = None
    out_block_h: int | None = None
    out_block_w: int | None = None
    fused_activation: str | None = None
    fuse_batch: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulMultiCoreReuseMultiCastProgramConfig(_Multicast):
    """The result is cut over a grid: M down it and N across, or with `transpose_mcast` turned."""

    transpose_mcast: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulMultiCoreReuseMultiCast1DProgramConfig(_Multicast):
    """With `mcast_in0`, N is cut over the cores and all get A. Otherwise M is, and all get B."""

    mcast_in0: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(_Config):
    """For weights that are width-sharded in DRAM. Blackhole takes up to 3 workers for a bank."""

    fused_activation: str | None = None
    num_workers_per_dram_bank: int = 1


ProgramConfig = (
    MatmulMultiCoreReuseProgramConfig
    | MatmulMultiCoreReuseMultiCastProgramConfig
    | MatmulMultiCoreReuseMultiCast1DProgramConfig
    | MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig
)


def configured(op: Matmul, config: ProgramConfig) -> Matmul:
    """Raises unless the config can make this result on this chip."""
    (_, m, _, n), op = op.pages, dataclasses.replace(op, in0_block_w=config.in0_block_w)
    if isinstance(config, MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig):
        if not op.operands[1].in_banks:
            raise _ArgumentError(
                "the DRAM-sharded config needs b to be WIDTH_SHARDED in BufferType.DRAM; place it "
                "so with grid_put"
            )
        readers = checked_readers(config.num_workers_per_dram_bank, op.device)
        split = Split(1, n, "banks")
        return dataclasses.replace(op, split=split, dram_readers=readers, adds_two_blocks=True)
    x, y = _columns_and_rows(config.compute_with_storage_grid_size)
    if x > (op.device.grid or (0, 0))[0] or y > (op.device.grid or (0, 0))[1]:
        raise _ArgumentError(f"the config's grid is {x}x{y}, more than {op.device} has; lessen it")
    own_m, own_n = config.per_core_M, config.per_core_N
    kernel: Kernel = "batched"
    room, block = (m, n), None  # the batched kernel goes round again
    if isinstance(config, MatmulMultiCoreReuseMultiCastProgramConfig):
        room = (x, y) if config.transpose_mcast else (y, x)
    elif isinstance(config, MatmulMultiCoreReuseMultiCast1DProgramConfig):
        room = (1, x * y) if config.mcast_in0 else (x * y, 1)
        op = dataclasses.replace(op, adds_two_blocks=config.mcast_in0)
    if isinstance(config, _Multicast):
        kernel, block = "multicast", _dividing("out_block", config, (own_m, own_n))
    rows, columns = ceil_div(m, own_m), ceil_div(n, own_n)
    if rows > room[0] or columns > room[1] or rows * columns > x * y:
        raise _ArgumentError(
            f"per_core_M={own_m} and per_core_N={own_n} cut a result of {m}x{n} pages into "
            f"{rows}x{columns} shares, which this config cannot lay on its {x}x{y} grid; raise them"
        )
    sub = _dividing("out_subblock", config, block or (own_m, own_n))
    if sub and sub[0] * sub[1] > (most := 4 if op.fp32_accumulate else 8):
        raise _ArgumentError(f"a subblock of {sub[0]}x{sub[1]} is over {most} pages; lessen it")
    split = Split(min(own_m, m), min(own_n, n), kernel, sub, block)
    fixed = op.leaving_open(set(Choice) - {Choice.MAX_CORES})
    return dataclasses.replace(fixed, split=split, max_cores=x * y)


def unconfigured(op: Matmul) -> Matmul:
    """Notes which kernel ttnn takes by itself, if that is the one that is asked for."""
    is_ttnns = op.splits_as_ttnn and not op.is_empty
    return dataclasses.replace(op, adds_two_blocks=is_ttnns and is_cut_by_width(op, splits(op)[0]))


def is_cut_by_width(op: Matmul, split: Split) -> bool:
    """Returns whether every core is sent all of A, as with `mcast_in0` and beside DRAM's banks."""
    if split.kernel != "multicast":
        return split.kernel == "banks"
    home = _sharded_home(op)
    return shard_layout(home) == "WIDTH" if home else grid_of(op, split)[1] == 1


def _sharded_home(op: Matmul) -> Home | None:
    return next((x.home for x in (op.operands[0], op.result) if x.shard), None)


def checked_readers(readers: Any, chip: Device) -> int:
    if readers not in range(1, 4 if chip.architecture == "Blackhole" else 2):
        raise UnsupportedError(
            f"{chip.name} cannot have {readers!r} readers for a bank; Blackhole takes 1 to 3"
        )
    return int(readers)


def _dividing(name: str, config: _Config, whole: tuple[int, int]) -> tuple[int, int] | None:
    height, width = getattr(config, f"{name}_h"), getattr(config, f"{name}_w")
    if not height and not width:
        return None
    if not height or not width or whole[0] % height or whole[1] % width:
        raise _ArgumentError(
            f"{name}_h={height} and {name}_w={width} must divide {whole[0]}x{whole[1]}; change them"
        )
    return height, width


def described(op: Matmul, split: Split, depth: int) -> str:
    """The config that asks ttnn for this split."""
    fields: dict[str, object] = {"in0_block_w": depth, "per_core_M": split.m, "per_core_N": split.n}
    activation = op.activation and activation_text(activation_of(op, op.activation))
    fused = {"fused_activation": activation} if activation else {}
    if split.kernel == "banks":
        fields["per_core_N"] = (op.result.shard or (1, split.n))[1]
        fields |= {"num_workers_per_dram_bank": op.dram_readers} if op.dram_readers > 1 else {}
        return call(MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig.__name__, fields | fused)
    (_, rows, columns), block = grid_of(op, split), out_block(op, split)
    sub, (width, height) = subblock_of(op, split, block), op.device.grid or (1, 1)
    fields |= {"out_subblock_h": sub[0], "out_subblock_w": sub[1]}
    cls: type = MatmulMultiCoreReuseProgramConfig
    if split.kernel == "multicast":
        fields |= {"out_block_h": block[0], "out_block_w": block[1], "fuse_batch": op.pages[0] == 1}
        home, is_wide = _sharded_home(op), is_cut_by_width(op, split)
        layout = home and shard_layout(home)
        cls, own = MatmulMultiCoreReuseMultiCast1DProgramConfig, {"mcast_in0": is_wide}
        if layout == "BLOCK" or min(rows, columns) > 1:
            turns = is_by_column(home, op.device) if home else rows > height or columns > width
            cls, own = MatmulMultiCoreReuseMultiCastProgramConfig, {"transpose_mcast": turns}
            width, height = (rows, columns) if turns else (columns, rows)
        fields |= own | {"fused_activation": activation}
    return call(cls.__name__, {_GRID: (width, height), **fields})
