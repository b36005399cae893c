"""A softmax's values, and how the one inside a match is given them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._body import Body
from tessella.core._tags import MODELLED, TTSIM, Tag
from tessella.core.exact._chip import OnChip, on_host
from tessella.core.graph._algebra import VIEWS, arrays, subject
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Graph, GraphNode, Subject, Value
from tessella.core.graph._jaxprs import inlined
from tessella.core.graph._strides import Strides
from tessella.core.graph._vocabulary import RETURNED
from tessella.core.graph._widened import value_of
from tessella.ops.mask._values import Effect, as_additive, computed
from tessella.ops.softmax._dataflow import steps_of
from tessella.ops.softmax._matches import FoundSoftmax, exponentials, softmaxes
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._terms import Masking, masking_of

Arrays = Mapping[Value, Any]


def in_format(x: jax.Array, name: str) -> jax.Array:
    """Inside a kernel, a block float is bfloat16."""
    return on_host(x, "bfloat16" if name in BLOCK_FLOATS else name)


def masked(chip: OnChip[Softmax], x: jax.Array, scale: float, mask: jax.Array | None) -> Any:
    """Returns the logits as the kernel keeps them."""
    if mask is None and scale == 1:
        return x
    mask = jnp.zeros((), np.float32) if mask is None else mask
    if chip.is_ipu:
        return in_format(x * np.float32(scale) + mask, chip.op.dtype)
    return steps_of(chip.op).masked(x, scale, mask)


def probabilities(
    chip: OnChip[Softmax], x: jax.Array, scale: float = 1, mask: jax.Array | None = None
) -> jax.Array:
    """Along the last axis, as they are stored."""
    x, chip = masked(chip, x, scale, mask), dataclasses.replace(chip, block_axis=-1)
    if chip.is_ipu:
        return chip.stored(jax.nn.softmax(x))
    return chip.packed(steps_of(chip.op).softmax(x))


def without_hidden_rows(y: jax.Array, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Returns y with zeros in the rows that are all minus infinity."""
    is_seen = (x != -np.inf) & (mask is None or mask != -np.inf)
    return jnp.where(is_seen.any(-1, keepdims=True), y, 0)


class LastAxis(Tag):
    """The public kernel's recipe."""

    kind = "softmax_of_last_axis"

    def __call__(
        self, chip: OnChip[Softmax], x: jax.Array, mask: Any = None
    ) -> Sequence[jax.Array]:
        added = None if mask is None else as_additive(mask, is_exact=chip.is_ipu)
        y = self.probabilities(chip, masked(chip, chip.loaded(0, x), 1, added))
        return [jnp.where(mask, y, 0) if mask is not None and mask.dtype == bool else y]

    def probabilities(self, chip: OnChip[Softmax], x: jax.Array) -> jax.Array:
        return probabilities(chip, x)


class MatchedSoftmax(Frozen):
    """What ttnn's scale and mask cannot do to the logits is done in float32."""

    body: Body

    @property
    def bits(self) -> str:
        core = plain_softmax(self.body)
        return TTSIM if core and masking_in(read(self.body)[0], core) else MODELLED

    def __call__(
        self, chip: OnChip[Softmax], x: jax.Array, *others: jax.Array
    ) -> Sequence[jax.Array]:
        (graph, _), core = read(self.body), plain_softmax(self.body)
        if core is None:
            raise ValueError("the body has no plain softmax")
        root, masks = graph.arguments[0], dict(zip(graph.arguments[1:], others, strict=True))
        masking = masking_in(graph, core)
        if masking and core.x.shape == root.shape and masking.frame == Strides.whole(root.size):
            terms = terms_at_root(masking, root, masks)
            mask = jnp.broadcast_to(computed(terms, is_exact=chip.is_ipu), root.shape)
            chip = _along(chip, core.axis - x.ndim)
            x, mask = (
                chip.loaded(0, jnp.moveaxis(x, core.axis, -1)),
                jnp.moveaxis(mask, core.axis, -1),
            )
            y = probabilities(chip, x, masking.scale, mask if terms else None)
            y = without_hidden_rows(y, x, mask) if masking.zeroes_hidden_rows else y
            return [jnp.moveaxis(y, -1, core.axis).reshape(graph.results[0].shape)]
        known = {root: chip.loaded(0, x)}
        logits = in_format(logits_of(core, known, masks), chip.op.dtype)
        y = jnp.moveaxis(probabilities(chip, jnp.moveaxis(logits, core.axis, -1)), -1, core.axis)
        # JAX's NaN stays where a row is all hidden, since a guard may look for it.
        y = jnp.where(jnp.isfinite(logits.max(core.axis, keepdims=True)), y, np.nan)
        (made,) = core.last.outputs
        known[made] = core.known[made].strides.arranged(y, made.shape)
        return [value_of(graph.results[0], known, masks)]


