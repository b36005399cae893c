"""Ranks the ways to lay out a norm's input, by simulating each."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

from jax.typing import DTypeLike

from tessella._integers import ceil_div
from tessella.arrays import _memory_config as memory
from tessella.arrays._cores import CoreGrid, first_cores
from tessella.arrays._memory_config import MemoryConfig, ShardStrategy, create_sharded_memory_config
from tessella.chips import _catalog
from tessella.chips._description import PAGE, Device, DeviceLike
from tessella.chips._formats import BLOCK_FLOATS, BlockFloat
from tessella.core._tensor import home_of
from tessella.core._timing import check_fit, timing
from tessella.errors import TileMemoryError, _ArgumentError
from tessella.numerics._expression import Extent
from tessella.ops.norm._op import Norm, extent_of
from tessella.ops.norm.ttnn._config import FORMATS
from tessella.ops.norm.ttnn._shards import suits_every_version
from tessella.ops.reshard._op import Reshard
from tessella.ops.rows._op import STRATEGIES
from tessella.planning._rules import even_shard_grid

OPS = {
    "layer_norm": (("x", "gamma", "beta"), ("y",)),
    "rms_norm": (("x", "gamma"), ("y",)),
    "residual_layer_norm": (("x", "residual", "gamma", "beta"), ("h", "y")),
    "residual_rms_norm": (("x", "residual", "gamma"), ("h", "y")),
}
"""The operands and results that each is planned with."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankedLayout:
    """One way to run a norm. Most fields are those of the op that `profile` reports for it."""

    memory_config: MemoryConfig | None
    """Of x, the residual and the results, for `grid_put`. None on an IPU: a plain array."""
    strategy: str
    cycles: int
    num_tiles: int
    peak_tile_bytes: int
    bound: str
    reshard_cycles: int
    """To bring x there from interleaved DRAM. It is not part of `cycles`."""
    is_even_shard_rule: bool
    """Whether it is tt-metal's choice for this width, which allows only equal shards."""


def rank_layouts(
    shape: Sequence[int],
    dtype: DTypeLike | BlockFloat = "float32",
    *,
    op: str = "layer_norm",
    device: DeviceLike = None,
    sfpu_broadcast: bool = False,
    ttnn: bool = False,
) -> list[RankedLayout]:
    """Every layout that fits an x of `shape`, fastest first. Of equals, the fewest tiles lead.

    Interleaved DRAM, or an IPU's plain array, is listed with each strategy. Interleaved L1 and each
    height, width and block sharding are listed with their fastest.

    Args:
        op: `layer_norm`, `rms_norm`, or either with `residual_` in front. It is planned with gamma,
            and a LayerNorm's beta, in DRAM.
        ttnn: on Tensix, also list the vendor's kernel, whose bits differ, with each layout that
            it takes.
    """
    request = _request(memory.checked_shape("shape", shape), dtype, op, _catalog.device(device))
    request = dataclasses.replace(request, sfpu_broadcast=bool(sfpu_broadcast))
    check_fit(request)
    grid, size = request.device.grid, (math.prod(request.shape[:-1]), request.shape[-1])
    choices = [(memory.DRAM_MEMORY_CONFIG if grid else None, strategy) for strategy in STRATEGIES]
    rule = None
    if grid:
        rule = create_sharded_memory_config(
            size, even_shard_grid(ceil_div(size[1], PAGE), grid), ShardStrategy.WIDTH
        )
        # Of the grids that give the same shards, the last is kept.
        sharded = {c.shard_spec and c.shard_spec.shape: c for c in [*_shardings(size, grid), rule]}
        choices += [(config, "auto") for config in (memory.L1_MEMORY_CONFIG, *sharded.values())]
        if ttnn:
            configs = dict.fromkeys(each for each, _ in choices)
            choices += [(each, "ttnn") for each in configs if _suits_ttnn(request, each)]
    ranked = []
    for config, strategy in choices:
        with contextlib.suppress(TileMemoryError):
            ranked.append(
                _simulated(request, config, strategy, is_rule=config is rule and strategy == "auto")
            )
    return sorted(ranked, key=lambda each: (each.cycles, each.num_tiles))


def _request(shape: tuple[int, ...], dtype: object, op: str, device: Device) -> Norm:
    if not isinstance(op, str) or op not in OPS:
        raise _ArgumentError(f"unknown op {op!r}; use one of {', '.join(OPS)}")
    name = device._checked_dtype("dtype", dtype)
    dtypes = {Extent.FULL: name, Extent.PER_COLUMN: "bfloat16" if name in BLOCK_FLOATS else name}
    operands, results = (tuple((n, dtypes[extent_of(n)]) for n in names) for names in OPS[op])
    return Norm(
        inputs=operands,
        outputs=results,
        shape=shape,
        eps=1e-5 if "layer" in op else 1e-6,  # the defaults; loading one takes instructions
        device=device,
        subtracts_mean="layer" in op,
        fp32_accumulate="layer" in op,
    )


def _shardings(size: tuple[int, int], grid: tuple[int, int]) -> Iterator[MemoryConfig]:
    """Grids with no idle core. Of two that give the same shards, the later is the simpler."""
    bands, columns = (ceil_div(each, PAGE) for each in size)

    def counts(pages: int, most: int) -> list[int]:
        return sorted({ceil_div(pages, ceil_div(pages, n)) for n in range(1, most + 1)})

    for y in counts(columns, grid[1]):
        for x in counts(bands, grid[0]):
            by_column = memory.ShardOrientation.COL_MAJOR
            yield create_sharded_memory_config(
                size, CoreGrid(x=x, y=y), ShardStrategy.BLOCK, by_column
            )
    for y in counts(bands, grid[1]):
        for x in counts(columns, grid[0]):
            yield create_sharded_memory_config(size, CoreGrid(x=x, y=y), ShardStrategy.BLOCK)
    for strategy, pages in ((ShardStrategy.WIDTH, columns), (ShardStrategy.HEIGHT, bands)):
        for cores in counts(pages, math.prod(grid)):
            yield create_sharded_memory_config(size, first_cores(cores, grid[0]), strategy)


def _suits_ttnn(request: Norm, config: MemoryConfig | None) -> bool:
    x = request.operands[0].at(home_of("x", config, request.device, request.shape, batch_axes=0))
    return request.dtype in FORMATS and (not x.shard or suits_every_version(x, request.device))


def _simulated(
    request: Norm, config: MemoryConfig | None, strategy: str, *, is_rule: bool
) -> RankedLayout:
    shape, device = request.shape, request.device
    home = home_of("x", config, device, shape, batch_axes=0)
    names = (name for name, _ in request.inputs + request.outputs)
    homes = tuple((name, home) for name in names if home and extent_of(name) == Extent.FULL)
    timed = timing(dataclasses.replace(request, homes=homes, strategy=strategy))
    reshard = Reshard(shape=shape, dtype=request.dtype, source=None, target=home, device=device)
    return RankedLayout(
        memory_config=config,
        strategy=timed.op.strategy,
        cycles=timed.cycles,
        num_tiles=len(timed.tile_cycles),
        peak_tile_bytes=timed.peak_tile_bytes,
        bound=timed.bound,
        reshard_cycles=timing(reshard).cycles if home else 0,
        is_even_shard_rule=is_rule,
    )
