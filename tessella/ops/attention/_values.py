"""Attention's values, for the public kernel and for one that was matched."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.core._body import Body
from tessella.core._tags import Tag
from tessella.core.exact._chip import OnChip, on_host, widened
from tessella.core.exact._products import ALU
from tessella.core.graph._algebra import VIEWS, arrays, behind, is_scaling
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import RESHAPES, SAME
from tessella.core.graph._widened import bound_wide, value_of
from tessella.numerics._amp import amp_products
from tessella.numerics.tensix._attention import Flash
from tessella.numerics.tensix._rounding import packed
from tessella.ops.attention._matches import factor_of
from tessella.ops.attention._op import Attention
from tessella.ops.matmul._values import as_matrices
from tessella.ops.softmax._matches import FoundSoftmax, scores_of
from tessella.ops.softmax._values import Arrays, hidden_by, logits_of, masked, plain_softmax, read

_SCALINGS = ("mul", "div")


def products(chip: OnChip[Attention], a: jax.Array, b: jax.Array) -> Any:
    """Of [batch, M, K] by [batch, K, N], as the kernel keeps it."""
    if not chip.is_ipu:
        return packed(ALU, chip.compute.dot(a, b), "bfloat16")
    dtype = chip.op.q.dtype
    partials = "float32" if chip.op.fp32_accumulate else dtype
    return amp_products(ALU, a, b, operands=dtype, partials=partials)


def attended(chip: OnChip[Attention], scores: jax.Array, v: jax.Array, scale: float) -> jax.Array:
    """Of [batch, queries, keys], with -inf where hidden. A row that sees nothing gives zeros."""
    op, sees = chip.op, (scores != -np.inf).any(-1, keepdims=True)
    if chip.is_ipu:
        weights = on_host(jax.nn.softmax(scores * np.float32(scale)), op.q.dtype)
        return jnp.where(sees, chip.stored(products(chip, weights, v)), 0)
    flash = Flash(
        compute=chip.compute,
        scale=scale,
        chunks=op.chunks,
        skips_hidden_chunks=op.is_causal,
        approximate=op.approximate,
        exp_approx_mode=op.exp_approx_mode,
    )
    return jnp.where(sees, chip.packed(flash.attend(on_host(scores, "bfloat16"), v)), 0)


class ByHeads(Tag):
    """The public kernel's recipe."""

    kind = "attention_by_heads"
    is_causal: Annotated[bool, "is_causal"]
    scale: Annotated[float, "scale"]

    def __call__(self, chip: OnChip[Attention], *operands: jax.Array) -> Sequence[jax.Array]:
        (*batch, queries, heads, _), keys = operands[0].shape, operands[1].shape[-3]
        q, k, v = (chip.loaded(i, x).swapaxes(-2, -3) for i, x in enumerate(operands[:3]))
        k, v = (jnp.repeat(x, heads // x.shape[-3], -3) for x in (k, v))
        q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in (q, k, v))
        scale = abs(self.scale) or 1
        scores = products(chip, q, k.mT).reshape(-1, heads, queries, keys) * np.float32(
            np.sign(self.scale)
        )
        for mask in operands[3:]:
            own = mask if mask.dtype == bool else _unscaled(widened(mask), scale)
            scores = masked(scores, own, "float32")
        scores = masked(scores, jnp.tri(queries, keys, dtype=bool) if self.is_causal else None, "")
        y = attended(chip, scores.reshape(-1, queries, keys), v, scale)
        return [y.reshape(*batch, heads, queries, -1).swapaxes(-2, -3)]


def _unscaled(logits: jax.Array, scale: float) -> jax.Array:
    """What is finite stays so, since a row of such scores sees all alike."""
    most = np.float32(np.finfo(np.float32).max * min(scale, 1) / 2)
    return jnp.where(jnp.isinf(logits), logits, jnp.clip(logits, -most, most) / np.float32(scale))


class _Parts(NamedTuple):
    first: GraphNode
    core: FoundSoftmax
    scale: float
    """Of the scores, from the first product to the exponential."""
    after: list[GraphNode]
    """From the softmax to the second product, with that."""


@functools.lru_cache(maxsize=256)
def parts_of(body: Body) -> _Parts | None:
    """None if the body does something that the kernel's recipe has no place for."""
    (_, found), core = read(body), plain_softmax(body)
    if core is None:
        return None
    x: Any = core.x
    scale, after = core.proof.slope, list[GraphNode]()
    while x and (node := x.producer) and node.name != "dot_general":
        scale, x = scale * factor_of([node]), scores_of(node)
    (p,) = core.last.outputs
    while (reader := found.only_reader(p)) and (not after or after[-1].name != "dot_general"):
        if reader.name not in (*VIEWS, "select", "dot_general") and not is_scaling(reader):
            return None
        after.append(reader)
        (p,) = reader.outputs
    is_whole = x and x.producer and after and after[-1].name == "dot_general"
    return _Parts(x.producer, core, scale, after) if is_whole else None


class MatchedAttention(Frozen):
    """All scales go to the exponential. The masks and a soft cap are applied in float32."""

    body: Body

    def __call__(self, chip: OnChip[Attention], *operands: jax.Array) -> Sequence[jax.Array]:
        (graph, _), parts = read(self.body), parts_of(self.body)
        if parts is None:
            raise ValueError("the body is no plain attention")
        first, core, scale, (*between, second) = parts
        loaded = (chip.loaded(*each) for each in enumerate(operands[:3]))
        known = dict(zip(graph.arguments[:3], loaded, strict=True))
        masks = dict(zip(graph.arguments[3:], operands[3:], strict=True))
        (a, factor_a), (b, factor_b) = (_without_scales(x, known, masks) for x in first.inputs)
        sides = list(zip(*first.params["dimension_numbers"], strict=True))
        (a, *_), (b, *_) = map(as_matrices, (a, b), sides)
        is_turned = behind(first.inputs[0], [], (*VIEWS, *_SCALINGS)) is not graph.arguments[0]
        scores = products(chip, b, a.mT).mT if is_turned else products(chip, a, b.mT)
        (made,) = first.outputs
        known[made] = scores.reshape(made.shape) * np.float32(factor_a * factor_b)
        scale = abs(scale * factor_a * factor_b) or 1
        (p,) = core.last.outputs
        scores = _unscaled(logits_of(core, known, masks), scale)
        scores = core.known[p].strides.arranged(scores, p.shape)
        for node in between:
            if node.name in RESHAPES:
                (scores,) = bound_wide(node.origin, scores)
            elif node.name == "select":  # it was proved to take only whole rows, or hidden keys
                scores = hidden_by(node, scores, known, masks)
        side = second.inputs.index((between or [core.last])[-1].outputs[0])
        v, factor = _without_scales(second.inputs[1 - side], known, masks)
        sides = list(zip(*second.params["dimension_numbers"], strict=True))
        (scores, *_), (v, *_) = as_matrices(scores, sides[side]), as_matrices(v, sides[1 - side])
        y = attended(chip, scores, v.mT, scale)
        factor *= factor_of(between)
        y = y if factor == 1 else chip.stored(y * np.float32(factor))
        return [(y.mT if side else y).reshape(second.outputs[0].shape)]


def _without_scales(value: Value, known: Arrays, masks: Arrays) -> tuple[jax.Array, float]:
    """An operand of a product, and the number that it was to be multiplied by."""
    steps: list[GraphNode] = []
    while (node := value.producer) and (node.name in VIEWS or is_scaling(node)) and arrays(node):
        steps.append(node)
        (value,) = arrays(node)
    x = value_of(value, known, masks)
    for node in (each for each in reversed(steps) if each.name not in SAME):
        is_view = node.name in RESHAPES
        x = bound_wide(node.origin, x)[0] if is_view else jnp.broadcast_to(x, node.outputs[0].shape)
    return x, factor_of(steps)
