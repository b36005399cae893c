"""JAX primitives on simulated Tenstorrent and Graphcore chips: their bits, and their cycles."""

import importlib as _importlib
import inspect as _inspect
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tessella._garbage import rarely_collected as _rarely_collected

with _rarely_collected():
    from tessella import reference
    from tessella._signatures import shorten as _shorten
    from tessella.arrays._cores import CoreCoord, CoreGrid, CoreRange, CoreRangeSet
    from tessella.arrays._grid_sharded import GridShardedArray
    from tessella.arrays._memory_config import (
        DRAM_MEMORY_CONFIG,
        L1_MEMORY_CONFIG,
        BufferType,
        MemoryConfig,
        ShardOrientation,
        ShardSpec,
        ShardStrategy,
        TensorMemoryLayout,
        create_sharded_memory_config,
    )
    from tessella.arrays._tile_sharded import TileShardedArray
    from tessella.chips._catalog import default_device, device, devices
    from tessella.chips._description import Device
    from tessella.chips._formats import bfloat4_b, bfloat8_b
    from tessella.compiler._policy import Policy
    from tessella.core._backend import cpu_backend
    from tessella.errors import (
        ClockError,
        DeadlockError,
        PlacementError,
        RaceError,
        TessellaError,
        TileMemoryError,
        UnsupportedError,
    )
    from tessella.ops.attention._api import attention
    from tessella.ops.collective._api import all_gather, reduce_scatter
    from tessella.ops.conv._api import Conv2dConfig, conv2d
    from tessella.ops.matmul._api import matmul
    from tessella.ops.matmul._configs import (
        MatmulMultiCoreReuseMultiCast1DProgramConfig,
        MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig,
        MatmulMultiCoreReuseMultiCastProgramConfig,
        MatmulMultiCoreReuseProgramConfig,
    )
    from tessella.ops.move._api import (
        tile_constant_replicated,
        tile_constant_sharded,
        tile_data_barrier,
        tile_gather,
        tile_put_replicated,
        tile_put_sharded,
    )
    from tessella.ops.norm._api import (
        layer_norm,
        residual_layer_norm,
        residual_rms_norm,
        rms_norm,
        supported,
    )
    from tessella.ops.norm._kcat import kcat_weights
    from tessella.ops.norm._op import (
        layer_norm_p,
        residual_layer_norm_p,
        residual_rms_norm_p,
        rms_norm_p,
    )
    from tessella.ops.reshard._api import grid_put
    from tessella.ops.softmax._api import softmax
    from tessella.ops.tile_map._api import tile_map
    from tessella.ops.tile_map._made import (
        tile_copy,
        tile_fill,
        tile_random_normal,
        tile_random_uniform,
    )

if _TYPE_CHECKING:
    from tessella import planning
    from tessella.clock._counter_primitive import cycle_count_p
    from tessella.clock._counters import (
        cycle_count,
        elapsed,
        ipu_cycle_count,
        is_ipu_model,
        measure,
    )
    from tessella.compiler._offload import offload
    from tessella.frontends.torch._api import from_torch
    from tessella.porting._api import port
    from tessella.profiling._op_report import OpReport
    from tessella.profiling._profile import profile
    from tessella.profiling._report import Report
    from tessella.profiling.accuracy._compare import compare
    from tessella.profiling.accuracy._tune import tune

__version__ = "0.1.0"

__all__ = [
    "DRAM_MEMORY_CONFIG",
    "L1_MEMORY_CONFIG",
    "BufferType",
    "ClockError",
    "Conv2dConfig",
    "CoreCoord",
    "CoreGrid",
    "CoreRange",
    "CoreRangeSet",
    "DeadlockError",
    "Device",
    "GridShardedArray",
    "MatmulMultiCoreReuseMultiCast1DProgramConfig",
    "MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig",
    "MatmulMultiCoreReuseMultiCastProgramConfig",
    "MatmulMultiCoreReuseProgramConfig",
    "MemoryConfig",
    "OpReport",
    "PlacementError",
    "Policy",
    "RaceError",
    "Report",
    "ShardOrientation",
    "ShardSpec",
    "ShardStrategy",
    "TensorMemoryLayout",
    "TessellaError",
    "TileMemoryError",
    "TileShardedArray",
    "UnsupportedError",
    "all_gather",
    "attention",
    "bfloat4_b",
    "bfloat8_b",
    "compare",
    "conv2d",
    "cpu_backend",
    "create_sharded_memory_config",
    "cycle_count",
    "cycle_count_p",
    "default_device",
    "device",
    "devices",
    "elapsed",
    "from_torch",
    "grid_put",
    "ipu_cycle_count",
    "is_ipu_model",
    "kcat_weights",
    "layer_norm",
    "layer_norm_p",
    "matmul",
    "measure",
    "offload",
    "planning",
    "port",
    "profile",
    "reduce_scatter",
    "reference",
    "residual_layer_norm",
    "residual_layer_norm_p",
    "residual_rms_norm",
    "residual_rms_norm_p",
    "rms_norm",
    "rms_norm_p",
    "softmax",
    "supported",
    "tile_constant_replicated",
    "tile_constant_sharded",
    "tile_copy",
    "tile_data_barrier",
    "tile_fill",
    "tile_gather",
    "tile_map",
    "tile_put_replicated",
    "tile_put_sharded",
    "tile_random_normal",
    "tile_random_uniform",
    "tune",
]

_ON_FIRST_USE = {
    "cycle_count_p": "tessella.clock._counter_primitive",
    "cycle_count": "tessella.clock._counters",
    "elapsed": "tessella.clock._counters",
    "ipu_cycle_count": "tessella.clock._counters",
    "is_ipu_model": "tessella.clock._counters",
    "measure": "tessella.clock._counters",
    "offload": "tessella.compiler._offload",
    "from_torch": "tessella.frontends.torch._api",
    "port": "tessella.porting._api",
    "OpReport": "tessella.profiling._op_report",
    "profile": "tessella.profiling._profile",
    "Report": "tessella.profiling._report",
    "compare": "tessella.profiling.accuracy._compare",
    "tune": "tessella.profiling.accuracy._tune",
}
"""The modules of the names that a program which only calls the kernels never loads."""


def _shorten_all(*values: object) -> None:
    for each in filter(_inspect.isfunction, values):
        _shorten(each)


_shorten_all(*map(globals().get, __all__))


def __getattr__(name: str) -> _Any:
    if name in ("compat", "llm", "nn", "planning", "precision", "rows", "testing", "ttl"):
        return _importlib.import_module(f"tessella.{name}")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'tessella' has no attribute {name!r}")
    globals()[name] = value = getattr(_importlib.import_module(_ON_FIRST_USE[name]), name)
    _shorten_all(value)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
