"""A function as nodes in single assignment, with regions for calls and control flow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.core._tags import Located, Tag
from tessella.core._tensor import Home, Tensor

if TYPE_CHECKING:
    from tessella.core._op import Op


class View(NamedTuple):
    stored: Value
    shape: tuple[int, ...]
    """With 1 along the axes that it is broadcast over."""


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """What is known of where it lies, and of its contents, is kept on its `stored` value."""

    shape: tuple[int, ...]
    dtype: str
    origin: Any = None
    """Its variable or literal in a jaxpr, or its type in StableHLO."""
    producer: GraphNode | None = None
    is_constant: bool = False
    scalar: float | None = None
    """The number that it is everywhere."""
    data: Any = None
    """Its elements, if it is a constant that the function closes over."""
    is_weight: bool = False
    """Then it is worked out when the model is loaded."""
    is_guessed: bool = False
    """Whether it is made from weights that the caller did not name."""
    location: Located = dataclasses.field(default_factory=Located)
    is_placed: bool = False
    """Then its location is the user's choice."""
    matrix: Tensor | None = None
    """As the kernel that makes it sees it."""

    def __post_init__(self) -> None:
        self.view = View(self, self.shape)

    @property
    def stored(self) -> Value:
        value = self
        while value.view.stored is not value:
            value = value.view.stored
        return value

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tensor(self, shape: tuple[int, ...] | None = None) -> Tensor:
        """As a kernel finds it."""
        stored, shape = self.stored, self.view.shape if shape is None else shape
        where = stored.location
        seen = Tensor(shape, where.block_float or stored.dtype, None, where.in_banks)
        return seen.at(stored.home_seen(where.home, seen))

    def stored_shape(self) -> tuple[int, ...]:
        """Its own, unless that is another matrix than the one which is stored."""
        stored, seen = self.stored, Tensor(self.view.shape, self.dtype)
        own = stored.matrix or Tensor(stored.view.shape, self.dtype)
        if own.size == seen.size and own.columns != seen.columns:
            return own.shape
        return _folded(seen.shape)

    def written_out(self) -> Tensor:
        """With all its elements in DRAM, although it may be a broadcast."""
        return self.tensor(_folded(self.shape)).at(None)

    def home_seen(self, home: Home | None, seen: Tensor) -> Home | None:
        """In a matrix of another width, its pages are somewhere on its cores."""
        own = self.matrix or Tensor(self.shape, self.dtype)
        return Home(home.cores) if home and own.columns != seen.columns else home


def _folded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A port would not leave a long vector one row."""
    if len(shape) != 1 or shape[0] <= PAGE**2:
        return shape
    width = 1 << shape[0].bit_length() // 2
    return ceil_div(shape[0], width), width


@dataclasses.dataclass(eq=False, repr=False)
class GraphNode:
    name: str
    """From `_vocabulary`, whichever importer made it."""
    inputs: list[Value]
    outputs: list[Value]
    params: Mapping[str, Any]
    regions: list[Graph]
    origin: Any
    """Its equation or StableHLO op, which has its scope and its source line."""
    settings: Any = None
    """The `Settings` of the innermost `offload` around it."""
    bound_as: Any = None
    """Under `values="chip"`, the `Computed` tag of the nodes that one kernel's values replace."""
    op: Op | None = None
    """The kernel that was selected for it."""
    launches: Sequence[Op] = ()
    """That kernel's, with those that move arrays for it."""
    can_move: bool = False
    """Whether the op could, when it was selected."""
    is_free: bool = False
    """With no kernel, and not free, it is left to the host."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self

    def reads(self) -> Iterator[Value]:
        """Its inputs, and all that its regions read, which in StableHLO may be from outside."""
        yield from self.inputs
        for region in self.regions:
            yield from region.results
            for node in region.nodes:
                yield from node.reads()


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    arguments: list[Value]
    nodes: list[GraphNode]
    """One for each equation or op, in order, so they also fit a copy of the block."""
    results: list[Value]
    constants: list[Value] = dataclasses.field(default_factory=list)
    """The arrays that a jaxpr closes over."""
    origin: Any = None
    footprint: Any = None
    """The memory that it takes, once its kernels are chosen."""

    def flat(self) -> Iterator[GraphNode]:
        """With the nodes of each call in its place. They are joined up by `inline`."""
        for node in self.nodes:
            yield from node.regions[0].flat() if node.name == "call" else [node]

    def nested(self) -> Iterator[Graph]:
        """Itself, and every region at any depth."""
        yield self
        for node in self.nodes:
            for region in node.regions:
                yield from region.nested()


Readers = Mapping[Value, list[GraphNode | None]]
"""None stands for the function's caller."""


class Subject(Frozen, eq=False):
    """What a matcher looks through: the live nodes of one region, with no calls but custom ones."""

    nodes: Sequence[GraphNode]
    readers: Readers
    device: Device
    is_lowered: bool
    """Whether it is the second stage's."""

    def named(self, *names: str) -> Iterator[GraphNode]:
        return (node for node in self.nodes if node.name in names)

    def only_reader(self, value: Value) -> GraphNode | None:
        readers = set(self.readers[value])
        return readers.pop() if len(readers) == 1 else None


class Match(Frozen):
    """Nodes that one op can stand for."""

    last: GraphNode
    inputs: list[Value]
    inner: list[GraphNode]
    """The others."""
    price: Tag | None = None
    """What they are priced as, if they keep their values."""
    shown: Sequence[Value] = ()
    """Inner results that the kernel gives too, before the last node's."""
    function: Any = None
    """Otherwise, what computes it: `function(operands, device, keeps_inner)` gives the inner nodes'
    results if they are kept, and then the last one's. Equal functions are traced once."""
