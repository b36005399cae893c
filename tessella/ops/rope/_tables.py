"""Reads ttnn's cosines and sines off a rotation, however the model has spelled it.

ttnn computes `x * cosines + turned * sines`, where `turned` has (-b, a) for each pair (a, b) of x.
A rotation is linear in x, so its results for pairs (1, 0) and for pairs (0, 1) are those tables.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._description import Device
from tessella.core._meaning import Fused, Meaning, Reordered
from tessella.core._ttnn_calls import Shape
from tessella.core.exact._chip import widened
from tessella.core.graph._algebra import IN_ORDER, behind, narrow_shape, subject
from tessella.ops.rope._matches import rotations


def rows_shape(shape: Shape, width: int) -> Shape:
    """Returns the shape in which the last axes, which may count pairs, are one row."""
    axes = next((n for n in range(1, len(shape) + 1) if math.prod(shape[-n:]) == width), 1)
    return *shape[:-axes], math.prod(shape[-axes:])


def pair_places(width: int, are_neighbours: bool) -> np.ndarray:
    """Returns the places of the pairs' first elements, and below them those of the second."""
    places = np.arange(width)
    return places.reshape(-1, 2).T if are_neighbours else places.reshape(2, -1)


def turning(width: int, are_neighbours: bool) -> np.ndarray:
    """Returns the matrix that makes (-b, a) of each pair (a, b)."""
    (first, second), matrix = pair_places(width, are_neighbours), np.zeros((width, width), "f")
    matrix[first, second], matrix[second, first] = 1, -1
    return matrix


def regrouping(width: int, to_neighbours: bool) -> np.ndarray:
    """Returns the matrix that moves the pairs from the one way to the other."""
    matrix = np.zeros((width, width), "f")
    matrix[pair_places(width, not to_neighbours), pair_places(width, to_neighbours)] = 1
    return matrix


def tables_of(
    rotate: Callable[[jax.Array], jax.Array],
    x: jax.ShapeDtypeStruct,
    width: int,
    *,
    reads_neighbours: bool,
    writes_neighbours: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns the cosines and the sines as float32, with a row for each row of x."""
    shape = rows_shape(x.shape, width)

    def for_ones_at(places: np.ndarray) -> jax.Array:
        row = np.isin(np.arange(width), places).astype(x.dtype)
        return widened(rotate(jnp.broadcast_to(row, shape).reshape(x.shape))).reshape(shape)

    of_first, of_second = map(for_ones_at, pair_places(width, reads_neighbours))
    is_first = np.isin(np.arange(width), pair_places(width, writes_neighbours)[0])
    is_first = np.broadcast_to(is_first, shape)
    return jnp.where(is_first, of_first, of_second), jnp.where(is_first, -of_second, of_first)


class TableLayout(NamedTuple):
    """How the tables lie beside x, as that is stored."""

    leading: Shape
    """The axes of x that count its rows."""
    varying: Shape
    """The same, with 1 for those along which the tables are broadcast."""
    whole_tables: tuple[int, int] | None
    """The places of the cosines and the sines among the inputs, if the model has them so."""
    is_regular: bool
    """Whether each table has one row for each place in `varying`, and in that order."""

    @property
    def first_varying(self) -> int:
        last = max(len(self.leading) - 1, 0)
        return next((axis for axis, size in enumerate(self.varying) if size > 1), last)

    @property
    def tokens(self) -> int:
        """How many of x's rows ttnn's tables must cover, before they repeat."""
        return math.prod(self.leading[self.first_varying :])


@functools.lru_cache(maxsize=256)
def layout_of(meaning: Meaning, shape: Shape, width: int, device: Device) -> TableLayout:
    """`shape` is that of x. What cannot be read off the nodes is taken to vary."""
    leading, fused = rows_shape(shape, width)[:-1], meaning.core
    unknown = TableLayout(leading, leading, None, is_regular=False)
    if not isinstance(fused, Fused):
        return unknown
    body, rank = fused.body, len(leading)
    found = next(rotations(subject(body.nodes, body.results, device, is_lowered=True)), None)
    own = body.arguments[0].shape[:rank]
    if found is None or any(table.shape[:rank] != own for table in found.tables):
        return unknown
    orders = meaning.operands if isinstance(meaning, Reordered) else [()] * len(body.arguments)
    order = orders[0][:rank] or range(rank)
    narrow = {narrow_shape(table)[:rank] for table in found.tables}
    varying = tuple(max(each[axis] for each in narrow) for axis in order)
    axes = [axis for axis, size in zip(order, varying, strict=True) if size > 1]
    is_in_order = axes == sorted(axes) or all(each == orders[0] for each in orders)
    is_turned = any(node.name == "transpose" for node in body.nodes)
    is_regular = len(narrow) == 1 and is_in_order and not is_turned
    whole = [behind(found.tables[i], [], IN_ORDER) for i in found.rotation.whole_tables or ()]
    are_given = (x in body.arguments and x.size == math.prod(varying) * width for x in whole)
    if not (whole and is_regular and all(are_given)):
        return TableLayout(leading, varying, None, is_regular)
    cosines, sines = map(body.arguments.index, whole)
    return TableLayout(leading, varying, (cosines, sines), is_regular)
