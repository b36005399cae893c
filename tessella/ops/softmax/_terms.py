"""Reads what happens to the scores around a softmax as one scale, and as terms of one mask.

The root is the array that the scores start as. A frame gives, for each element of a later array,
which of the root's elements it has come from.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from tessella.core.graph._algebra import VIEWS, arrays, comes_from, is_scaling
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._strides import Strides
from tessella.core.graph._vocabulary import RESHAPES, RETURNED, SAME
from tessella.ops.mask._values import FLOOR, Effect
from tessella.ops.softmax._algebra import HIDDEN
from tessella.ops.softmax._matches import FoundSoftmax, scores_of


class Term(NamedTuple):
    effect: Effect
    source: Value
    path: tuple[GraphNode, ...]
    """The nodes from the source to the one that masks, with that."""
    frame: Strides

    def strides(self, own: Strides | None = None) -> Strides | None:
        """Returns which of the source's elements meets each of the root's.

        `own` says how the source lies in the array that stores it, if that is not in its order.
        """
        strides: Strides | None = own or Strides.whole(self.source.size)
        shape = self.source.shape
        for node in self.path:
            after = node.outputs[0].shape
            if strides:
                is_view = node.name in RESHAPES
                strides = strides.viewed(node) if is_view else strides.broadcast(shape, after)
            shape = after
        return strides and strides.in_order_of(self.frame)

    def spread(self, source: Any, shape: Sequence[int]) -> Any:
        """Returns the source's elements, broadcast to the root, which has that shape."""
        strides = self.strides() or Strides(())
        own = Strides(tuple(run for run in strides.runs if run[1]))
        x = own.arranged(jnp.asarray(source), [n if step else 1 for n, step in strides.runs])
        return jnp.broadcast_to(x, [size for size, _ in strides.runs]).reshape(shape)


class Masking(NamedTuple):
    scale: float
    terms: list[Term]
    frame: Strides
    """That of the last array that was read."""
    is_guarded: bool
    """Whether rows of minus infinity are looked for, and give zeros."""

    @property
    def zeroes_hidden_rows(self) -> bool:
        return self.is_guarded or any(term.effect.number == -math.inf for term in self.terms)


def factor_of(nodes: Sequence[GraphNode]) -> float:
    """Returns the number that the scalings among the nodes multiply by together."""
    numbers = (
        (n, x.scalar) for n in filter(is_scaling, nodes) for x in n.inputs if x.scalar is not None
    )
    return math.prod(
        number if n.name == "mul" else 1 / (number or math.nan) for n, number in numbers
    )


def as_scale(factor: float) -> float:
    """Factors that cancel, as the log2(e) before an exp2 does, leave no scale."""
    return 1 if math.isclose(factor, 1, rel_tol=1e-6) else factor


def masking_of(
    body: Graph, core: FoundSoftmax, root: Value, after: Sequence[GraphNode]
) -> Masking | None:
    """Returns None if more happens than a kernel's scale and mask can do, such as a soft cap.

    Args:
        after: the views, scalings and selects that follow the softmax.
    """
    before, x = list[tuple[GraphNode, Value]](), core.x
    while x is not root:
        if not (node := x.producer) or not (scores := scores_of(node)):
            return None
        before, x = [(node, scores), *before], scores
    nodes, terms = [node for node, _ in before], list[Term]()
    frame: Strides | None = Strides.whole(root.size)
    for place, (node, scores) in enumerate(before):
        if not frame or scores.size != root.size or node.outputs[0].size != root.size:
            return None
        frame = frame.viewed(node) if node.name in RESHAPES else frame
        if node.name not in (*VIEWS, RETURNED) and not is_scaling(node):
            gain = core.proof.slope * factor_of(nodes[place:])
            if not frame or (own := _terms_of(body, node, scores, gain, frame)) is None:
                return None
            terms += own
    if not frame:
        return None
    for mask in core.proof.masks:
        terms += _selected(body, mask.node, -math.inf, frame)
    frame, is_guarded = _through(frame, core.known[core.last.outputs[0]].strides), False
    for node in after:
        frame = frame.viewed(node) if frame and node.name in RESHAPES else frame
        if node.name == "select" and comes_from(node.inputs[0], root):
            is_guarded = True
        elif node.name == "select" and frame:
            terms += _selected(body, node, -math.inf, frame)
    if not frame or not all(term.strides() for term in terms):
        return None
    if is_guarded:
        terms = [each._replace(effect=each.effect._replace(is_bounded=True)) for each in terms]
    return Masking(
        as_scale(core.proof.slope * factor_of(nodes)), _distinct(terms), frame, is_guarded
    )


