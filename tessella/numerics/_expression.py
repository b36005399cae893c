"""Expressions over the rows of a matrix: the one place where a kernel's arithmetic is written.

The interpreter, the XLA lowering and the cost model all read these graphs. Every operation is in
float32 and rounds on its own.

Program generators cut a graph into passes, and the machines price its nodes. It is not a jaxpr, so
that `sim/` does no tracing and a sum's order is part of the operation. `tessella.rows` builds the
same graphs, with derivatives from `_derivatives.py`. The norms' are written out, to save a pass.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal

from tessella._frozen import Frozen

Operation = Literal[
    "input", "constant", "iota", "copy", "transpose", "add", "sub", "mul", "rsqrt", "round",
    "exp", "log", "reciprocal", "maximum", "at_least", "select", "stop",
    "sqrt", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "normal_cdf",
    "row_mean", "row_sum", "row_max", "column_sum",
]  # fmt: skip


class Extent(enum.Flag):
    """The axes along which a value varies."""

    SCALAR = 0
    PER_ROW = 1
    PER_COLUMN = 2
    FULL = 3


class Node(Frozen, eq=False):
    operation: Operation
    extent: Extent
    arguments: tuple[Node, ...] = ()
    name: str = ""
    """What an input is called, or any other value in a generated kernel's source."""
    dtype: str = "float32"
    """The narrowest type that holds the value exactly."""
    value: float = 0.0
    stored_as_is: bool = False
    """A float32 result skips the step that gives every NaN the same bits."""

    @property
    def folds_row(self) -> bool:
        return self.operation in ("row_mean", "row_sum", "row_max")

    @property
    def is_sum(self) -> bool:
        """Whether it takes an accumulator, as a maximum does too."""
        return self.folds_row or self.operation == "column_sum"

    def __add__(self, other: Node) -> Node:
        return Node("add", self.extent | other.extent, (self, other))

    def __sub__(self, other: Node) -> Node:
        return Node("sub", self.extent | other.extent, (self, other))

    def __mul__(self, other: Node) -> Node:
        return Node("mul", self.extent | other.extent, (self, other))


def operand(name: str, extent: Extent, dtype: str) -> Node:
    return Node("input", extent, name=name, dtype=dtype)


def constant(value: float) -> Node:
    return Node("constant", Extent.SCALAR, value=float(value))


def named(name: str, node: Node) -> Node:
    return dataclasses.replace(node, name=name)


def iota() -> Node:
    """Each column's number."""
    return Node("iota", Extent.PER_COLUMN)


def copy(node: Node) -> Node:
    """`node` at every row and column, after one trip through the vector unit."""
    return Node("copy", Extent.FULL, (node,))


def full(node: Node) -> Node:
    """As something that a kernel can store or sum."""
    return copy(node) if node.extent != Extent.FULL or node.operation == "input" else node


def elementwise(operation: Operation, *arguments: Node) -> Node:
    return Node(operation, functools.reduce(operator.or_, (a.extent for a in arguments)), arguments)


def transposed(node: Node) -> Node:
    """Transposes each page, after a transposed array is read or before one is written.

    Only the interpreter has pages. Elsewhere this is `copy`, and whole arrays are transposed.
    """
    return Node("transpose", Extent.FULL, (node,))


def shifted(product: Node, shift: Node) -> Node:
    """`product + shift`, as a kernel's last step.

    NaNs in products and operands already have the chip's bits, and making sure of it once more
    would cost the compiled kernel a fifth of its speed. Only inf - inf gives the host's own NaN.
    """
    return dataclasses.replace(product + shift, stored_as_is=True)


def rsqrt(node: Node) -> Node:
    return Node("rsqrt", node.extent, (node,))


def rounded(node: Node, dtype: str) -> Node:
    return node if dtype == "float32" else Node("round", node.extent, (node,), dtype=dtype)


def row_mean(node: Node) -> Node:
    return Node("row_mean", Extent.PER_ROW, (node,))


def row_fold(operation: Operation, node: Node) -> Node:
    return Node(operation, Extent.PER_ROW, (node if node.extent == Extent.FULL else copy(node),))


def column_sum(node: Node) -> Node:
    return Node("column_sum", Extent.PER_COLUMN, (node,))


def ancestry(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """`roots` and all that they need, arguments first. Known nodes are listed but not entered."""
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node in order:
            return
        if node not in known:
            for argument in node.arguments:
                visit(argument)
        order[node] = None

    for root in roots:
        visit(root)
    return list(order)


def depths(nodes: Iterable[Node]) -> dict[Node, int]:
    """Of an `ancestry`: how many passes must have ended before each node is known."""
    depth: dict[Node, int] = {}
    for node in nodes:
        depth[node] = max((depth[a] for a in node.arguments), default=0) + node.is_sum
    return depth


def computed(node: Node) -> Node:
    """An input has to pass through the vector unit to be a result."""
    return copy(node) if node.operation == "input" else node


def with_unsigned_poles(results: Mapping[str, Node]) -> dict[str, Node]:
    """Returns them for a chip that has no -0. Only at a pole does that change a value."""
    new: dict[Node, Node] = {}
    for node in ancestry(results.values()):
        arguments = tuple(new[argument] for argument in node.arguments)
        if node.operation in ("reciprocal", "rsqrt"):
            arguments = (arguments[0] + constant(0),)
        new[node] = dataclasses.replace(node, arguments=arguments)
    return {name: new[node] for name, node in results.items()}


Formula = tuple[tuple[Any, ...], tuple[tuple[str, int], ...]]
"""Expressions as plain tuples, to hash and store: the nodes, then each named result's place."""


def to_formula(results: Mapping[str, Node]) -> Formula:
    places = {node: place for place, node in enumerate(ancestry(results.values()))}
    nodes = tuple(_fields(node, tuple(places[a] for a in node.arguments)) for node in places)
    return nodes, tuple((name, places[node]) for name, node in results.items())


def _fields(node: Node, arguments: tuple[int, ...]) -> tuple[Any, ...]:
    """A constant goes as text, because 0.0 equals -0.0 and NaN does not equal itself."""
    return node.operation, node.extent.value, arguments, node.name, node.dtype, node.value.hex()


def from_formula(formula: Formula, *, keeps_stops: bool = False) -> dict[str, Node]:
    """A `stop` matters only to derivatives, so it is left out unless it is asked for."""
    nodes: list[Node] = []
    for operation, extent, places, name, dtype, value in formula[0]:
        arguments = tuple(nodes[place] for place in places)
        node = Node(operation, Extent(extent), arguments, name, dtype, float.fromhex(value))
        nodes.append(arguments[0] if operation == "stop" and not keeps_stops else node)
    return {name: nodes[place] for name, place in formula[1]}
