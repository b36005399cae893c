"""Works out which arguments of an offloaded function are weights, from how it uses them.

Work on weights is free, and a policy narrows them. So a wrong guess would give a wrong number. Two
rules guard against that. Weights are marked as guessed, and no product of such weights is free. And
a policy's `weights` either reach the matrices that they are meant for, or are refused.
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
_DATA_WORDS = re.compile(r"xs?|batch|data|inputs?|images?|tokens|features|cache|kv|memory")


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
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # it has no signature
        parameters = []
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
    if argnums is not None:
        named = [leaf.argument in argnums for leaf in leaves]
        if are_narrowed and argnums:
            weights = {x for x, is_named in zip(graph.arguments, named, strict=True) if is_named}
            _Uses(leaves, graph).check_narrowed(weights, are_guessed=False)
        return named
    if not (are_narrowed or any(leaf.argument == 0 and leaf.is_in_container for leaf in leaves)):
        return [False] * len(leaves)
    uses = _Uses(leaves, graph)
    weights = uses.first_container()
    if are_narrowed:
        weights |= uses.other_containers(weights)
        weights |= uses.bare_arrays(weights)
        uses.check_narrowed(weights, are_guessed=True)
    return [x in weights for x in graph.arguments]


class _Role(NamedTuple):
    """A product whose operands could be told apart."""

    layer: Layer
    data: Value
    matrix: Value


class _Uses:
    """How a function uses its arguments: as matrices, as tables, or as the data that meets them."""

    def __init__(self, leaves: Sequence[Leaf], graph: Graph) -> None:
        self._leaves = dict(zip(graph.arguments, leaves, strict=True))
        self._arguments = collections.defaultdict[Owner, list[Value]](list)
        for x, leaf in self._leaves.items():
            self._arguments[leaf.argument].append(x)
        self._layers = layers = Layers(graph, self._arguments)
        self._owners = layers.owners
        self._ties: list[Layer] = []
        """The products of two containers in which nothing says which has the matrix."""
        later = list(filter(None, map(self._of_later_layer, layers.products)))
        self._deep = {key for r in later if r.layer.is_plain for key in self._owners(r.matrix)}
        """The arguments with a matrix that meets an activation, as a second layer's does."""
        self._roles = [*later, *filter(None, map(self._of_first_layer, layers.products))]
        self._matrices = self._sources(role.matrix for role in self._roles)
        self._plain_matrices = self._sources(r.matrix for r in self._roles if r.layer.is_plain)
        self._tables: set[Value] = set()
        self._data: set[Owner] = set()
        """The arguments that go through another's matrices, or pick rows of another's tables."""
        for _, data, matrix in self._roles:
            self._note_data(data, matrix)
        for table, indices in (node.inputs for node in layers.lookups):
            if not layers.is_activation(table) and self._owners(indices) - self._owners(table):
                self._tables |= self._sources([table])
                self._note_data(indices, table)

    # The roles in each product

    def _of_later_layer(self, layer: Layer) -> _Role | None:
        for data, matrix in ((layer.left, layer.right), (layer.right, layer.left)):
            meets_one = self._layers.is_activation(data) and not self._layers.is_activation(matrix)
            if meets_one and layer.keeps_rows_of(data):
                return self._role(layer, data, matrix)
        return None

    def _of_first_layer(self, layer: Layer) -> _Role | None:
        """Tells apart two operands that no layer has made. As in ttnn, a tie goes to the right."""
        if any(map(self._layers.is_activation, (layer.left, layer.right))):
            return None
        left, right = self._signs(layer, layer.left), self._signs(layer, layer.right)
        if left > right and not layer.is_ordered:
            return self._role(layer, layer.right, layer.left)
        sides = (self._sources([x]) for x in (layer.left, layer.right))
        are_containers = all(any(self._leaves[x].is_in_container for x in own) for own in sides)
        role = self._role(layer, layer.left, layer.right)
        if role and left == right and are_containers and not layer.is_ordered:
            self._ties.append(layer)
        return role

    def _role(self, layer: Layer, data: Value, matrix: Value) -> _Role | None:
        """A product that only combines the arrays of one argument is no layer."""
        return _Role(layer, data, matrix) if self._owners(data) - self._owners(matrix) else None

    def _signs(self, layer: Layer, operand: Value) -> tuple[int, ...]:
        """Returns the signs that the operand is a matrix of weights, the surest first."""
        leaves = [self._leaves[x] for x in self._sources([operand])]
        owners = {each.argument for each in leaves}
        are_containers = all(each.is_in_container for each in leaves)
        return (
            bool(self._owners(operand)),
            min(map(_by_name, leaves), default=0),
            owners == {0} and are_containers and operand is layer.right,  # the usual way round
            bool(owners) and owners <= self._deep,
            not leaves,  # it is closed over
            are_containers,
            not _is_row(operand),
        )

    def _note_data(self, data: Value, weights: Value) -> None:
        owners = self._owners(data) - {CLOSED_OVER}
        is_anothers = self._owners(weights) - self._owners(data)
        if len(owners) == 1 and is_anothers and not self._layers.is_activation(data):
            self._data |= owners

    def _sources(self, operands: Iterable[Value]) -> set[Value]:
        return self._layers.flow.before(operands) & self._leaves.keys()

    # The arguments that are weights

    def first_container(self) -> set[Value]:
        """Returns the first argument's arrays, if it is a container that is used as weights are."""
        own = set(self._arguments.get(0, ()))
        if not own or not all(self._leaves[x].is_in_container for x in own):
            return set()
        if 0 in self._data:
            is_named_as_data = min(_by_name(self._leaves[x]) for x in own) < 0
            return own if own & self._plain_matrices and not is_named_as_data else set()
        has_others = not all(_is_row(x) for x in self._leaves.keys() - own)
        are_rows = has_others and all(map(_is_row, own))  # as a BatchNorm's are
        return own if are_rows or own & (self._matrices | self._tables) else set()

    def other_containers(self, weights: set[Value]) -> set[Value]:
        """Returns the arrays of those that hold matrices. Beside other weights, that takes more."""
        for layer in self._ties:
            first, second = (self._named(self._sources([x])) for x in (layer.left, layer.right))
            raise _ambiguous(f"either of {first} and {second} may be the weights")
        found, are_others = set[Value](), self._has_weights(weights)
        for key, own in self._arguments.items():
            if key == 0 or key in self._data or not self._leaves[own[0]].is_in_container:
                continue
            matrices, plain = self._matrices.intersection(own), self._plain_matrices & set(own)
            by_name = max((_by_name(self._leaves[x]) for x in matrices), default=-1)
            if matrices and (by_name > 0 or not are_others):
                found.update(own)
            elif plain and by_name == 0:
                if len(own) == 1:
                    raise _ambiguous(f"{self._named(plain)} may be weights or data")
                found.update(own)
        return found

    def bare_arrays(self, weights: set[Value]) -> set[Value]:
        """Returns the matrices that are named as weights, or all of them if nothing else is."""
        operands = (x for layer in self._layers.products for x in (layer.left, layer.right))
        bare = {
            x
            for x in self._sources(
                each for each in operands if not self._layers.is_activation(each)
            )
            if not (self._leaves[x].is_in_container or self._leaves[x].is_placed)
            if "float" in x.dtype and x.size != 1 and self._leaves[x].argument not in self._data
        }
        named = {x for x in bare if _by_name(self._leaves[x]) > 0}
        if self._has_weights(weights) or not self._roles:
            return named
        if not named and (unsure := bare - self._matrices - self._sources_of_data()):
            raise _ambiguous(f"{self._named(unsure)} may be weights or data")
        return named | (bare & self._matrices)

    def _sources_of_data(self) -> set[Value]:
        return self._sources(role.data for role in self._roles)

    def _has_weights(self, weights: set[Value]) -> bool:
        """Returns whether some matrix is made of those, or of closed-over arrays, alone."""
        varying = self._layers.flow.after(self._leaves.keys() - weights)
        return any(role.matrix not in varying for role in self._roles)

    def check_narrowed(self, weights: set[Value], *, are_guessed: bool) -> None:
        """Refuses if the weights' format would miss their matrices, or reach the data instead."""
        flow, products = self._layers.flow, self._layers.products
        varying = flow.after(self._leaves.keys() - weights)
        if are_guessed:
            self._check_guess(weights, varying)
        if any(x not in varying for layer in products for x in (layer.left, layer.right)):
            return
        for layer in products:
            left, right = (self._sources([x]) for x in (layer.left, layer.right))
            is_placed = any(self._leaves[x].is_placed for x in left | right)
            # An array times itself has no weights to miss, and nor have two rows of tables.
            has_none = left == right or (left & self._tables and right & self._tables)
            if not (is_placed or has_none):
                raise _ambiguous("no operand of a product is made of weights alone")

    def _check_guess(self, weights: set[Value], varying: set[Value]) -> None:
        flow = self._layers.flow
        from_weights = flow.after(weights) - varying
        launched = (n.outputs[0] for n in self._layers.contractions if n.outputs[0] in from_weights)
        merged = flow.after(launched) - varying
        for layer, data, matrix in self._roles:
            if matrix in merged and data in varying:
                raise _ambiguous(
                    f"a product of {self._named(self._sources([matrix]))} is done at loading only "
                    "if they are surely weights"
                )
            if matrix is layer.left and self._owners(data) == {CLOSED_OVER} and data not in merged:
                raise _ambiguous(
                    f"{self._named(self._sources([matrix]))} multiplies an array that is closed "
                    "over, which would get it",
                    "pass the data as an argument, or ",
                )

    def _named(self, arrays: Iterable[Value]) -> str:
        return ", ".join(sorted(self._leaves[x].path for x in arrays)[:3])


def _is_row(x: Value) -> bool:
    return sum(size != 1 for size in x.shape) <= 1


def _by_name(leaf: Leaf) -> int:
    """Returns 1 for a name of weights, -1 for one of data, and else 0. The outermost decides."""
    for word in re.findall("[a-z]+", leaf.path.lower()):
        if _WEIGHT_WORDS.fullmatch(word) or _DATA_WORDS.fullmatch(word):
            return 1 if _WEIGHT_WORDS.fullmatch(word) else -1
    return 0


def _ambiguous(cause: str, other_fix: str = "") -> _ArgumentError:
    return _ArgumentError(
        f"the policy has a format for weights, but {cause}; {other_fix}name the arguments that are "
        "weights with weight_argnums, as in weight_argnums=0, or weight_argnums=() for none"
    )
