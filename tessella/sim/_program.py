"""The program IR: what every tile does for one launch.

Data moves in pages: 32x32 elements on Tensix, one element on an IPU. A band is one row of pages.
Addresses may depend on loop counters, but sizes and trip counts may not. So neither does timing,
which lets the engine run alike tiles once and skip a loop's steady state.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._formats import size_in_bytes
from tessella.numerics._expression import Node, ancestry
from tessella.sim._index import Index, Variable, Variables, resolve

_ALIGNMENT = 8
CORE = Variable("core")
"""The tile's own number."""


class RowOrder(Frozen):
    """Lists the rows of an array of leading `shape` shard by shard."""

    shape: tuple[int, ...]
    axis: int
    shards: tuple[int, ...]

    def rows(self) -> np.ndarray:
        numbered = np.arange(math.prod(self.shape)).reshape(self.shape)
        return np.moveaxis(numbered.take(self.shards, self.axis), self.axis, 0).ravel()


class PagedArray(Frozen):
    """A view of a matrix outside the tile: in DRAM on Tensix, spread over all tiles on an IPU.

    Each group of rows starts a new band. Views with the same name share their storage.
    """

    name: str
    dtype: str
    groups: int
    rows: int
    width: int
    order: RowOrder | None = None
    holders: int = 0
    """If not 0, it is in the L1 of so many Tensix cores, and reached over the NoC."""
    is_sharded: bool = False
    """Then pages that are read together lie together, on few of those."""

    def pages(self, page_shape: tuple[int, int]) -> tuple[int, int]:
        """Its bands and columns."""
        height, width = page_shape
        return self.groups * ceil_div(self.rows, height), ceil_div(self.width, width)


class Buffer(Frozen):
    name: str
    dtype: str
    pages: int
    circular: bool = False


class Window(Frozen):
    """A rectangle of a tensor's pages, taken in row-major order."""

    tensor: PagedArray
    band: Index
    column: Index
    bands: int
    columns: int
    shift: int = 0
    """Its pages start so many elements to the right of the tensor's. It can only be read."""
    has_one_row: bool = False
    """Then a page is read only as far as its first row goes, which ends in its second quarter."""

    @property
    def pages(self) -> int:
        return self.bands * self.columns


class Stretch(Frozen):
    """Some of a window's pages, in its order."""

    window: Window
    start: Index
    pages: int


class Span(Frozen):
    """Pages of a buffer. In a circular one, reads count from the front and writes from the back."""

    buffer: Buffer
    start: Index
    pages: int
    stride: int = 1
    shift: int = 0
    """As a `Window`'s."""
    is_at_back: bool | None = None
    """Which end it counts from, if it reads what is reserved or writes what was waited for."""


class TeamSpan(Frozen):
    """Pages of a buffer that each member of the tile's team has, `per_member` from each in turn.

    `start` may depend on loop counters, but not on the tile's arguments.
    """

    buffer: Buffer
    start: Index
    pages: int
    per_member: int


class Cores(Frozen):
    """A rectangle of tiles."""

    first: Index
    columns: int = 1
    rows: int = 1
    row_step: int = 0

    def listed(self, variables: Variables) -> list[int]:
        first, rows = int(resolve(self.first, variables)), range(self.rows)
        return [first + y * self.row_step + x for y in rows for x in range(self.columns)]


class Channel(Frozen):
    """Where a message goes. Each receiver takes a channel's messages in their order."""

    name: str
    receivers: Cores
    is_announced: bool = False
    """Whether the program signals each arrival itself, so that `Receive` does not wait for it."""


Place = Window | Stretch | Span


class _RingInstruction(Frozen):
    buffer: Buffer
    pages: int


class Reserve(_RingInstruction):
    """Waits for free pages at the back of a circular buffer."""


class Push(_RingInstruction):
    """Hands reserved pages to the consumer."""


class Wait(_RingInstruction):
    """Waits for pages at the front of a circular buffer."""


class Pop(_RingInstruction):
    """Frees the front pages."""


class Transfer(Frozen):
    """Starts a copy. The bytes arrive at the thread's next `Barrier`."""

    source: Window | Span | TeamSpan
    target: Window | Span
    over_link: int = 0
    """1 to the next chip, and -1 to the one before. A `Barrier` waits until the bytes have left."""

    @property
    def local(self) -> Span:
        """The end, or one of the ends, in this tile's memory."""
        return next(end for end in (self.target, self.source) if isinstance(end, Span))

    @property
    def window(self) -> Window | None:
        return next((end for end in (self.source, self.target) if isinstance(end, Window)), None)