def _through(frame: Strides, order: Strides) -> Strides | None:
    """Returns the frame of an array that has the elements of one with that frame in that order."""
    stored = sorted(order.runs, key=lambda run: -run[1])
    if (parts := frame.by_axis([size for size, _ in stored])) is None:
        return None
    return Strides.of(run for own in order.runs for run in parts[stored.index(own)].runs)


def _terms_of(
    body: Graph, node: GraphNode, scores: Value, gain: float, frame: Strides
) -> list[Term] | None:
    if node.name == "select":
        fill = node.inputs[2 if node.inputs[1] is scores else 1].scalar
        hides = fill is not None and fill * gain <= HIDDEN
        return list(_selected(body, node, (fill or 0) * gain, frame)) if hides else None
    if node.name != "add" and (node.name != "sub" or node.inputs[0] is not scores):
        return None
    other = node.inputs[node.inputs[0] is scores]
    if other is scores:
        return None
    if other.scalar is not None:  # a softmax does not change with it
        return []
    path = [node]
    while (maker := _maker(body, other)) and (_only_views(maker) or is_scaling(maker)):
        path, other = [maker, *path], arrays(maker)[0]
    number = gain * factor_of(path) * (-1 if node.name == "sub" else 1)
    is_bounded = other.dtype == "bool" and number >= FLOOR
    return [Term(Effect(number, None, is_bounded), other, tuple(path), frame)]


def _selected(body: Graph, select: GraphNode, fill: float, frame: Strides) -> Iterator[Term]:
    """Yields a term for each of the conditions that a kept score must meet."""

    def visit(x: Value, keeps: bool, path: tuple[GraphNode, ...]) -> Iterator[Term]:
        node = _maker(body, x)
        if x.scalar is not None and bool(x.scalar) == keeps:
            return
        if node and x.scalar is None and node.name == ("and" if keeps else "or"):
            for each in node.inputs:
                yield from visit(each, keeps, (node, *path))
        elif node and (_only_views(node) or is_truth(node) or node.name == "not"):
            yield from visit(arrays(node)[0], keeps != (node.name == "not"), (node, *path))
        else:
            yield Term(Effect(fill, keeps), x, path, frame)

    return visit(select.inputs[0], select.inputs[1].scalar is None, (select,))


def _maker(body: Graph, x: Value) -> GraphNode | None:
    return None if x in body.arguments else x.producer


def _only_views(node: GraphNode) -> bool:
    """A cast to integers or to booleans changes more than the last bits."""
    (x, *_), y = node.inputs or node.outputs, node.outputs[0]
    keeps_values = node.name != "cast" or "float" in y.dtype or x.dtype == y.dtype
    return node.name in (*RESHAPES, *SAME, RETURNED) and len(arrays(node)) == 1 and keeps_values


def is_truth(node: GraphNode) -> bool:
    """Returns whether the node only says where one array is not zero."""
    if node.name == "compare":
        is_with_zero = node.params["direction"] == "NE" and node.inputs[1].scalar == 0
        return is_with_zero and len(arrays(node)) == 1
    return node.name == "cast" and node.outputs[0].dtype == "bool" and len(arrays(node)) == 1


def _distinct(terms: Sequence[Term]) -> list[Term]:
    """Of several selects by one condition, only the last counts."""
    keys = [(each.source, each.strides(), each.effect.keeps) for each in terms]
    own = enumerate(zip(terms, keys, strict=True))
    return [term for i, (term, key) in own if key[2] is None or key not in keys[i + 1 :]]
