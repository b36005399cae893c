"""One launch that was timed on a card, without its time, and the arrays that it had.

Its fields are the columns that benchmarks/data/README.md describes.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tessella._integers import ceil_div
from tessella.arrays._cores import CoreCoord, CoreGrid, CoreRange, CoreRangeSet
from tessella.arrays._memory_config import (
    DRAM_MEMORY_CONFIG,
    L1_MEMORY_CONFIG,
    BufferType,
    MemoryConfig,
    TensorMemoryLayout,
    create_sharded_memory_config,
)
from tessella.chips import _catalog
from tessella.chips._description import PAGE
from tessella.compiler._offload import offload
from tessella.core._op import Op
from tessella.core._tensor import Tensor, interleaved_l1
from tessella.ops.move._api import tile_put_sharded
from tessella.ops.reshard._api import grid_put
from tessella.profiling._op_report import OpReport, op_reports
from tessella.profiling._profile import profile
from tessella.profiling._sites import CallSite

Shape = tuple[int, ...]
Launches = Sequence[OpReport]

_sharded: Callable[..., MemoryConfig] = create_sharded_memory_config
"""It takes the words for its enumerations too."""
_WIDEST_P150 = (13, 10)
"""Its grid before firmware 19.5."""


def sizes_in(text: str) -> Shape:
    return tuple(int(size) for size in text.lower().split("x"))


def priced(op: Op) -> Launches:
    return op_reports([CallSite(each, "", "") for each in op.expanded()])


class Row:
    def __init__(
        self, fields: Mapping[str, str], *, is_elementwise: bool = False, is_loose: bool = False
    ) -> None:
        """A loose row gives up the shards or the config that it states, since they did not fit."""
        self._fields = collections.defaultdict(str, {k: v or "" for k, v in fields.items()})
        self.is_loose, self._is_elementwise = is_loose, is_elementwise
        self.op, self.shape = self["op"], sizes_in(self["shape"])
        self.settings = dict(
            each.split("=", 1) for each in self["config"].split(";") if "=" in each
        )
        grid = sizes_in(self["grid"]) if self["grid"] else None
        self.device = _catalog.restored(self["device"], grid)
        cores = int(self["cores"] or 0)
        if self.device.name == "p150" and not grid and cores > self.device.num_tiles:
            self.device = _catalog.device(self.device, grid=_WIDEST_P150)
        self.on_ipu = self.device.family == "ipu"
        self.grid = self.device.grid or (1, 1)
        self.cores = min(cores or self.device.num_tiles, self.device.num_tiles)

    def __getitem__(self, column: str) -> str:
        return self._fields[column]

    # Its config

    def number(self, name: str, default: int | None = None) -> Any:
        return int(self.settings[name]) if name in self.settings else default

    def sizes(self, name: str, default: object = None) -> Any:
        return sizes_in(self.settings[name]) if name in self.settings else default

    def flag(self, name: str, default: bool | None = None) -> Any:
        return self.settings[name] == "1" if name in self.settings else default

    @property
    def other_shape(self) -> Shape:
        return sizes_in(self["other_shape"])

    @property
    def is_row_major(self) -> bool:
        return self.settings.get("layout") == "row_major"

    # Where its arrays are

    def in_shards(self, shape: Shape, shard: Shape) -> MemoryConfig:
        """Returns shards of about that size, in whole pages."""
        height, width = (ceil_div(size, PAGE) * PAGE for size in shard)
        down, across = ceil_div(math.prod(shape[:-1]), height), ceil_div(shape[-1], width)
        return self.on_cores(shape, down, across, (height, width))

    def on_cores(self, shape: Shape, down: int, across: int, shard: Shape = ()) -> MemoryConfig:
        if min(down, across) == 1:
            cores, strategy = self._first_cores(down * across), "width" if across > 1 else "height"
            return _sharded(shard or shape, cores, strategy, "row_major", bool(shard))
        is_turned = across > self.grid[0] or down > self.grid[1]
        grid = CoreGrid(x=down, y=across) if is_turned else CoreGrid(x=across, y=down)
        order = "col_major" if is_turned else "row_major"
        return _sharded(shard or shape, grid, "block", order, bool(shard))

    def memory_config(self, memory: str, shape: Shape, cores: int | None = None) -> MemoryConfig:
        """Returns what a row's word for a memory stands for."""
        if memory in ("", "dram", "l1"):
            return L1_MEMORY_CONFIG if memory == "l1" else DRAM_MEMORY_CONFIG
        if memory == "dram_sharded":
            spec = _sharded(shape, CoreGrid(x=8, y=1), "width").shard_spec
            return MemoryConfig(TensorMemoryLayout.WIDTH_SHARDED, BufferType.DRAM, spec)
        strategy, cores = memory.removesuffix("_sharded"), cores or self.cores
        are_alike = self._is_elementwise or self.op in ("group_norm", "tilize", "untilize")
        if "out_shard" in self.settings and are_alike:
            return self.in_shards(shape, self.sizes("out_shard"))
        if strategy == "block" and "program_grid" in self.settings:
            across, down = self.sizes("program_grid")
            is_turned = self.flag("transpose_mcast", False)
            return self.on_cores(shape, *((across, down) if is_turned else (down, across)))
        bands = ceil_div(math.prod(shape[:-1]), PAGE)
        if strategy == "block" and bands > 1:
            return _sharded(shape, self._rectangle(cores), "block")
        is_elementwise = self._is_elementwise or self.op == "cast"
        if strategy == "height" and bands.bit_count() == 1 and is_elementwise:
            cores = 1 << cores.bit_length() - 1  # these rows give the whole grid, not the shards'
        strategy = "height" if strategy == "height" else "width"
        return _sharded(shape, self._first_cores(cores), strategy)

    def result_config(self, shape: Shape) -> MemoryConfig | None:
        """If it is not stated, a sharded x's result is sharded, and any other is in DRAM."""
        memory = self["out_memory"] or (self["memory"] if "sharded" in self["memory"] else "dram")
        return None if self.on_ipu else self.memory_config(memory, shape)

    def _rectangle(self, cores: int) -> CoreGrid:
        """Returns the squarest one of so many cores, or of the most that fit."""
        sizes = ((x, y) for x in range(1, self.grid[0] + 1) for y in range(1, self.grid[1] + 1))
        fitting = (each for each in sizes if math.prod(each) <= cores)
        x, y = max(fitting, key=lambda each: (math.prod(each), -abs(each[0] - each[1]), each[0]))
        return CoreGrid(x=x, y=y)

    def _first_cores(self, cores: int) -> CoreRangeSet:
        columns = self.grid[0]
        return CoreRangeSet(
            CoreRange(CoreCoord(0, y), CoreCoord(min(columns, cores - y * columns) - 1, y))
            for y in range(ceil_div(cores, columns))
        )

    # Its arrays

    def array(self, shape: Sequence[int], dtype: str, memory: str | MemoryConfig) -> Any:
        if self.on_ipu:
            shards = jax.ShapeDtypeStruct((self.cores, *shape), dtype)
            return tile_put_sharded(shards, range(self.cores), self.device)
        block_float = dtype if dtype.endswith("_b") else None
        values = jax.ShapeDtypeStruct(shape, "bfloat16" if block_float else dtype)
        config = self.memory_config(memory, tuple(shape)) if isinstance(memory, str) else memory
        return grid_put(values, config, block_float, self.device)

    @property
    def x(self) -> Any:
        return self.array(self.shape, self["dtype"], self["memory"])

    @property
    def other(self) -> Any:
        dtype = self["other_dtype"] or self["dtype"]
        return self.array(self.other_shape, dtype, self["other_memory"])

    def interleaved(self, shape: Shape, memory: str, dtype: str = "") -> Tensor:
        """Returns an operand of a kernel that finds each page or row by itself."""
        # A narrow row-major array can fit L1 where the pages that stand for it do not.
        is_in_l1 = memory and not memory.startswith("dram") and not self.is_loose
        home = interleaved_l1(self.device) if is_in_l1 else None
        rows = shape[-2] if len(shape) > 1 and shape[-2] % PAGE else 0
        return Tensor(shape, dtype or self["dtype"], home, matrix_rows=rows)

    # Its prediction

    def profiled(self, fn: Callable[..., Any], *arrays: Any, launch: str = "") -> Launches:
        """Returns what `fn` launches, or only the launches with that name."""
        ops = profile(fn, self.device)(*arrays).ops
        return [op for op in ops if launch in ("", op.name)]

    def offloaded(
        self,
        fn: Callable[..., Any],
        *arrays: Any,
        launch: str = "",
        data_format: str | None = None,
        config: MemoryConfig | None = None,
        **arithmetic: Any,
    ) -> Launches:
        """As `profiled`, for ordinary ops, with the row's options."""
        if config is None:
            with _catalog.default_device(self.device):
                made = jax.eval_shape(fn, *(each.array for each in arrays))
            config = self.result_config(jax.tree.leaves(made)[0].shape)
        keeps_format = self["dtype"].endswith("_b") and self.op != "cast"
        stated_format = self.settings.get("out_dtype", "")
        data_format = data_format or (stated_format if "float" in stated_format else None)
        stated: dict[str, Any] = {
            "math_fidelity": self["fidelity"] or "HiFi4",
            "fp32_accumulate": self["fp32_acc"] == "1",
        }
        options = stated | arithmetic
        if policy := options.get("policy"):  # which then holds the arithmetic
            options["policy"] = dataclasses.replace(policy, **{k: options.pop(k) for k in stated})
        planned = offload(
            fn,
            self.device,
            fuse=False,
            max_cores=None if self["other_memory"] == "dram_sharded" else self.cores,
            memory_config=config,
            data_format=data_format or (self["dtype"] if keeps_format else None),
            **options,
        )
        return self.profiled(planned, *arrays, launch=launch)

    def launched(
        self, cls: Callable[..., Op], x: Tensor, result: Tensor, **fields: Any
    ) -> Launches:
        """Prices one kernel on arrays that no public call can lay out so, as row-major ones."""
        own = {"operands": (x,), "result": result, "device": self.device, "max_cores": self.cores}
        return priced(cls(**own | fields))
