"""Attention's values, for the public kernel and for one that was matched."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.chips._description import PAGE
from tessella.core._body import Body
from tessella.core._conversions import converted
from tessella.core._tags import MODELLED, TTSIM, Tag
from tessella.core.exact._chip import OnChip, on_host, widened
from tessella.core.exact._products import ALU
from tessella.core.graph._algebra import VIEWS, arrays, behind, is_scaling
from tessella.core.graph._graph import Graph, GraphNode, Subject, Value
from tessella.core.graph._vocabulary import RESHAPES, SAME
from tessella.core.graph._widened import bound_wide, value_of
from tessella.numerics._amp import amp_products
from tessella.numerics._arrays import padded
from tessella.numerics.tensix._attention import Decode, Prefill
from tessella.numerics.tensix._rounding import packed
from tessella.ops.attention import _rules
from tessella.ops.attention._op import Attention
from tessella.ops.mask._values import as_additive, computed, stepped
from tessella.ops.matmul._values import as_matrices
from tessella.ops.softmax._matches import FoundSoftmax, scores_of
from tessella.ops.softmax._terms import Masking, factor_of, masking_of
from tessella.ops.softmax._values import (
    Arrays,
    hidden_by,
    logits_of,
    plain_softmax_in,
    read,
    terms_at_root,
)

_SCALINGS = ("mul", "div")


def products(chip: OnChip[Attention], a: jax.Array, b: jax.Array) -> Any:
    """Of [batch, M, K] by [batch, K, N], as the kernel keeps it."""
    op = chip.op
    if not chip.is_ipu:
        is_wide = op.fp32_accumulate and not op.is_decode
        return packed(ALU, chip.compute.dot(a, b), "float32" if is_wide else "bfloat16")
    partials = "float32" if op.fp32_accumulate else op.q.dtype
    return amp_products(ALU, a, b, operands=op.q.dtype, partials=partials)


def loaded(chip: OnChip[Attention], place: int, x: jax.Array) -> jax.Array:
    """Returns q, k or v with the values that the kernel finds."""
    x, is_cast = (
        chip.loaded(place, x),
        chip.op.taken()[place].dtype != chip.op.operands[place].dtype,
    )
    return widened(converted(x, "bfloat16", on_device=True)) if is_cast else x


def attended(
    chip: OnChip[Attention],
    scores: jax.Array,
    v: jax.Array,
    scale: float,
    mask: jax.Array | None = None,
    positions: np.ndarray | None = None,
) -> jax.Array:
    """Of [batch, rows, keys] and [batch, keys, width]. A row that sees nothing gives zeros.

    Args:
        mask: it is added to the scaled scores.
        positions: which query each row is. If None, what the band hides is -inf already.
    """
    op = chip.op
    if op.band and positions is not None:
        rows, keys = positions.astype(np.int32), jnp.arange(scores.shape[2], dtype=np.int32)
        scores = jnp.where(op.band.visible(rows[:, None], keys), scores, -np.inf)
    is_seen = (scores != -np.inf) & (mask is None or mask != -np.inf)
    if chip.is_ipu:
        logits = scores * np.float32(scale)
        weights = on_host(jax.nn.softmax(logits if mask is None else logits + mask), op.q.dtype)
        y = chip.stored(products(chip, weights, v))
    else:
        dst = _flash(chip, scores, v, scale, mask, positions)
        y = packed(ALU, dst, op.written().dtype)
        y = y if op.written().dtype == chip.result_format else chip.cast(y)
    return jnp.where(is_seen.any(-1, keepdims=True), y, 0)


def _flash(
    chip: OnChip[Attention],
    scores: jax.Array,
    v: jax.Array,
    scale: float,
    mask: jax.Array | None,
    positions: np.ndarray | None,
) -> Any:
    op, size = chip.op, chip.op.k_chunk_size
    options: dict[str, Any] = {
        "compute": chip.compute,
        "scale": scale,
        "chunk": size // PAGE,
        "approximate": op.approximate,
        "exp_approx_mode": op.exp_approx_mode,
    }
    team = 1 if positions is None else op.team
    kernel = Decode(team=team, **options) if op.is_decode else Prefill(**options)
    if op.is_decode or not op.fp32_accumulate:
        scores = on_host(scores, "bfloat16")
    if mask is not None:
        mask = mask if scale == 1 else stepped("mask_times", 1 / scale, mask)
        scores = kernel.masked(scores, jnp.broadcast_to(mask, scores.shape))
    if positions is None:
        takes = _seen_chunks(scores, op.q_chunk_size, size)
        runs = np.full(takes.shape[::2], kernel.chunk)
        return kernel.attend(scores, v, *[takes] if op.is_decode else [takes, runs])
    if isinstance(kernel, Prefill):
        return kernel.attend(scores, v, *_rules.walk(op, positions))
    if op.band and not op.needs_mask:
        first = max(op.offset + 1 - op.window, 0) if op.window else 0
        taken = slice(first // size * size, op.offset + 1)
        scores, v = scores[..., taken], v[:, taken]
    return kernel.attend(scores, v)


def _seen_chunks(scores: jax.Array, queries: int, keys: int) -> Any:
    """Returns [chunks of keys, batch, rows]: whether any row of a chunk of queries sees one."""
    batch, rows, _ = scores.shape
    scores = padded(ALU, padded(ALU, scores, 1, queries, -np.inf), 2, keys, -np.inf)
    blocks = scores.reshape(batch, -1, queries, scores.shape[2] // keys, keys)
    is_seen = (blocks != -np.inf).any((2, 4))
    return jnp.repeat(is_seen, queries, 1)[:, :rows].transpose(2, 0, 1)


class ByHeads(Tag):
    """The public kernel's recipe."""

    kind = "attention_by_heads"
    is_causal: Annotated[bool, "is_causal"]
    scale: Annotated[float, "scale"]

    def __call__(self, chip: OnChip[Attention], *operands: jax.Array) -> Sequence[jax.Array]:
        (*batch, queries, heads, _), keys = operands[0].shape, operands[1].shape[-3]
        q, k, v = (loaded(chip, i, x).swapaxes(-2, -3) for i, x in enumerate(operands[:3]))
        k, v = (jnp.repeat(x, heads // x.shape[-3], -3) for x in (k, v))
        q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in (q, k, v))
        scores, mask = products(chip, q, k.mT) * np.float32(np.sign(self.scale)), None
        for x in operands[3:]:
            mask = as_additive(x, is_exact=chip.is_ipu)
            shape = len(q) // heads, heads, queries, keys
            mask = jnp.broadcast_to(mask, shape).reshape(scores.shape)
        y = attended(chip, scores, v, abs(self.scale) or 1, mask, np.arange(queries))
        return [y.reshape(*batch, heads, queries, -1).swapaxes(-2, -3)]


def _unscaled(logits: jax.Array, scale: float) -> jax.Array:
    """What is finite stays so, since a row of such scores sees all alike."""
    most = np.float32(np.finfo(np.float32).max * min(scale, 1) / 2)
    return jnp.where(jnp.isinf(logits), logits, jnp.clip(logits, -most, most) / np.float32(scale))


class Parts(NamedTuple):
    first: GraphNode
    core: FoundSoftmax
    scale: float
    """Of the scores, from the first product to the exponential."""
    after: list[GraphNode]
    """From the softmax to the second product, with that."""
    masking: Masking | None
    """None if the scores go through more than a scale and masks, such as a soft cap."""


@functools.lru_cache(maxsize=256)
def parts_of(body: Body) -> Parts | None:
    return parts_in(*read(body))


def parts_in(graph: Graph, found: Subject) -> Parts | None:
    """None if the body does something that the kernel's recipe has no place for."""
    if (core := plain_softmax_in(graph, found)) is None:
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
    if not (x and x.producer and after and after[-1].name == "dot_general"):
        return None
    return Parts(x.producer, core, scale, after, masking_of(graph, core, x, after[:-1]))


class MatchedAttention(Frozen):
    """All scales go to the exponential. A soft cap is applied in float32, with its masks."""

    body: Body

    @property
    def bits(self) -> str:
        parts = parts_of(self.body)
        return TTSIM if parts and parts.masking else MODELLED

    def __call__(self, chip: OnChip[Attention], *operands: jax.Array) -> Sequence[jax.Array]:
        (graph, _), parts = read(self.body), parts_of(self.body)
        if parts is None:
            raise ValueError("the body is no plain attention")
        first, core, scale, (*between, second), masking = parts
        given = (loaded(chip, *each) for each in enumerate(operands[:3]))
        known = dict(zip(graph.arguments[:3], given, strict=True))
        masks = dict(zip(graph.arguments[3:], operands[3:], strict=True))
        (a, factor_a), (b, factor_b) = (_without_scales(x, known, masks) for x in first.inputs)
        sides = list(zip(*first.params["dimension_numbers"], strict=True))
        (a, *_), (b, *_) = map(as_matrices, (a, b), sides)
        is_turned = behind(first.inputs[0], [], (*VIEWS, *_SCALINGS)) is not graph.arguments[0]
        scores = products(chip, b, a.mT).mT if is_turned else products(chip, a, b.mT)
        (made,), (p,) = first.outputs, (between or [core.last])[-1].outputs
        scale, mask = scale * factor_a * factor_b, None
        if masking:
            scores = masking.frame.arranged(scores, p.shape) * np.float32(np.sign(scale))
            if chip.op.mask:  # or else a band stands for the terms
                mask = computed(terms_at_root(masking, made, masks), is_exact=chip.is_ipu)
                mask = masking.frame.arranged(jnp.broadcast_to(mask, made.shape), p.shape)
        else:
            known[made] = scores.reshape(made.shape) * np.float32(factor_a * factor_b)
            scores = _as_written(parts, abs(scale) or 1, known, masks)
        side = second.inputs.index(p)
        v, factor = _without_scales(second.inputs[1 - side], known, masks)
        sides = list(zip(*second.params["dimension_numbers"], strict=True))
        (scores, _, rows), (v, *_) = (
            as_matrices(scores, sides[side]),
            as_matrices(v, sides[1 - side]),
        )
        mask = None if mask is None else as_matrices(mask, sides[side])[0]
        positions = _positions(rows, chip.op.q.shape[1])
        y = attended(chip, scores, v.mT, abs(scale) or 1, mask, positions)
        factor *= factor_of(between)
        y = y if factor == 1 else chip.stored(y * np.float32(factor))
        return [(y.mT if side else y).reshape(second.outputs[0].shape)]


def _as_written(parts: Parts, scale: float, known: Arrays, masks: Arrays) -> jax.Array:
    """Returns the logits over the scale, laid out as the second product takes them."""
    (p,) = parts.core.last.outputs
    scores = _unscaled(logits_of(parts.core, known, masks), scale)
    scores = parts.core.known[p].strides.arranged(scores, p.shape)
    for node in parts.after[:-1]:
        if node.name in RESHAPES:
            (scores,) = bound_wide(node.origin, scores)
        elif node.name == "select":  # it was proved to take only whole rows, or hidden keys
            scores = hidden_by(node, scores, known, masks)
    return scores


def _positions(sizes: Sequence[int], queries: int) -> np.ndarray:
    """Returns which query each row is, where the rows have those axes. The others are heads."""
    axis = max((axis for axis, size in enumerate(sizes) if size == queries), default=len(sizes))
    return np.arange(math.prod(sizes), dtype=np.int32) // math.prod(sizes[axis + 1 :]) % queries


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