class Multicast(Frozen):
    """Starts a copy to every member of the tile's team, sent once for each rectangle of cores.

    If the source is the target, it is what the tile has pushed, and goes only to the others.
    """

    source: Span
    target: Span
    rectangles: int


class Send(Frozen, eq=False):
    """Starts copies to other tiles: message i takes `pages` pages from `starts[i]`."""

    source: Buffer
    starts: np.ndarray
    tiles: np.ndarray
    target: str
    target_starts: np.ndarray
    pages: int


class Barrier(Frozen):
    """Waits for the copies that this thread has started."""

    handle: int = 0
    """If not 0, only the `Burst`s with that handle are then known to be done."""


class Expect(Frozen):
    """Tells a channel's sender that there is room for one more message."""

    channel: str


class Receive(Frozen):
    """Waits for a channel's next message, which has been expected unless it is announced."""

    channel: str
    target: Span
    is_announced: bool = False


class Sync(Frozen):
    """Waits for every thread of the launch to reach a `Sync`."""


class Signal(Frozen):
    """Adds one to a semaphore on every tile, or on all of its team, the first or a neighbour."""

    semaphore: str
    to: Literal["chip", "leader", "team", "next", "previous"] = "chip"


class Await(Frozen):
    """Waits for the tile's own semaphore to reach `count`, and takes that much off it."""

    semaphore: str
    count: int
    sender: Literal["chip", "team", "link", "barrier", "self"] = "chip"
    """How far the signals travel."""


class Configure(Frozen):
    """Sets up a Tensix core's compute units for a pass."""


class Fill(Frozen):
    """A scalar core stores `value` down a page's first column."""

    target: Span
    value: float


class Spread(Frozen):
    """Copies a page's first column to every column of another page."""

    source: Span
    target: Span
    by_vector_unit: bool = False
    """Otherwise a scalar core stores the words one by one."""


class Acquire(Frozen):
    """Waits for Dst, the registers that a Tensix core's vector unit reads and writes."""


class Unpack(Frozen):
    """Brings a page of a buffer to a slot of Dst."""

    buffer: Buffer
    page: Index
    slot: int


class Turn(Frozen):
    """Transposes the page in a slot of Dst."""

    slot: int


class Routine(Frozen):
    """Vector code that works on Dst."""

    name: str
    source: str
    """Its definition, in SFPI."""
    instructions: int
    """How many it runs, and how many cycles they wait for one another or for their addresses."""
    stalls: int
    length: int
    """How many instructions its code has."""
    takes_page: bool = False
    """Whether it is told which page of the row it works on."""


class Pack(Frozen):
    """Hands Dst to the packer, which stores each slot as a page of a buffer."""

    pages: tuple[tuple[int, Buffer, Index], ...]
    overlaps: bool
    """Whether only half of Dst is handed over, so that the vector unit goes on in the other."""
    clears: bool = True


Action = Acquire | Unpack | Turn | Routine | Pack
PAGE_IN_COMPUTE = Variable("page")


class Compute(Frozen, eq=False):
    """Evaluates an expression on `bands` x `columns` pages.

    A sum lives in an accumulator from its first `accumulates` until a `Compute` uses its value.
    """

    loads: tuple[tuple[Node, Span], ...] = ()
    stores: tuple[tuple[Node, Span], ...] = ()
    accumulates: tuple[Node, ...] = ()
    bands: int = 1
    columns: int = 1
    terms: int = 0
    """How many columns (rows, for a column sum) are not padding."""
    clears_padding: bool = False
    """The columns past `terms` are stored as zeros."""
    first_column: Index = 0
    """Which page of the row it starts at, for an iota."""
    actions: tuple[Action, ...] = ()
    """How a generated kernel does it. They are repeated for each `stride` columns of pages.

    Several values for each row then share a page, and the `shift` of a span is a value's column.
    """
    stride: int = 1

    @functools.cached_property
    def steps(self) -> Sequence[Node]:
        """The nodes evaluated here, in order. A sum among them is read from its accumulator."""
        roots = [node for node, _ in self.stores] + [s.arguments[0] for s in self.accumulates]
        loaded = {node for node, _ in self.loads}
        sums = {node for node in ancestry(roots, loaded) if node.is_sum}
        return [node for node in ancestry(roots, loaded | sums) if node not in loaded]


