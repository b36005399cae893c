"""The sharding rules of tt-metal's models/tt_transformers/tt/model_config.py, under its names."""

import enum
import math

from absl import logging

from tessella._integers import ceil_div, checked_integer
from tessella.arrays import _memory_config as memory
from tessella.arrays._cores import CoreGrid
from tessella.arrays._memory_config import MemoryConfig, ShardStrategy, create_sharded_memory_config
from tessella.chips import _catalog
from tessella.chips._description import PAGE, Device
from tessella.errors import _ArgumentError

_GALAXY_VOCABULARY = 128 * 1024
_USUAL_CORES = 32
_FF1_GRID = CoreGrid(x=7, y=4)
"""Proven on silicon for Llama-70B."""
_FF1_COLUMNS = {8: 8, 12: 6, 16: 8, 20: 5, 24: 8, 32: 8}
"""By the other numbers of cores that have a known rectangle."""


class TensorGroup(enum.Enum):
    """The kinds of tensor in a decoder layer."""

    FF1_FF3 = "ff1_3"
    FF2 = "ff2"
    WQKV = "wqkv"
    WO = "wo"
    KV_CACHE = "kv_cache"
    ACTIVATION = "activation"


_WEIGHTS = (TensorGroup.WQKV, TensorGroup.WO, TensorGroup.FF1_FF3, TensorGroup.FF2)


def compute_padded_vocab_size(vocab_size: int, num_devices: int) -> int:
    """The vocabulary, rounded up so that each chip's slice of the logits is whole pages."""
    unit = PAGE * checked_integer("num_devices", num_devices, 1)
    return ceil_div(checked_integer("vocab_size", vocab_size, 0), unit) * unit


def compute_galaxy_padded_vocab_size(vocab_size: int, num_devices: int) -> int:
    """As `compute_padded_vocab_size`, but at least the 128 Ki columns of Galaxy's layout."""
    size = max(checked_integer("vocab_size", vocab_size, 0), _GALAXY_VOCABULARY)
    return compute_padded_vocab_size(size, num_devices)


def compute_galaxy_width_shard_cores(width: int, max_cores: int = _USUAL_CORES) -> int:
    """The most cores, up to `max_cores`, that get equal shards of whole pages.

    A prime number of pages can land on one core. `rank_layouts` allows a short last shard.
    """
    if not hasattr(width, "__index__") or width <= 0 or width % PAGE:
        raise _ArgumentError(f"width must be a positive multiple of {PAGE}; got {width!r}")
    pages, most = int(width) // PAGE, checked_integer("max_cores", max_cores, 1)
    small = (n for n in range(1, min(most, math.isqrt(pages)) + 1) if pages % n == 0)
    return max(cores for n in small for cores in (n, pages // n) if cores <= most)


def create_galaxy_ff1_out_reduce_scatter_memcfg(
    hidden_dim: int, mesh_rows: int, mesh_cols: int
) -> MemoryConfig:
    """The width-sharded config for one chip's part of FF1's output, after its reduce-scatter.

    The weight is split over the mesh's rows, and each result is scattered over its columns. A
    width that no known grid divides stays on 28 cores, and a warning is logged.
    """
    width = checked_integer("hidden_dim", hidden_dim, 1)
    width //= checked_integer("mesh_rows", mesh_rows, 1) * checked_integer(
        "mesh_cols", mesh_cols, 1
    )
    grid = _FF1_GRID
    if width % (PAGE * grid.num_cores):
        cores = 0 if width % PAGE else compute_galaxy_width_shard_cores(width)
        if columns := _FF1_COLUMNS.get(cores):
            grid = CoreGrid(x=columns, y=cores // columns)
        else:
            logging.warning("no known grid divides FF1's width of %d; using 28 cores", width)
    return create_sharded_memory_config((PAGE, max(width, 1)), grid, ShardStrategy.WIDTH)


def should_pad_sampling_logits_to_power_of_2(
    base_model_name: str, padded_vocab_size: int, sampling_splits: int
) -> bool:
    """Whether a slice of the logits is no power of two wide, as top-k on many cores needs.

    The model's name is ignored. That top-k also needs a width from 8192 to 65534, which this rule
    does not check: padding to 65536 only makes it slower.
    """
    splits = checked_integer("sampling_splits", sampling_splits, 1)
    width = checked_integer("padded_vocab_size", padded_vocab_size) // splits
    return width > 0 and width.bit_count() != 1


def dram_sharded_matmul_num_workers(
    model_name: str, device_name: str | Device, tensor_group: TensorGroup, n: int
) -> int:
    """How many cores read each DRAM bank in a decode matmul with `n` output columns.

    It is 2 only where that was measured: for Llama-3.1-8B's weights on a P150, if a bank's columns
    of pages can be halved. Any other model or board gets 1.
    """
    model = str(model_name).rpartition("/")[2].removesuffix("-Instruct")
    board = (
        device_name._full_name
        if isinstance(device_name, Device)
        else _catalog.spelt(str(device_name))
    )
    is_weight = memory.checked_member(TensorGroup, tensor_group) in _WEIGHTS
    bank_columns = ceil_div(checked_integer("n", n, 1), PAGE * _catalog.device("p150")._dram_banks)
    is_measured = model == "Llama-3.1-8B" and board == "p150" and is_weight
    return 2 if is_measured and bank_columns % 2 == 0 else 1


def even_shard_grid(pages: int, grid: tuple[int, int]) -> CoreGrid:
    """The grid of the norm before attention: the divisor of `pages` that is nearest to 32 cores."""
    columns, rows = grid
    fitting = (
        CoreGrid(x=x, y=y)
        for y in range(1, rows + 1)
        for x in range(1, columns + 1)
        if pages % (x * y) == 0
    )
    return min(fitting, key=lambda each: (abs(each.num_cores - _USUAL_CORES), each.num_cores))
