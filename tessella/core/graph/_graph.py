"""A function as nodes in single assignment, with regions for calls and control flow."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.core._tags import Computed, Tag

if TYPE_CHECKING:
    from tessella.core._meaning import Meaning
    from tessella.core._scope import Settings


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One array of a graph, with what is known of its contents."""

    shape: tuple[int, ...]
    dtype: str
    origin: Any = None
    """Its variable or literal in a jaxpr, or its type in StableHLO."""
    producer: GraphNode | None = None
    is_constant: bool = False
    """Whether it is made of numbers and positions alone."""
    scalar: float | None = None
    """The number that it is everywhere, if there is one."""
    data: Any = None
    """Its elements, if it is a constant that the function closes over."""
    is_weight: bool = False
    """Whether it is worked out when the model is loaded."""
    is_guessed: bool = False
    """Whether it is made from weights that the caller did not name."""
    order: tuple[int, ...] = ()
    """The axis of the model's own array that each stored axis is. Empty if the two agree."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Site(NamedTuple):
    """Where in a lowered program an op is."""

    op: Any
    callers: tuple[Any, ...]
    """The calls that lead to it from the start of its body, outermost first."""
    positions: tuple[int, ...]
    """The place of each of those in its block, and then its own."""


@dataclasses.dataclass(eq=False, repr=False)
class GraphNode:
    name: str
    """A name from `_vocabulary`, whichever importer made the node."""
    inputs: list[Value]
    outputs: list[Value]
    params: Mapping[str, Any]
    regions: list[Graph]
    origin: Any
    """Its equation, or its `Site` in StableHLO. That has its scope and its source line."""
    settings: Settings | None = None
    """Those of the innermost `offload` around it. A jaxpr does not say."""
    bound: Computed | None = None
    """The kernel whose values the first stage gave it. The nodes of one kernel share the object."""
    meaning: Meaning | None = None
    """What it computes, unless its name and its parameters say that."""
    order: tuple[int, ...] = ()
    """The order of the model's axes in which it works. Empty for the model's own."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self

    @property
    def scope(self) -> Settings:
        """Its settings, for a node that is known to have some."""
        if self.settings is None:
            raise ValueError(f"the node {self.name} is in no offloaded function")
        return self.settings

    def reads(self) -> Iterator[Value]:
        """Yields its inputs, and all that its regions read, which in StableHLO may be outside."""
        yield from self.inputs
        for region in self.regions:
            yield from region.results
            for node in region.nodes:
                yield from node.reads()


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    arguments: list[Value]
    nodes: list[GraphNode]
    results: list[Value]
    constants: list[Value] = dataclasses.field(default_factory=list)
    """The arrays that a jaxpr closes over."""
    origin: Any = None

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

    def place(self, node: GraphNode) -> int:
        """Returns the node's place among them. A node from outside the region comes first."""
        return self._places.get(node, -1)

    @functools.cached_property
    def _places(self) -> dict[GraphNode, int]:
        return {node: place for place, node in enumerate(self.nodes)}

    def only_reader(self, value: Value) -> GraphNode | None:
        readers = set(self.readers[value])
        return readers.pop() if len(readers) == 1 else None


class Match(Frozen):
    """Nodes that one op can stand for."""

    last: GraphNode
    inputs: list[Value]
    inner: list[GraphNode]
    """The nodes before the last."""
    price: Tag | None = None
    """The kernel that they are priced as, if they keep their values."""
    shown: Sequence[Value] = ()
    """Inner results that the kernel gives too, before the last node's."""
    substitute: Substitute | None = None
    """What computes them, if they do not keep their values. Equal ones are traced once."""


Substitute = Callable[[Sequence[Any], Device, bool], Sequence[Any]]
"""Takes the operands, the device and whether the inner nodes' results are kept. It gives those if
they are, and then the last node's."""
