"""How `offload` finds ops in a function. Each op's `_patterns.py` registers plain functions here.

They are asked in this order:

1. A `substitution` puts one of Tessella's primitives in place of JAX's ops, before differentiation.
2. A `fusion` proves that several nodes compute one kernel's function, such as a softmax.
3. A `grouping` lets one node's kernel take over its followers, such as a matmul's bias.
4. A `selection` gives the kernel of one node.

A fused kernel may also register its `arithmetic`, a `description` for printed plans, and the
`arrangement` of its axes.

Both stages of the compiler ask the same functions, so they cannot come to different kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.core._body import Body
from tessella.core._stored import Array
from tessella.core.graph._graph import Graph, GraphNode, Match, Subject
from tessella.core.graph._groups import Group

if TYPE_CHECKING:
    from tessella.core._op import Op
    from tessella.core.exact._chip import Recipe


class NodeRequest(Frozen):
    """One node, with its arrays as they are stored."""

    name: str
    params: Mapping[str, Any]
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    device: Device


class Selection(Frozen):
    """The kernel that computes a request."""

    op: Op
    recipe: Recipe | None = None
    """The chip's arithmetic. Without it, the node has XLA's, between the policy's formats."""
    operands: tuple[int, ...] | None = None
    """The place of each of the op's operands among the inputs. None if they are the first ones."""
    results: tuple[int, ...] | None = None
    """The same for its results, among the outputs."""
    updates: int | None = None
    """The place of the input that it changes in place, if it does."""


Substitution = Callable[[Graph, Callable[[GraphNode], Any]], Iterable[Match]]
"""Takes a graph and a function that gives each node's policy. The best matches come first."""
Fusion = Callable[[Subject], Iterable[Match]]
Grouping = Callable[[GraphNode, Subject], Group | None]
Select = Callable[[NodeRequest], Selection | None]
FindRecipe = Callable[["Op", Body], "Recipe | None"]
"""Takes a fused kernel and the ops that it stands for, and gives its recipe if that is known."""
Describe = Callable[["Op", Graph], Mapping[str, object]]
"""Takes a fused kernel and the nodes that it stands for, and gives what a printed plan shows."""
Arrange = Callable[["Op", Graph], "tuple[Axes | None, ...]"]
"""Takes the same, and gives the axes of the kernel's first operands, and last of its result."""


class Axes(Frozen):
    """How a fused kernel sees one array: in this shape, and then with its axes in this order."""

    shape: tuple[int, ...]
    order: tuple[int, ...]


substitutions: list[Substitution] = []
fusions: list[Fusion] = []
groupings: dict[str, Grouping] = {}
selections: dict[str, Select] = {}
recipes: dict[str, FindRecipe] = {}
descriptions: dict[str, Describe] = {}
arrangements: dict[str, Arrange] = {}

_Function = TypeVar("_Function")


def substitution(function: Substitution) -> Substitution:
    substitutions.append(function)
    return function


def fusion(function: Fusion) -> Fusion:
    fusions.append(function)
    return function


def grouping(*names: str) -> Callable[[Grouping], Grouping]:
    """Registers a function for the nodes with these names."""
    return _registering(groupings, names)


def selection(*names: str) -> Callable[[Select], Select]:
    """Registers a function for the nodes with these names."""
    return _registering(selections, names)


def arithmetic(kind: str) -> Callable[[FindRecipe], FindRecipe]:
    """Registers a function for the fused kernels of this kind."""
    return _registering(recipes, [kind])


def recipe_of(op: Op, body: Body) -> Recipe | None:
    """Returns the chip's arithmetic for a fused kernel or for its backward, if that is known."""
    return recipes[op.kind](op, body) if op.kind in recipes else None


def description(kind: str) -> Callable[[Describe], Describe]:
    """Registers a function for the fused kernels of this kind."""
    return _registering(descriptions, [kind])


def arrangement(kind: str) -> Callable[[Arrange], Arrange]:
    """Registers a function for the fused kernels of this kind."""
    return _registering(arrangements, [kind])


def _registering(
    table: dict[str, _Function], names: Iterable[str]
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register
