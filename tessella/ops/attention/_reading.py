"""Reads an attention that a plan launches, and gives it the form that ttnn's call takes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import Device
from tessella.core._meaning import Fused, Meaning
from tessella.core._patterns import Axes
from tessella.core._tensor import Tensor
from tessella.core.exact._chip import OnChip, Recipe, widened
from tessella.core.graph._algebra import behind, subject
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.core.graph._strides import Strides
from tessella.ops.attention._masks import Band
from tessella.ops.attention._op import Attention
from tessella.ops.attention._patterns import ON_OPERANDS, arranged, leading_to, roles_of
from tessella.ops.attention._values import attended, loaded, parts_in, products
from tessella.ops.softmax._terms import Masking, factor_of


class Reading(NamedTuple):
    body: Graph
    scale: float
    masking: Masking
    scores: Value
    order: tuple[int, ...]
    """The axes of the scores: the heads, then the queries and then the keys."""
    axes: tuple[Axes, ...]
    """Those of q, k, v and the result."""


def reading_of(meaning: Meaning, op: Attention) -> Reading | str:
    """Returns it, or else why ttnn has no call for it."""
    if not (isinstance(meaning, Fused) and op.can_move):
        return "its arrays are placed by hand; leave that to offload"
    shapes = tuple(x.shape for x in (op.q, op.k, op.v, op.result))
    return _read(meaning.read, shapes, op.device)


@functools.lru_cache(maxsize=256)
def _read(
    read: Callable[[], Graph], shapes: tuple[tuple[int, ...], ...], device: Device
) -> Reading | str:
    """Layers that differ only in their formats or their homes are read once."""
    *operands, result = (Tensor(shape, "bfloat16") for shape in shapes)
    op = Attention.open(device, name="attention", operands=tuple(operands), result=result)
    body = read()
    found = subject(body.nodes, body.results, device, is_lowered=True)
    if not (parts := parts_in(body, found)) or not parts.masking:
        return (
            "ttnn takes only a scale and masks that hide or add, and so no soft cap; pass the "
            "softmax's result through jax.lax.optimization_barrier"
        )
    first, (*between, second) = parts.first, parts.after
    scale = parts.scale * factor_of([n for x in first.inputs for n in leading_to(x)])
    (p,) = (between or [parts.core.last])[-1].outputs
    later = [*between, *leading_to(second.inputs[second.inputs[0] is p])]
    if not 0 < scale < math.inf or factor_of(later) != 1:
        return "ttnn takes one positive scale, of the scores; scale the result in an op of its own"
    axes = tuple(filter(None, arranged(op, body)))
    side = int(behind(first.inputs[0], [], ON_OPERANDS) is not body.arguments[0])
    order = _order(first, side, op.q.shape[1])
    heads, tokens, keys = roles_of(second, second.inputs.index(p), op.q.shape[1])
    ends = (
        _in_order(Strides.whole(p.size), first.outputs[0].shape, order),
        _in_order(parts.masking.frame, p.shape, (*heads, *tokens, *keys)),
    )
    is_whole = [math.prod(each.shape) for each in axes] == list(map(math.prod, shapes))
    if not is_whole or ends[0] != ends[1]:
        return "its arrays are not a matrix for each head; use jax.nn.dot_product_attention"
    return Reading(body, scale, parts.masking, first.outputs[0], order, axes)


def _order(product: GraphNode, side: int, queries: int) -> tuple[int, ...]:
    """A product's axes are its batch, then its left operand's own and then its right one's."""
    contracted, batched = product.params["dimension_numbers"]
    places = [(side, axis) for axis in batched[side]] + [
        (own, axis)
        for own, x in enumerate(product.inputs)
        for axis in range(len(x.shape))
        if axis not in (*contracted[own], *batched[own])
    ]
    heads, tokens, _ = roles_of(product, side, queries)
    keys = [place for place, (own, _) in enumerate(places) if own != side]
    return *(places.index((side, axis)) for axis in (*heads, *tokens)), *keys


def _in_order(strides: Strides, shape: Sequence[int], order: Sequence[int]) -> Strides | None:
    axes = strides.by_axis(shape)
    return None if axes is None else Strides.of(run for axis in order for run in axes[axis].runs)


class OfMatrices(Meaning, eq=False):
    """Attention of a matrix for each head, with a scale, and with a band or one mask.

    The mask is [users or 1, heads or 1, queries, keys] in whole pages. In decode its second axis
    and its third change places.
    """

    written: Meaning
    """The model's own function, for which it stands."""
    scale: float
    zeroes_hidden_rows: bool
    axes: tuple[Axes, ...]
    users: int
    band: Band | None

    @property
    def name(self) -> str:
        return self.written.name

    def attributes(self) -> Mapping[str, object]:
        return self.written.attributes()

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        def attention(
            q: jax.Array, k: jax.Array, v: jax.Array, *masks: jax.Array
        ) -> list[jax.Array]:
            k, v = (jnp.repeat(widened(x), len(q) // len(x), 0) for x in (k, v))
            logits = jnp.matmul(widened(q), k.mT, precision="highest") * np.float32(self.scale)
            logits = sum(masks, logits)
            if self.band:
                rows, keys = jnp.indices(logits.shape[1:], sparse=True)
                logits = jnp.where(self.band.visible(rows, keys), logits, -np.inf)
            is_seen = logits != -np.inf if self.zeroes_hidden_rows else None
            return [jnp.matmul(jax.nn.softmax(logits, where=is_seen), v, precision="highest")]

        with jax.numpy_rank_promotion("allow"):
            return self.around(attention, *operands)

    def around(
        self, function: Callable[..., Sequence[jax.Array]], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        given = (
            x.reshape(a.shape).transpose(a.order)
            for x, a in zip(operands[:3], self.axes[:3], strict=True)
        )
        q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in given)
        (heads, rows, _), keys, masks = q.shape, k.shape[1], []
        for mask in operands[3:]:
            own = (mask.swapaxes(1, 2) if rows == 1 < keys else mask)[..., :rows, :keys]
            whole = jnp.broadcast_to(own, (self.users, heads // self.users, rows, keys))
            masks.append(whole.reshape(heads, rows, keys))
        (y,), made = function(q, k, v, *masks), self.axes[3]
        apart = y.reshape([made.shape[axis] for axis in made.order])
        return [apart.transpose(np.argsort(made.order))]

    @property
    def recipe(self) -> Recipe:
        return _Scaled(self.scale)


class _Scaled(Frozen):
    """The recipe. Those of equal layers are equal, and so are compiled once."""

    scale: float

    def __call__(self, chip: OnChip[Attention], *operands: jax.Array) -> Sequence[jax.Array]:
        q, k, v = (loaded(chip, *each) for each in enumerate(operands[:3]))
        k, v = (jnp.repeat(x, len(q) // len(x), 0) for x in (k, v))
        mask, positions = next(iter(operands[3:]), None), np.arange(q.shape[1])
        return [attended(chip, products(chip, q, k.mT), v, self.scale, mask, positions)]
