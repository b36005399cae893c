"""What upstream offers for C++ vertices. Plain data and arithmetic work, and the rest raises."""

import enum
from typing import Any, NoReturn

import numpy as np

from tessella._integers import ceil_div
from tessella.errors import UnsupportedError


class NeedsVertices:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self.__name__} needs C++ vertices, which Tessella cannot run; write the vertex as a "
            "JAX function of one shard, and pass that to tile_map"
        )

    def __getattr__(self, name: str) -> "NeedsVertices":
        if name.startswith("_"):
            raise AttributeError(name)
        return NeedsVertices(f"{self.__name__}.{name}")

    def __repr__(self) -> str:
        return f"<{self.__name__}, which needs C++ vertices>"


_DTYPES = {
    "BOOL": "bool",
    "CHAR": "int8",
    "UNSIGNED_CHAR": "uint8",
    "SHORT": "int16",
    "UNSIGNED_SHORT": "uint16",
    "INT": "int32",
    "UNSIGNED_INT": "uint32",
    "HALF": "float16",
    "FLOAT": "float32",
}
IpuType: Any = enum.IntEnum("IpuType", list(_DTYPES), start=0)  # type: ignore[misc]


def from_numpy_dtype_to_ipu_type(dtype: Any) -> Any:
    if isinstance(dtype, IpuType):
        return dtype
    return IpuType[{own: name for name, own in _DTYPES.items()}[np.dtype(dtype).name]]


def from_ipu_type_to_numpy_dtype(ipu_type: Any) -> np.dtype[Any]:
    return np.dtype(_DTYPES[ipu_type.name])


def make_num_elements_per_worker(N: int, num_workers: int) -> np.ndarray:
    return np.array([len(range(first, N, num_workers)) for first in range(num_workers)], np.int32)


def make_ipu_vector1d_worker_offsets(
    size: int,
    vector_size: int = 2,
    num_workers: int = 6,
    wdtype: Any = np.uint16,
    allow_overlap: bool = False,
    grain_size: int | None = None,
) -> np.ndarray:
    """Where each worker's share starts, and where the last one ends, in vectors."""
    grain = grain_size or vector_size
    if size < grain or size % 2 or grain % vector_size or (size % grain and not allow_overlap):
        raise AssertionError(f"size={size} is not an even number of grains of {grain}; pad it")
    share = ceil_div(size, grain * num_workers)
    grains = np.minimum(np.arange(num_workers + 1) * share, size // grain)
    offsets: np.ndarray = (grains * (grain // vector_size)).astype(wdtype)
    return offsets
