"""Works out which arguments of an offloaded function are weights, from how it uses them.

Work on weights is free, and a policy narrows them. So a wrong guess would give a wrong number. Two
rules guard against that: a guess never makes a product free, and a policy's `weights` either reach
the matrices that they are meant for or are refused.
"""

import collections
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from tessella.arrays._placement import is_placed
from tessella.compiler._layers import CLOSED_OVER, Layer, Layers, Owner
from tessella.core.graph._graph import Graph, Value
from tessella.errors import _ArgumentError

_WEIGHT_WORDS = re.compile(r"w[a-z]?|weights?|kernels?|params?|parameters|theta|variables|model")
_DATA_WORDS = re.compile(r"xs?|batch|data|inputs?|images?|tokens|features")


class Leaf(NamedTuple):
    """One array among a call's arguments."""

    argument: Owner
    path: str
    """The parameter's name, and then the keys that lead to the array."""
    is_in_container: bool
    is_placed: bool


def leaves_of(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Leaf]:
    """Returns a record of each leaf, in the order in which JAX flattens `(args, kwargs)`."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # it has no signature
        parameters = {}.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *sorted(kwargs.items())]
    return [
        Leaf(key, _name(key, names) + jax.tree_util.keystr(path), bool(path), is_placed(x))
        for key, argument in arguments
        for path, x in jax.tree.leaves_with_path(argument, is_leaf=is_placed)
    ]


def _name(key: int | str, names: Sequence[str]) -> str:
    if isinstance(key, str):
        return key
    return names[key] if key < len(names) else f"argument {key}"


def weights_among(
    leaves: Sequence[Leaf], graph: Graph, argnums: Collection[int] | None, *, are_narrowed: bool
) -> list[bool]:
    """Returns whether each of the graph's arguments is a weight.

    Args:
        argnums: the caller's own answer, if there is one.
        are_narrowed: whether the policy gives weights another format than activations.
    """
    if argnums is None:
        weights = _Guess(leaves, graph, are_narrowed).weights()
        return [x in weights for x in graph.arguments]
    return [leaf.argument in argnums for leaf in leaves]


class _Guess:
    def __init__(self, leaves: Sequence[Leaf], graph: Graph, are_narrowed: bool) -> None:
        self._leaves = dict(zip(graph.arguments, leaves, strict=True))
        self._are_narrowed = are_narrowed
        self._arguments = collections.defaultdict[Owner, list[Value]](list)
        for x, leaf in self._leaves.items():
            self._arguments[leaf.argument].append(x)
        self._layers = Layers(graph, self._arguments)
        self._owners = self._layers.owners
        self._roles: list[tuple[Value, Value]] = []
        """The data and the matrix of each product whose operands could be told apart."""
        self._matrices: set[Value] = set()
        """The arrays that those matrices are made from."""
        self._deep: set[Value] = set()
        """Those among them that meet an activation, which is the surest sign."""
        self._mixing_rows: set[Value] = set()
        """The arrays that sum over an activation's first axis. They may be a graph's edges."""
        self._tables: set[Value] = set()
        self._data: set[Owner] = set()
        """The arguments that go through another's matrices, or pick rows of another's tables."""

    def weights(self) -> set[Value]:
        self._read_deep_layers()
        self._read_first_layers()
        self._read_lookups()
        weights = {x for key, own in self._arguments.items() if self._are_weights(key) for x in own}
        if self._are_narrowed:
            weights |= self._bare_arrays(weights)
        meant = set(weights)
        varying = self._without_free_products(weights)
        if self._are_narrowed:
            self._check_narrowed(meant, varying)
        return weights

    def _read_deep_layers(self) -> None:
        is_activation = self._layers.is_activation
        for layer in self._layers.products:
            for data, matrix in ((layer.left, layer.right), (layer.right, layer.left)):
                if not is_activation(data) or is_activation(matrix):
                    continue
                if not layer.keeps_rows_of(data):
                    self._mixing_rows |= self._layers.sources(matrix)
                elif self._note(data, matrix):
                    self._deep |= self._layers.sources(matrix)

    def _read_first_layers(self) -> None:
        for layer in self._layers.products:
            if not any(map(self._layers.is_activation, (layer.left, layer.right))):
                self._note(*self._data_and_matrix(layer))

    def _read_lookups(self) -> None:
        for node in self._layers.lookups:
            table, indices = node.inputs
            is_anothers = self._owners(indices) - self._owners(table)
            if is_anothers and not self._layers.is_activation(table):
                self._tables |= self._layers.sources(table)
                self._note_data(indices)

    def _note(self, data: Value, matrix: Value) -> bool:
        """Records a product's roles, unless it only combines an argument's arrays."""
        if not self._owners(data) - self._owners(matrix):
            return False
        self._roles.append((data, matrix))
        self._matrices |= self._layers.sources(matrix)
        if self._owners(matrix) - self._owners(data):
            self._note_data(data)
        return True

    def _note_data(self, data: Value) -> None:
        owners = self._owners(data) - {CLOSED_OVER}
        if len(owners) == 1 and not self._layers.is_activation(data):
            self._data |= owners

    def _data_and_matrix(self, layer: Layer) -> tuple[Value, Value]:
        """Tells apart two operands that no layer has made. As in ttnn, a tie goes to the right."""
        left, right = self._signs(layer.left), self._signs(layer.right)
        if layer.is_ordered or right > left:
            return layer.left, layer.right
        if left > right:
            return layer.right, layer.left
        sides = [self._layers.sources(x) & self._leaves.keys() for x in (layer.left, layer.right)]
        are_containers = all(any(self._leaves[x].is_in_container for x in own) for own in sides)
        are_apart = self._owners(layer.left).isdisjoint(self._owners(layer.right))
        if self._are_narrowed and are_containers and are_apart:
            first, second = map(self._named, sides)
            raise _ambiguous(f"either of {first} and {second} may be the weights")
        return layer.left, layer.right

    def _signs(self, operand: Value) -> tuple[int, ...]:
        """Returns the signs that it is a matrix of weights, the surest first."""
        sources = self._layers.sources(operand)
        leaves = [self._leaves[x] for x in sources if x in self._leaves]
        deep = {self._leaves[x].argument for x in self._deep if x in self._leaves}
        return (
            bool(sources),
            bool(leaves) and all(each.argument in deep for each in leaves),
            min(map(_by_name, leaves), default=0),
            not leaves,
            all(each.is_in_container for each in leaves),
            sum(size != 1 for size in operand.shape) > 1,
        )

    def _are_weights(self, key: Owner) -> bool:
        """Returns whether the argument is a container of weights. The first needs less to be."""
        own = self._arguments[key]
        if not self._leaves[own[0]].is_in_container:
            return False
        if key in self._data:
            if self._are_narrowed and (both := self._deep.intersection(own)):
                raise _ambiguous(f"{self._named(both)} is used as weights, and its neighbours not")
            return False
        if not self._matrices.isdisjoint(own):
            return True
        has_others = not all(_is_row(x) for x in self._leaves if x not in own)
        are_rows = has_others and all(map(_is_row, own))  # as a BatchNorm's are
        return key == 0 and (are_rows or not self._tables.isdisjoint(own))

    def _bare_arrays(self, weights: set[Value]) -> set[Value]:
        """Returns the matrices that are named as weights, or all of them if nothing else is."""
        bare = {
            x: leaf
            for x, leaf in self._leaves.items()
            if x in self._matrices or x in self._mixing_rows
            if not (leaf.is_in_container or leaf.is_placed or leaf.argument in self._data)
        }
        named = {x for x, leaf in bare.items() if _by_name(leaf) > 0}
        if any(x in weights or x not in self._leaves for x in self._matrices):
            return named
        if not named and (unsure := bare.keys() - self._matrices):
            raise _ambiguous(f"{self._named(unsure)} may be weights or data")
        return named | (bare.keys() & self._matrices)

    def _without_free_products(self, weights: set[Value]) -> set[Value]:
        """Takes from the weights what would make a product free. Returns all that then varies."""
        flow = self._layers.flow
        varying = flow.after(x for x in self._leaves if x not in weights)
        matrices = {matrix for _, matrix in self._roles}
        for node in self._layers.contractions:
            if varying.isdisjoint(node.inputs):
                data, matrix = sorted(node.inputs[:2], key=matrices.__contains__)
                given_up = (flow.before([data]) & weights) or (flow.before([matrix]) & weights)
                weights -= given_up
                varying |= flow.after(given_up)
        return varying

    def _check_narrowed(self, meant: set[Value], varying: set[Value]) -> None:
        """Refuses if a matrix that is meant to have the weights' format would not get it."""
        for data, matrix in self._roles:
            sources = self._layers.sources(matrix) & self._leaves.keys()
            if matrix not in varying or not sources or not sources <= meant:
                continue
            if self._owners(data) == {CLOSED_OVER}:
                raise _ambiguous(
                    f"{self._named(sources)} multiplies an array that is closed over, and so is "
                    "taken for the weights",
                    "pass the data as an argument, or ",
                )
            if not self._owners(matrix) - {CLOSED_OVER, *(self._leaves[x].argument for x in meant)}:
                raise _ambiguous(
                    f"a product of {self._named(sources)} is done at loading only if they are "
                    "surely weights"
                )
        operands = {x for layer in self._layers.products for x in (layer.left, layer.right)}
        if operands and operands <= varying:
            sources = self._layers.sources(*operands)
            is_placed = any(self._leaves[x].is_placed for x in sources & self._leaves.keys())
            if len(sources) > 1 and not is_placed:
                raise _ambiguous("no operand of a product is surely weights")

    def _named(self, arrays: Iterable[Value]) -> str:
        return ", ".join(sorted(self._leaves[x].path for x in arrays if x in self._leaves)[:3])


def _is_row(x: Value) -> bool:
    return sum(size != 1 for size in x.shape) <= 1


def _by_name(leaf: Leaf) -> int:
    """Returns 1 if its name is one for weights, -1 if it is one for data, and else 0."""
    words = re.findall("[a-z]+", leaf.path.lower())
    return any(map(_WEIGHT_WORDS.fullmatch, words)) - any(map(_DATA_WORDS.fullmatch, words))


def _ambiguous(cause: str, other_fix: str = "") -> _ArgumentError:
    return _ArgumentError(
        f"the policy has a format for weights, but {cause}; {other_fix}name the arguments that are "
        "weights with weight_argnums, as in weight_argnums=0, or weight_argnums=() for none"
    )