def _along(chip: OnChip[Softmax], axis: int) -> OnChip[Softmax]:
    """Returns the kernel for that axis, once it is last. A transpose takes no block floats."""
    op = chip.op
    if axis != chip.block_axis and op.result.dtype in BLOCK_FLOATS:
        op = op.relocated(op.operands, [dataclasses.replace(op.result, dtype="bfloat16")])
    return dataclasses.replace(chip, op=op, block_axis=-1)


def masking_in(body: Graph, core: FoundSoftmax) -> Masking | None:
    """Returns None unless the body only scales and masks around the softmax."""
    after, y = list[GraphNode](), body.results[0]
    while y is not core.last.outputs[0]:
        if not (node := y.producer) or node.name not in (*VIEWS, RETURNED, "select"):
            return None
        given = [x for x in arrays(node) if "float" in x.dtype]
        if len(given) != 1:
            return None
        after, y = [node, *after], given[0]
    return masking_of(body, core, body.arguments[0], after)


def terms_at_root(masking: Masking, root: Value, masks: Arrays) -> list[tuple[Effect, jax.Array]]:
    """Returns each term's effect, with its array in the shape of the root."""
    sources = ((term, value_of(term.source, {}, masks)) for term in masking.terms)
    return [(term.effect, term.spread(x, root.shape)) for term, x in sources]


def logits_of(core: FoundSoftmax, known: Arrays, masks: Arrays) -> jax.Array:
    """Returns what a plain softmax is taken of, laid out as its x is."""
    logits: jax.Array = value_of(core.x, known, masks) * np.float32(core.proof.slope)
    for mask in core.proof.masks:
        logits = hidden_by(mask.node, logits, known, masks)
    return logits


def hidden_by(select: GraphNode, logits: jax.Array, known: Arrays, masks: Arrays) -> jax.Array:
    """Returns the logits with minus infinity wherever the node takes its constant."""
    mask, first, _ = select.inputs
    chosen = jnp.asarray(value_of(mask, known, masks), bool)
    return jnp.where(chosen if first.scalar is None else ~chosen, logits, -np.inf)


@functools.lru_cache(maxsize=256)
def read(body: Body) -> tuple[Graph, Subject]:
    graph = from_jaxpr(inlined(body.closed.jaxpr, drops_rules=True))
    return graph, subject(graph.nodes, graph.results, None, is_lowered=False)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def plain_softmax(body: Body) -> FoundSoftmax | None:
    """Returns the softmax in the body that has no mask of its own, or only one that hides outright.

    It starts as early as it can, since the kernel subtracts each row's maximum itself. It ends as
    early as it can, since what follows is worked out as it is written.
    """
    return plain_softmax_in(*read(body))


def plain_softmax_in(graph: Graph, found: Subject) -> FoundSoftmax | None:
    cores = (each for exp in exponentials(found) for each in softmaxes(found, exp))

    def start_and_end(core: FoundSoftmax) -> tuple[int, int]:
        # The body of an early export is part of a larger graph, which makes its arguments.
        maker = core.x.producer
        first = graph.nodes.index(maker) if maker and maker in graph.nodes else -1
        return first, graph.nodes.index(core.last)

    return min(filter(_is_plain, cores), key=start_and_end, default=None)


def _is_plain(core: FoundSoftmax) -> bool:
    masked = (mask.node.outputs[0] for mask in core.proof.masks)
    return core.proof.is_plain and all(map(core.is_laid_out_as_x, masked))
