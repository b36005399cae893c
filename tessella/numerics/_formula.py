"""A user's expressions as plain tuples, which can be hashed, compared and stored as JSON."""

from collections.abc import Mapping
from typing import Any

from tessella.numerics._expression import Extent, Node, ancestry

Formula = tuple[tuple[Any, ...], tuple[tuple[str, int], ...]]
"""The nodes, arguments first, and the place among them of each named result."""


def to_formula(results: Mapping[str, Node]) -> Formula:
    places = {node: place for place, node in enumerate(ancestry(results.values()))}
    nodes = tuple(
        # A constant goes as text, because 0.0 equals -0.0 and NaN does not equal itself.
        (
            n.operation,
            n.extent.value,
            tuple(places[a] for a in n.arguments),
            n.name,
            n.dtype,
            n.value.hex(),
        )
        for n in places
    )
    return nodes, tuple((name, places[node]) for name, node in results.items())


def from_formula(formula: Formula, *, keeps_stops: bool = False) -> dict[str, Node]:
    """A `stop` matters only to derivatives, so it is left out unless it is asked for."""
    nodes: list[Node] = []
    for operation, extent, places, name, dtype, value in formula[0]:
        arguments = tuple(nodes[place] for place in places)
        node = Node(operation, Extent(extent), arguments, name, dtype, float.fromhex(value))
        nodes.append(arguments[0] if operation == "stop" and not keeps_stops else node)
    return {name: nodes[place] for name, place in formula[1]}
