"""JAX primitives on simulated Tenstorrent and Graphcore chips: their bits, and their cycles."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from tessella import reference
from tessella.arrays._tile_sharded import TileShardedArray
from tessella.chips._catalog import default_device, device, devices
from tessella.chips._description import Device
from tessella.errors import (
    ClockError,
    DeadlockError,
    PlacementError,
    TessellaError,
    TileMemoryError,
    UnsupportedError,
)
from tessella.ops._counter_primitive import cycle_count_p
from tessella.ops._counters import cycle_count, elapsed, ipu_cycle_count, is_ipu_model, measure
from tessella.ops._norm_primitives import layer_norm_p, residual_layer_norm_p
from tessella.ops._norms import layer_norm, residual_layer_norm
from tessella.ops._put import tile_put_replicated, tile_put_sharded
from tessella.profiling._profile import profile
from tessella.profiling._report import OpReport, Report

__version__ = "0.1.0"

__all__ = [
    "ClockError",
    "DeadlockError",
    "Device",
    "OpReport",
    "PlacementError",
    "Report",
    "TessellaError",
    "TileMemoryError",
    "TileShardedArray",
    "UnsupportedError",
    "cycle_count",
    "cycle_count_p",
    "default_device",
    "device",
    "devices",
    "elapsed",
    "ipu_cycle_count",
    "is_ipu_model",
    "layer_norm",
    "layer_norm_p",
    "measure",
    "profile",
    "reference",
    "residual_layer_norm",
    "residual_layer_norm_p",
    "tile_put_replicated",
    "tile_put_sharded",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("llm", "testing"):  # loaded on first use, since chex is slow to import
        return _importlib.import_module(f"tessella.{name}")
    raise AttributeError(f"module 'tessella' has no attribute {name!r}")
