"""What a chip description holds. Costs are in cycles of the tile clock, rates in bytes a cycle."""

import dataclasses
from typing import Any, Literal

from tessella._integers import ceil_div
from tessella.chips._formats import format_name
from tessella.errors import UnsupportedError

Family = Literal["tensix", "ipu"]

PAGE = 32
"""The side of a Tensix page."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensixCosts:
    """Per-instruction and per-transfer costs of a Tensix chip."""

    launch: int
    """From the launch to a thread's first instruction."""
    launch_spread: float
    """By how much later the last core starts, for each core that works."""
    launch_gap: int
    """Idle time between two queued launches."""
    counter_read: int
    sync: int
    """One signal to every core and back."""

    pass_init: int
    """Configuring the compute units and filling their pipeline."""
    code_fetch: int
    """Fetching the instructions of one of a stock kernel's operations, the first time."""
    unpack_rate: float
    pack_rate: float
    format_change: int
    """Setting the unpacker up for pages of another format."""
    sfpu_call: int
    """Starting and ending a routine of vector code. Each of its instructions takes one cycle."""
    sfpu_binary: int
    """An add, subtract or multiply of one page."""
    sfpu_rsqrt: int
    sfpu_row_sum: int
    sfpu_spread: int
    """Copying a page's first column to the others, in the vector unit."""
    scalar_store: int
    """A RISC-V core's store of one word to L1."""
    scalar_compare: int
    """Its loading a float and keeping the larger of two."""

    sfpu_simple: int
    """A comparison, a select, a maximum, a change of sign or a ReLU."""
    sfpu_step: int
    """One multiply-add of a polynomial, on a page."""
    sfpu_exp: int
    sfpu_float32_exp: int
    """The accurate one for a 32-bit Dst, which is set up for each page."""
    sfpu_rough_exp: int
    """The approximation that softmax uses."""
    sfpu_flash_exp: int
    """The rougher one that attention takes of its scores."""
    sfpu_column_exp: int
    """The one with which it rescales its sums, on a page's first column."""
    sfpu_sqrt: int
    sfpu_reciprocal: int
    sfpu_div: int
    sfpu_tanh: int
    sfpu_sigmoid: int
    sfpu_silu: int
    sfpu_gelu: int
    sfpu_gelu_tanh: int
    sfpu_gelu_approx: int
    sfpu_prepass: int
    """The pass of its own, set up anew for each page, that activates a product's operand."""
    sfpu_to_integer: int
    sfpu_sort: int
    """Merging a page into each row's 32 largest, with their indices."""
    sfpu_merge: int
    """The same, if the page is sorted already."""
    multiply_phase: float
    """One fidelity phase of the matrix unit, on one page."""
    reduce_phase: float
    matmul_phase: float
    matmul_spill: float
    """Handing a page of sums to the packer after a block of K, and taking it back."""
    tilize_page: int
    """Turning 32 rows into a page, or back."""
    pool_page: int
    """Unpacking 32 channels of one window as rows, and reducing them."""
    page_overhead: float
    """A stock kernel's handshakes between unpacker, math and packer."""
    row_fill: int
    """A RISC-V core's copying a page's first row to the others."""
    scalar_fill: int

    transfer_issue: int
    piece_issue: int
    """Issuing the transfer of a small part of a page."""
    dram_page_issue: int
    """Finding an interleaved page's bank and issuing its transfer."""
    next_page_issue: int
    """The same for each further page before a barrier."""
    row_issue: int
    """Issuing one of a list of reads from the core's own L1, as a convolution's reader does."""
    piece_lookup: int
    """Finding and issuing the read of one row of an interleaved page."""
    dram_latency: int
    write_latency: int
    """Until a write to DRAM or to another core is acknowledged."""
    dram_read_rate: float
    """Of one bank, while interleaved pages contend for the NoC."""
    dram_write_rate: float
    dram_crossed_rate: float
    """Of one bank, reading over the writers' NoC or writing over the readers'."""
    dram_direct_rate: float
    """Of one bank, to a core beside it."""
    dram_request: float
    """The least time that a write keeps a bank busy."""
    dram_read_request: float
    """The same for a read. It bounds pages of bfloat4_b, and short rows."""
    queue_drain: int
    """From a queue's last page to its arrival. Other requests hide the rest of the latency."""
    l1_drain: int
    """The same for a queue at the cores' L1, or on the way there."""
    l1_latency: int
    """A round trip to another core's L1."""
    l1_rate: float
    """At which one core's L1 serves the others."""
    row_read_rate: float
    """At which the links of one row of the grid carry reads from all over the chip's L1."""
    row_write_rate: float
    row_neighbour_rate: float
    """The same for copies between nearby cores."""
    noc_rate: float
    noc_latency: int
    noc_hop: int
    loopback_latency: int
    """A NoC transfer within one core."""
    multicast_rate: float
    multicast_start: int
    """Hearing that the receivers are ready, and reserving the path."""
    multicast_receiver: float
    """What each receiver adds to that."""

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
    combine_workers: int
    """Adding up the workers' partial sums."""

    vertex_steps: tuple[tuple[str, tuple[float, float]], ...]
    """Each stock loop's steps for a vector, in float32 and in float16."""
    integer_steps: tuple[tuple[str, int], ...]
    """For one element. Any op that is not listed takes as many as an add."""
    scaled_add_start: int
    gelu_start: int
    gelu_steps: float
    """For four vectors of float16."""
    reduction_start: int
    column_steps: float
    """Around the loop that sums two vectors of columns."""
    reduction_stage: int
    amp_rate: int
    """Float16 multiply-accumulates in a cycle."""
    amp_float8_gain: int
    amp_start: int
    amp_block: int
    """Loading a block of weights."""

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
    barrier: int = 0
    """For a collective that opens its connections, and waits until all chips have."""
    rings: tuple[int, ...] = ()
    """The sizes of the systems whose chips form a ring."""
    is_torus: bool = False
    """Whether each axis of a mesh is a ring of its own."""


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
    """The floating-point types that kernels take on this chip, block floats included."""
    grid: tuple[int, int] | None = None
    """A Tensix chip's compute grid, as (columns, rows)."""

    _float8_dtypes: tuple[str, ...] = ()
    _reserved_memory: int
    _dram_banks: int = 0
    _dram_bytes: int = 0
    _costs: TensixCosts | IpuCosts
    _links: Links | None
    _largest_grid: tuple[int, int] | None = None
    """All the cores that such a card has, whatever its firmware and dispatch leave to kernels."""
    _system: str = ""
    """The name of the system that it is in, such as `t3k`. A card that is named alone has none."""
    _system_chips: int = 0

    @property
    def _full_name(self) -> str:
        """The name that gives this chip in its system, and so the one to store."""
        return self._system or self.name

    def _agrees_with(self, other: "Device") -> bool:
        """Returns whether both may be one chip. A card that is named alone may be in any system."""
        are_alike = (self.name, self.grid) == (other.name, other.grid)
        return self == other or (are_alike and not (self._system and other._system))

    def _is_ring(self, chips: int) -> bool:
        """Returns whether so many chips along one mesh axis form a ring, and not a line."""
        if self._links is None or chips <= 2:
            return False
        return self._links.is_torus or (chips == self._system_chips and chips in self._links.rings)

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
        name = format_name(dtype)
        if name not in self.dtypes:
            raise UnsupportedError(
                f"{what}={dtype!r} is not supported on {self.name}; use {', '.join(self.dtypes)}"
            )
        return name

    def __str__(self) -> str:
        notes = [f"{self.grid[0]}x{self.grid[1]}"] if self.grid else []
        if self._system:
            notes.append(f"1 of {self._system_chips} chips")
        return f"{self._full_name} ({', '.join(notes)})" if notes else self._full_name

    def __repr__(self) -> str:
        grid = "" if self.grid is None else f", grid={self.grid}"
        return f"device({self._full_name!r}{grid})"


def whole_pages(elements: int) -> int:
    """So many elements, padded to the side of a page."""
    return ceil_div(elements, PAGE) * PAGE


DeviceLike = Device | str | None