class Operate(Frozen):
    """One operation of the vendor's library on so many pages. An `Evaluate` may give its data."""

    operation: str
    pages: int
    inputs: tuple[str, ...]
    """The dtypes that are unpacked for each."""
    output: str | None
    phases: int = 1
    depth: int = 1
    """On Tensix, how many make one page of output. On an IPU, the terms of each sum, or a matmul's
    blocks of weights."""
    starts: bool = True
    """If not, an IPU's workers are running already."""
    reuse: int = 1
    """How many of a matmul's products share each page of the last of `inputs`."""


class Evaluate(Frozen):
    """Gives a block the values of the `Operate`s beside it, and takes no time of its own.

    A buffer that the tile does not list stands for Dst, and belongs to the thread.
    """

    function: Callable[..., Any] | None
    """It is written in JAX, for a batch: it takes each member's `number`, and each source as
    [members, pages, *page_shape]. If None, the pages of the one source are handed on."""
    sources: tuple[Place, ...]
    target: Place
    number: Index = 0


class Burst(Frozen):
    """Starts `count` copies of `size` bytes by a given route. It may leave its addresses out."""

    name: str
    count: int
    size: int
    kind: Literal["read", "write", "bank", "multicast", "local", "neighbour", "lookup"]
    """`bank` reads from the DRAM bank beside the core, `local` from its own L1 and `neighbour` from
    a nearby core's. A `lookup` is a read of part of a page that has to be found first."""
    holders: int = 0
    """As a `PagedArray`'s."""
    crossed: bool = False
    """It takes the NoC whose routes to DRAM crowd together for its direction."""
    readers: int = 1
    """The cores that share that bank, or that a multicast reaches."""
    awaited: int = 0
    """If not 0, the thread waits for its copies each time that it has started so many."""
    source: Place | None = None
    target: Place | Channel | None = None
    handle: int = 0

    def between(self, source: Place, target: Place | Channel) -> Burst:
        return dataclasses.replace(self, source=source, target=target)


class Stores(Frozen):
    """A scalar core fills pages from their first row, column or element."""

    broadcast: Literal["row", "column", "scalar"]
    pages: int = 1


class Repeat(Frozen):
    variable: str
    count: int
    body: Sequence[Instruction]


Instruction = (
    Reserve | Push | Wait | Pop | Transfer | Multicast | Send | Barrier | Sync | Signal | Await
    | Configure | Fill | Spread | Compute | Operate | Evaluate | Burst | Expect | Receive | Stores
    | Repeat
)  # fmt: skip


class Cohort(Frozen):
    """Tiles that run the same code, each with its own arguments."""

    arguments: Mapping[int, Mapping[str, int]]
    """By tile."""
    buffers: Sequence[Buffer]
    threads: Mapping[str, Sequence[Instruction]]
    resident_inputs: Sequence[Transfer] = ()
    """What is in tile memory before the launch."""
    resident_outputs: Sequence[Transfer] = ()
    """What stays in tile memory after it."""
    name: str = ""
    """What a user calls its one tile, if the user wrote its threads."""
    lines: Mapping[str, Sequence[str]] | None = None
    """Where each instruction of those threads was written. They have no loops."""


class Program(Frozen, eq=False):
    page_shape: tuple[int, int]
    cohorts: Sequence[Cohort]
    synchronises_chip: bool = False
    dram_bytes: int = 0
    teams: Sequence[tuple[int, ...]] = ()
    """Disjoint lists of tiles that work together. The first of each is its leader."""
    launched: int = 0
    """How many tiles are started, if some of them have no work."""
    is_only_priced: bool = False
    """Whether it stands in for a kernel that cannot be generated."""

    def page_bytes(self, dtype: str) -> int:
        return size_in_bytes(math.prod(self.page_shape), dtype)

    def bytes_of_each(self, transfer: Transfer) -> int:
        """Returns what is moved of each page."""
        size, window = self.page_bytes(transfer.local.buffer.dtype), transfer.window
        return size // 4 + size // 64 if window and window.has_one_row else size

    def buffer_bytes(self, buffer: Buffer) -> int:
        return ceil_div(buffer.pages * self.page_bytes(buffer.dtype), _ALIGNMENT) * _ALIGNMENT

    def tile_bytes(self, cohort: Cohort) -> int:
        return sum(map(self.buffer_bytes, cohort.buffers))


def executions(body: Sequence[Instruction], times: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction but the loops, with how often it runs."""
    for instruction in body:
        if isinstance(instruction, Repeat):
            yield from executions(instruction.body, times * instruction.count)
        else:
            yield instruction, times
