"""A function as nodes in single assignment, with regions for calls and control flow."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.core._tags import Located
from tessella.core._tensor import Tensor

if TYPE_CHECKING:
    from tessella.core._op import Op


class Settings(Frozen):
    """What `offload` was asked for, under the names of a stock kernel's fields."""

    device: Device
    math_fidelity: str
    fp32_accumulate: bool
    max_cores: int | None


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
    location: Located = dataclasses.field(default_factory=Located)

    def __post_init__(self) -> None:
        self.view = View(self, self.shape)

    @property
    def stored(self) -> Value:
        return self.view.stored

    def tensor(self, shape: tuple[int, ...] | None = None) -> Tensor:
        """As a kernel finds it."""
        where, shape = self.stored.location, self.view.shape if shape is None else shape
        return Tensor(shape, where.block_float or self.stored.dtype, where.home, where.in_banks)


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
    op: Op | None = None
    """The kernel that was selected for it."""
    is_free: bool = False
    """With no kernel, and not free, it is left to the host."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.producer = self


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    arguments: list[Value]
    nodes: list[GraphNode]
    """One for each equation or op, in order, so they also fit a copy of the block."""
    results: list[Value]
    constants: list[Value] = dataclasses.field(default_factory=list)
    """The arrays that a jaxpr closes over."""
    origin: Any = None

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


class Match(Frozen):
    """Nodes that one op can stand for."""

    last: GraphNode
    inputs: list[Value]
    inner: list[GraphNode]
    """The others."""
    name: str = ""
    """What the last one becomes, if only the price changes."""
    function: Any = None
    """Otherwise, what computes it: `function(operands, device, keeps_inner)` gives the inner nodes'
    results if they are kept, and then the last one's. Equal functions are traced once."""
