"""Finds attention, and says how its kernel sees the arrays that it was found with."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tessella.core._body import Body
from tessella.core._op import Op
from tessella.core._patterns import Axes, arithmetic, arrangement, description, fusion
from tessella.core._priced import Priced
from tessella.core.exact._binding import Unfused
from tessella.core.exact._chip import Recipe
from tessella.core.graph._algebra import VIEWS, behind, subject
from tessella.core.graph._formulas import formula
from tessella.core.graph._graph import Graph, GraphNode, Match, Subject, Value
from tessella.core.graph._strides import Run, Strides
from tessella.core.graph._vocabulary import RESHAPES
from tessella.ops.attention import _masks
from tessella.ops.attention._matches import attentions
from tessella.ops.attention._op import Attention
from tessella.ops.attention._values import ByHeads, MatchedAttention, parts_of
from tessella.ops.softmax._matches import scores_of
from tessella.ops.softmax._patterns import described_softmax
from tessella.ops.softmax._terms import factor_of

ON_OPERANDS = (*VIEWS, "mul", "div")


@fusion
def _attentions(found: Subject) -> Iterator[Match]:
    bands = _masks.Bands()
    for each in attentions(found, bands):
        price = Attention.open(
            found.device, name="attention", operands=each.operands, result=each.result
        )
        yield Match(each.last, each.inputs, each.inner, price.in_band(each.band))
    for node in found.named(Attention.kind):
        if isinstance(own := node.params.get("op"), Priced) and isinstance(own.price, Attention):
            yield from _without_its_mask(own.price, node, bands)


def _without_its_mask(op: Attention, node: GraphNode, bands: _masks.Bands) -> Iterator[Match]:
    """Yields a call of the public function, if its mask turns out to be a band."""
    if op.is_backward or op.mask is None or node.inputs[3].dtype != "bool":
        return
    mask, keys = node.inputs[3], op.k.shape[1]
    maskings = [_masks.of_operand(mask)]
    if op.is_causal:
        maskings.append(_masks.CAUSAL)
    is_shared = len(mask.shape) > 1 and mask.size == math.prod(mask.shape[-2:])
    if is_shared and (band := bands.left_by(maskings, op.q.shape[1], keys)):
        price = op.relocated(op.operands[:3], op.results)
        yield Match(node, node.inputs[:3], [], price.in_band(band))


@arithmetic(Attention.kind)
def _recipe(op: Op, body: Body) -> Recipe:
    inner = body.closed.eqns[-1].params.get("op")
    if isinstance(inner, Priced) and isinstance(inner.recipe, ByHeads):  # a band is its mask
        return inner.recipe
    return MatchedAttention(body) if op.name == "attention" and parts_of(body) else Unfused(body)


@description(Attention.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    """A band stands for the masks that leave it. Anything else is given as a formula."""
    if not isinstance(op, Attention):
        return {}
    band = {"is_causal": op.is_causal, "offset": op.offset, "window": op.window}
    shown: dict[str, object] = {name: value for name, value in band.items() if value}
    if not (described := described_softmax(op, body)) or len(products := _products(body)) != 2:
        return shown
    core, attributes = described
    before, x = list[GraphNode](), core.x
    while (node := x.producer) and node is not products[0] and (scores := scores_of(node)):
        before, x = [*before, node], scores
    scalings = [*before, *(n for y in products[0].inputs for n in leading_to(y))]
    if any(node.name == "tanh" for node in before) or op.mask:
        shown["scores"] = formula(core.x, body, {products[0].outputs[0]: "s"})
        shown["masks"], scalings = attributes["masks"], scalings[len(before) :]
    after = [n for y in products[1].inputs for n in leading_to(y) if n not in core.inner]
    if factor_of(after) != 1:
        shown["then_times"] = factor_of(after)
    return {"scale": core.proof.slope * factor_of(scalings), **shown}


def _products(body: Graph) -> list[GraphNode]:
    return [node for node in body.nodes if node.name == "dot_general"]


def leading_to(x: Value) -> list[GraphNode]:
    """Returns the views and the scalings that x comes through, in order."""
    nodes: list[GraphNode] = []
    behind(x, nodes, ON_OPERANDS)
    return nodes[::-1]


@arrangement(Attention.kind)
def arranged(op: Op, body: Graph) -> tuple[Axes | None, ...]:
    """Each array is some heads, then the tokens and then the width, as its product sees it."""
    subject(body.nodes, body.results, op.device, is_lowered=True)
    if not isinstance(op, Attention) or op.is_backward or len(products := _products(body)) != 2:
        return ()
    axes: list[Axes | None] = []
    # One array that is passed twice is read as the first of those arguments.
    sources = [[behind(x, [], ON_OPERANDS) for x in product.inputs] for product in products]
    queries = int(sources[0][0] is not body.arguments[0])
    values = int(sources[1][0] not in body.arguments[:3])
    for place, side in enumerate((queries, 1 - queries, values)):
        product, source = products[place // 2], sources[place // 2][side]
        if source not in body.arguments[:3]:
            return ()
        x = product.inputs[side]
        heads, free, contracted = roles_of(product, side, op.q.shape[1] if place == 0 else None)
        parts = (heads, contracted, free) if place == 2 else (heads, free, contracted)
        axes.append(_axes(source, leading_to(x), parts))
    return *axes, _of_result(op, body, products[1], values)


def roles_of(product: GraphNode, side: int, tokens: int | None) -> tuple[Sequence[int], ...]:
    """Returns an operand's axes of heads, its own axes and those that are summed over.

    If its own hold so many tokens, the rest of them are a group's heads.
    """
    x, (contracted, batched) = product.inputs[side], _axes_of(product, side)
    free = [axis for axis in range(len(x.shape)) if axis not in (*contracted, *batched)]
    own = free if tokens is None else _of_length(x, free, tokens)
    return [*batched, *(axis for axis in free if axis not in own)], own, contracted


def _axes_of(product: GraphNode, side: int) -> tuple[Sequence[int], Sequence[int]]:
    contracted, batched = product.params["dimension_numbers"]
    return contracted[side], batched[side]


def _of_length(x: Value, axes: Sequence[int], length: int) -> list[int]:
    """Returns the last of the axes that has this length, if any has."""
    return [axis for axis in axes if x.shape[axis] == length][-1:]


def _axes(source: Value, views: Sequence[GraphNode], parts: Sequence[Sequence[int]]) -> Axes | None:
    """Follows an operand through its views, whose result has heads, tokens and width as `parts`."""
    strides: Strides | None = Strides.whole(source.size)
    for node in (each for each in views if each.name in RESHAPES):
        strides = strides and strides.viewed(node)
    shape = views[-1].outputs[0].shape if views else source.shape
    return _from_parts(strides.by_axis(shape) if strides else None, parts)


def _of_result(op: Attention, body: Graph, product: GraphNode, values_side: int) -> Axes | None:
    """Follows the result back through its views, to the axes of the second product."""
    (y,), views = product.outputs, leading_to(body.results[0])
    if behind(body.results[0], [], ON_OPERANDS) is not y:
        return None
    strides: Strides | None = Strides.whole(y.size)
    for node in (each for each in reversed(views) if each.name == "transpose"):
        order = node.params["permutation"]
        own = strides and strides.by_axis(node.outputs[0].shape)
        back = (order.index(axis) for axis in range(len(order)))
        strides = Strides.of(run for axis in back for run in own[axis].runs) if own else None
    batch = len(_axes_of(product, 0)[1])
    left = len(product.inputs[0].shape) - batch - len(_axes_of(product, 0)[0])
    free = [range(batch, batch + left), range(batch + left, len(y.shape))]
    tokens = _of_length(y, free[1 - values_side], op.q.shape[1])
    heads = [*range(batch), *(axis for axis in free[1 - values_side] if axis not in tokens)]
    return _from_parts(
        strides.by_axis(y.shape) if strides else None, (heads, tokens, free[values_side])
    )


def _from_parts(axes: list[Strides] | None, parts: Sequence[Sequence[int]]) -> Axes | None:
    """Returns None unless the tokens and the width are each one run of the stored array."""
    if axes is None:
        return None
    are_shared = [not step for axis in parts[0] for _, step in axes[axis].runs]
    if are_shared != sorted(are_shared):  # the heads that share an array are neighbours
        return None
    heads, *others = ([run for axis in part for run in axes[axis].runs if run[1]] for part in parts)
    tokens, width = (Strides.of(runs).runs for runs in others)
    if len(tokens) > 1 or len(width) > 1:
        return None
    last: Run = width[0] if width else (1, 0)
    runs = [*heads, tokens[0] if tokens else (1, last[0] * last[1]), last]
    stored = sorted(range(len(runs)), key=lambda run: (-runs[run][1], run))
    return Axes(tuple(runs[run][0] for run in stored), tuple(map(stored.index, range(len(runs)))))
