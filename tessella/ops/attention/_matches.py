"""Recognises attention: a product, a softmax along its keys, and a product that sums over those."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._tensor import Tensor
from tessella.core.graph._algebra import (
    VIEWS,
    arrays,
    axis_map,
    behind_in_order,
    is_scaling,
    narrow_shape,
)
from tessella.core.graph._casts import behind_exactly, rounds
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._vocabulary import RETURNED
from tessella.ops.attention._masks import Band, Bands, of_node
from tessella.ops.softmax import _matches as softmax
from tessella.ops.softmax._terms import factor_of, is_truth

_SCALINGS = ("mul", "div")
_ON_SCORES = (*VIEWS, *softmax.MASKING, *_SCALINGS, RETURNED, "tanh")
_WIDEST_HEAD = 576
"""Latent attention's. Anything wider is a pair of layers around a softmax, such as a router."""


class FoundAttention(NamedTuple):
    last: GraphNode
    inputs: list[Value]
    inner: list[GraphNode]
    operands: tuple[Tensor, ...]
    result: Tensor
    band: Band | None


class _Mask(NamedTuple):
    """A node that masks the scores, with the arguments that `of_node` takes for it."""

    node: GraphNode
    scores: Value
    gain: float | None
    key_axis: int | None


def attentions(found: Subject, bands: Bands) -> Iterator[FoundAttention]:
    for exp in softmax.exponentials(found):
        # The smallest that will do, since what is around it is walked here.
        for core in sorted(softmax.softmaxes(found, exp), key=lambda each: len(each.inner)):
            if (before := _to_scores(core)) and (after := _to_values(core, found)):
                yield from _sized(core, before, after, bands)
                break


def _to_scores(core: softmax.FoundSoftmax) -> tuple[list[GraphNode], list[_Mask], int] | None:
    """Returns the nodes back to the first product, those that mask, and its axis of keys."""
    masks = [_Mask(*each, core.axis_in(each.node.outputs[0])) for each in core.proof.masks]
    x, axis, path, gain = core.x, core.axis, [], core.proof.slope
    while (node := x.producer) and node.name in _ON_SCORES:
        back = {new: old for old, new in axis_map(node).items()}
        scores = softmax.scores_of(node)
        if scores is None or axis not in back:
            return None
        if node.name in softmax.MASKING and (node.name == "select" or len(arrays(node)) > 1):
            masks.append(_Mask(node, scores, gain, axis))
        # A soft cap brings a hidden score back up.
        gain = 0 if node.name == "tanh" else gain * factor_of([node])
        x, axis = scores, back[axis]
        path.append(node)
    return ([*path, node], masks, axis) if node and node.name == "dot_general" else None


def _to_values(core: softmax.FoundSoftmax, found: Subject) -> tuple[list[GraphNode], Value] | None:
    """Returns the nodes on to the second product, and its values."""
    (p,), path = core.last.outputs, [core.last]
    axis = core.axis_in(p)
    while (node := found.only_reader(p)) and (node.name in VIEWS or is_scaling(node)):
        if axis not in axis_map(node) or "float" not in node.outputs[0].dtype:
            return None
        (p,), axis = node.outputs, axis_map(node)[axis]
        path.append(node)
    if node is None or node.name != "dot_general" or node.inputs[0] is node.inputs[1]:
        return None
    side = node.inputs.index(p)
    is_over_keys = tuple(node.params["dimension_numbers"][0][side]) == (axis,)
    return ([*path, node], node.inputs[1 - side]) if is_over_keys else None


def _sized(
    core: softmax.FoundSoftmax,
    before: tuple[list[GraphNode], list[_Mask], int],
    after: tuple[list[GraphNode], Value],
    bands: Bands,
) -> Iterator[FoundAttention]:
    (back, masking, axis), ((*on, last), v), (result,) = before, after, after[0][-1].outputs
    product = back[-1]
    contracted, batched = product.params["dimension_numbers"]
    free = [
        [size for i, size in enumerate(x.shape) if i not in (*contracted[side], *batched[side])]
        for side, x in enumerate(product.inputs)
    ]
    if axis < len(batched[0]) or not result.size:
        return
    side = int(axis < len(batched[0]) + len(free[0]))
    q, k = product.inputs[side], product.inputs[1 - side]
    keys, width = core.x.shape[core.axis], math.prod(q.shape[i] for i in contracted[side])
    # Any other free axis of the queries is that of a group's heads.
    longest = max(free[side], default=1)
    is_decode = len(free[side]) > 1 and 1 in free[side] and longest < min(PAGE, keys)
    queries = keys if keys in free[side] else 1 if is_decode else longest
    heads = core.x.size // (queries * keys)
    value_width = result.size // (heads * queries)
    if math.prod(free[1 - side]) != keys or max(width, value_width) > _WIDEST_HEAD:
        return
    dtypes = [behind_exactly(x, []).dtype for x in (q, k, v)]
    on_scores = (node for node in core.inner if node.outputs[0] in core.known)
    if not all("float" in each for each in dtypes) or rounds([*back, *on_scores, *on], *dtypes):
        return
    band, masks = _masks(masking, queries, keys, bands)
    for through in ((*VIEWS, *_SCALINGS, "and"), VIEWS):  # a scaled operand may have other readers
        inner = [*back, *core.inner, *on]
        inputs = [behind_exactly(x, inner, through) for x in (q, k)]
        inputs.append(behind_exactly(v, inner, VIEWS))  # no kernel scales the values
        sources = [x for mask in masks for x in _sources(mask, inner, through)]
        inputs += dict.fromkeys([x for x in sources if not x.is_constant] or sources[:1])
        key_heads = max(inputs[1].size // (keys * width), 1)
        shapes = [(heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)]
        operands = [Tensor(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=False)]
        operands += [Tensor((ceil_div(m.size, keys), keys), "bfloat16") for m in inputs[3:]]
        made = Tensor((heads, queries, value_width), result.dtype)
        yield FoundAttention(last, inputs, inner, tuple(operands), made, band)


def _sources(mask: Value, inner: list[GraphNode], through: Sequence[str]) -> list[Value]:
    """Returns the arrays that a mask is made of, since layers share those but not the mask."""
    # JAX permutes a group's heads in the mask as it does in the scores.
    x = behind_in_order(mask, inner, through, free_axes=len(mask.shape) - 2)
    node = x.producer
    if "and" not in through or not node or x.is_constant or x.dtype != "bool":
        return [x]
    if node.name != "and" and not is_truth(node):
        return [x]
    inner.append(node)
    return [source for each in arrays(node) for source in _sources(each, inner, through)]


def _masks(
    masks: list[_Mask], queries: int, keys: int, bands: Bands
) -> tuple[Band | None, list[Value]]:
    """Returns the band that is all they leave, or else the largest and all others that are data."""
    given = [x for node, scores, *_ in masks for x in arrays(node) if x is not scores]
    if not given:
        return None, []
    maskings = [each for mask in masks if (each := of_node(*mask, queries))]
    if len(maskings) == len(masks) and (band := bands.left_by(maskings, queries, keys)):
        return band, []
    first, *others = sorted(dict.fromkeys(given), key=lambda x: -math.prod(narrow_shape(x)))
    return None, [first, *(each for each in others if not each.is_constant)]
