"""Graphcore's TessellateIPU, on Tessella: its names, submodule paths and quirks.

After `tessella.compat.install()`, `import tessellate_ipu` gives this package.
"""

import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy.typing

from tessella import cycle_count_p
from tessella.clock._counters import is_ipu_model
from tessella.compat._backend import IpuDevice, IpuTargetType
from tessella.compat.tessellate_ipu import (
    _array,
    _householder,
    _jacobi,
    _paths,
    _primitives,
    _random,
    _vertices,
)
from tessella.compat.tessellate_ipu._array import (
    TileShardedArray,
    ipu_cycle_count,
    tile_constant_replicated,
    tile_constant_sharded,
    tile_data_barrier,
    tile_gather,
    tile_put_replicated,
    tile_put_sharded,
)
from tessella.compat.tessellate_ipu._primitives import tile_map

create_ipu_tile_primitive = _vertices.NeedsVertices("create_ipu_tile_primitive")
declare_ipu_tile_primitive = _vertices.NeedsVertices("declare_ipu_tile_primitive")
register_ipu_tile_primitive = _vertices.NeedsVertices("register_ipu_tile_primitive")

__all__ = [
    "IpuDevice",
    "IpuTargetType",
    "TileShardedArray",
    "create_ipu_tile_primitive",
    "declare_ipu_tile_primitive",
    "ipu_cycle_count",
    "is_ipu_model",
    "register_ipu_tile_primitive",
    "tile_constant_replicated",
    "tile_constant_sharded",
    "tile_data_barrier",
    "tile_gather",
    "tile_map",
    "tile_put_replicated",
    "tile_put_sharded",
]

_IMPLEMENTED: dict[str, Any] = {
    **{
        name: value
        for module in (_array, _householder, _jacobi, _primitives, _random, _vertices)
        for name, value in vars(module).items()
    },
    **_primitives.PRIMITIVES,
    **{name: globals()[name] for name in __all__},
    "DTypeLike": numpy.typing.DTypeLike,
    "NDArray": numpy.typing.NDArray,
    "hw_cycle_count_p": cycle_count_p,
    "ipu_hw_cycle_count": ipu_cycle_count,
    "tile_barrier": tile_data_barrier,
}


def _add_module(path: str, names: Iterable[str]) -> None:
    """What is not implemented is there for C++ vertices."""
    module = sys.modules[f"{__name__}.{path}"] = types.ModuleType(f"{__name__}.{path}")
    module.__path__ = []
    vars(module).update({n: _IMPLEMENTED.get(n) or _vertices.NeedsVertices(n) for n in names})
    parent, _, own = module.__name__.rpartition(".")
    setattr(sys.modules[parent], own, module)


_add_module("utils", _paths.UTILS.split())
for _package, _modules in _paths.PACKAGES.items():
    _add_module(_package, " ".join(_modules.values()).split())
    for _name, _names in _modules.items():
        _add_module(f"{_package}.{_name}", _names.split())
