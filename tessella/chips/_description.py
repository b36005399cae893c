"""What a chip description holds. Costs are in cycles of the tile clock, rates in bytes a cycle."""

import dataclasses
from typing import Any, Literal

import numpy as np

from tessella.errors import UnsupportedError

Family = Literal["tensix", "ipu"]

PAGE = 32
"""The side of a Tensix page."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensixCosts:
    """Per-instruction and per-transfer costs of a Tensix chip."""

    launch: int
    """From the launch to a thread's first instruction."""
    launch_gap: int
    """Idle time between two queued launches."""
    counter_read: int
    sync: int
    """One signal to every core and back."""

    pass_init: int
    """Configuring the compute units and filling their pipeline."""
    unpack_rate: float
    pack_rate: float
    sfpu_binary: int
    """An add, subtract or multiply of one page."""
    sfpu_rsqrt: int
    sfpu_row_sum: int
    sfpu_spread: int
    """Copying a page's first column to the others, in the vector unit."""
    scalar_store: int
    """A RISC-V core's store of one word to L1."""

    transfer_issue: int
    dram_page_issue: int
    """Finding an interleaved page's bank and issuing its transfer."""
    dram_latency: int
    dram_bank_rate: float
    noc_rate: float
    noc_latency: int
    noc_hop: int
    loopback_latency: int
    """A NoC transfer within one core."""
    multicast_rate: float

    noc_size: tuple[int, int]
    worker_x: tuple[int, ...]
    """NoC coordinates of the compute grid's columns."""
    worker_y: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class IpuCosts:
    """Per-instruction and per-transfer costs of an IPU. A step is one turn of one worker."""

    launch: int
    launch_gap: int
    counter_read: int
    sync: int

    workers: int
    vertex_start: int
    """Starting the workers on a loop and joining them."""
    datapath_bytes: int
    accumulator_bytes: int
    """Input bytes that one accumulating instruction takes."""
    rsqrt_steps: int
    combine_workers: int
    """Adding up the workers' partial sums."""

    exchange_rate: float
    exchange_latency: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Links:
    """What joins a chip to its neighbour: Ethernet or IPU-Link."""

    count: int
    rate: float
    """Of one link, in each direction."""
    page_start: int
    """Starting to send one page."""
    latency: int
    most_chips: int
    """In the largest system that is built from this card."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Device:
    """One simulated chip. Get one from `tessella.device`."""

    name: str
    family: Family
    architecture: str
    num_tiles: int
    clock_hz: float
    tile_memory: int
    """Bytes of memory on each tile."""
    dtypes: tuple[str, ...]
    """The floating-point types that kernels take on this chip."""
    grid: tuple[int, int] | None = None
    """A Tensix chip's compute grid, as (columns, rows)."""

    _reserved_memory: int
    _dram_banks: int = 0
    _dram_bytes: int = 0
    _costs: TensixCosts | IpuCosts
    _links: Links | None

    @property
    def _page_shape(self) -> tuple[int, int]:
        return (PAGE, PAGE) if self.family == "tensix" else (1, 1)

    @property
    def _usable_memory(self) -> int:
        return self.tile_memory - self._reserved_memory

    @property
    def _matmul_dtype(self) -> str:
        """The type that the matrix unit reads exactly, in either operand."""
        return "bfloat16" if self.family == "tensix" else "float16"

    def _checked_dtype(self, what: str, dtype: Any) -> str:
        try:
            name: str = np.dtype(dtype).name
        except TypeError:
            name = ""
        if name not in self.dtypes:
            raise UnsupportedError(
                f"{what}={dtype!r} is not supported on {self.name}; use {' or '.join(self.dtypes)}"
            )
        return name

    def __str__(self) -> str:
        return self.name if self.grid is None else f"{self.name} ({self.grid[0]}x{self.grid[1]})"

    def __repr__(self) -> str:
        grid = "" if self.grid is None else f", grid={self.grid}"
        return f"device({self.name!r}{grid})"
