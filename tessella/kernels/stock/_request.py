"""What a stock kernel is asked to do."""

import dataclasses
import math

from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.chips._formats import size_in_bytes
from tessella.kernels._homes import Home

FIDELITIES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
"""How many phases a multiply takes on Tensix's matrix unit."""


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    """With 1 along the axes that it is broadcast over."""
    dtype: str
    home: Home | None = None
    in_banks: bool = False
    """Width-sharded in DRAM."""

    def __post_init__(self) -> None:
        """Seen in another shape, a sharded array's pages are somewhere on its cores."""
        if self.home and not self.home.covers(self.bands, self.columns):
            object.__setattr__(self, "home", Home(self.home.cores))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bands(self) -> int:
        return ceil_div(math.prod(self.shape[:-1]), PAGE)

    @property
    def columns(self) -> int:
        return ceil_div(math.prod(self.shape[-1:]), PAGE)

    @property
    def pages(self) -> int:
        return self.bands * self.columns

    @property
    def page_bytes(self) -> int:
        return size_in_bytes(PAGE * PAGE, self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StockRequest:
    """A matmul's operands are [batch, M, K] and [batch or 1, K, N]."""

    name: str
    operands: tuple[Array, ...]
    result: Array
    device: Device
    axes: tuple[int, ...] = ()
    """Those that are reduced, or a transpose's permutation."""
    math_fidelity: str = "HiFi4"
    fp32_accumulate: bool = False
    max_cores: int | None = None
    multicasts: bool = False
    """Whether a matmul takes the multicast kernel although its weights are sharded in DRAM."""
    dram_readers: int = 1
    """The cores that share each bank of a matmul's DRAM-sharded weights."""
    tiles: tuple[int, ...] | None = None
    """On an IPU, those that each have such operands. None if they are spread over the chip."""
    across_tiles: bool = False
    """Whether a reduction then adds up the tiles' results."""

    @property
    def shape(self) -> tuple[int, ...]:
        """For a matmul, [batch, M, K, N]."""
        if self.name == "matmul":
            return (*self.operands[0].shape, self.result.shape[-1])
        return self.operands[0].shape if self.axes else self.result.shape

    @property
    def dtype(self) -> str:
        return max(self.operands, key=lambda each: each.size, default=self.result).dtype

    @property
    def cores(self) -> int:
        return min(self.max_cores or self.device.num_tiles, self.device.num_tiles)

    @property
    def phases(self) -> int:
        return FIDELITIES[self.math_fidelity]

    @property
    def intermediate(self) -> str:
        return "float32" if self.fp32_accumulate else "bfloat16"
