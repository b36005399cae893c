"""Nodes that one kernel computes, written as that kernel with views before and after it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.core.graph._graph import GraphNode, Value


class View(NamedTuple):
    """A transpose or a reshape."""

    is_permutation: bool
    sizes: tuple[int, ...]
    """The permutation, or else the new shape."""

    def shape_after(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self.sizes) if self.is_permutation else self.sizes


Views = tuple[View, ...]


def permuted(order: Sequence[int]) -> View:
    return View(is_permutation=True, sizes=tuple(map(int, order)))


def reshaped(shape: Sequence[int]) -> View:
    return View(is_permutation=False, sizes=tuple(shape))


def viewed(x: jax.Array, views: Views) -> jax.Array:
    for is_permutation, sizes in views:
        x = jnp.transpose(x, sizes) if is_permutation else x.reshape(sizes)
    return x


def shape_after(shape: Sequence[int], views: Views) -> tuple[int, ...]:
    for view in views:
        shape = view.shape_after(shape)
    return tuple(shape)


class ChannelRow(NamedTuple):
    """One step after a product: it is added to, or scaled by, a number for each channel."""

    operation: str
    shape: tuple[int, ...]
    """The shape that the row is broadcast from."""

    @property
    def scales(self) -> bool:
        return self.operation in ("mul", "div")


class Group(Frozen, kw_only=True):
    """Nodes of a graph, and the one node that stands for them."""

    nodes: tuple[GraphNode, ...]
    """The first is the kernel's own, and has its scope. The last makes the result."""
    leading: tuple[GraphNode, ...] = ()
    """Broadcasts between the inputs and the first node, which may have other readers too."""
    name: str
    params: Mapping[str, Any]
    inputs: tuple[Value, ...]
    before: tuple[Views, ...] = ()
    """The views that bring each input that is no row to the kernel's shapes."""
    prepared: tuple[int, ...] = ()
    """The inputs whose views the host does if they are arguments, as ttnn prepares a filter."""
    rows: tuple[ChannelRow, ...] = ()
    """One for each of the last inputs. They are folded into the weights and into one bias."""
    shape: tuple[int, ...]
    """The shape of the kernel's result."""
    after: Views = ()
    """The views that make the last node's result of the kernel's."""

    @property
    def result(self) -> Value:
        return self.nodes[-1].outputs[0]

    @property
    def bias(self) -> Value | None:
        """The first row that is added, if one is."""
        arrays = self.inputs[len(self.before) :]
        return next((x for x, row in zip(arrays, self.rows, strict=True) if not row.scales), None)


def alone(node: GraphNode) -> Group:
    """Returns the group of one node."""
    return Group(
        nodes=(node,),
        name=node.name,
        params=node.params,
        inputs=tuple(node.inputs),
        before=tuple(() for _ in node.inputs),
        shape=node.outputs[0].shape,
    )
