"""A softmax's values, and how the one inside a match is given them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._body import Body
from tessella.core._tags import Tag
from tessella.core.exact._chip import OnChip, on_host, widened
from tessella.core.graph._algebra import subject
from tessella.core.graph._from_jaxpr import from_jaxpr
from tessella.core.graph._graph import Graph, GraphNode, Subject, Value
from tessella.core.graph._jaxprs import inlined
from tessella.core.graph._widened import value_of
from tessella.numerics.tensix._softmax import SoftmaxSteps
from tessella.ops.softmax._matches import FoundSoftmax, exponentials, softmaxes
from tessella.ops.softmax._op import Softmax

Arrays = Mapping[Value, Any]


def masked(x: jax.Array, mask: jax.Array | None, rounded_to: str) -> jax.Array:
    """A mask of floats is added, and the sum rounded."""
    if mask is None:
        return x
    if mask.dtype == bool:
        return jnp.where(mask, x, -np.inf)
    return in_format(x + widened(mask), rounded_to)


def in_format(x: jax.Array, name: str) -> jax.Array:
    """Inside a kernel, a block float is bfloat16."""
    return on_host(x, "bfloat16" if name in BLOCK_FLOATS else name)


def probabilities(chip: OnChip[Softmax], x: jax.Array) -> jax.Array:
    """Along the last axis, as they are stored."""
    if chip.is_ipu:
        return chip.stored(jax.nn.softmax(x))
    steps = SoftmaxSteps(chip.compute, chip.op.approximate, chip.op.numeric_stable)
    return chip.packed(steps.softmax(x))


class LastAxis(Tag):
    """The public kernel's recipe."""

    kind = "softmax_of_last_axis"

    def __call__(
        self, chip: OnChip[Softmax], x: jax.Array, mask: Any = None
    ) -> Sequence[jax.Array]:
        y = self.probabilities(chip, masked(chip.loaded(0, x), mask, chip.op.dtype))
        return [jnp.where(mask, y, 0) if mask is not None and mask.dtype == bool else y]

    def probabilities(self, chip: OnChip[Softmax], x: jax.Array) -> jax.Array:
        return probabilities(chip, x)


class MatchedSoftmax(Frozen):
    """The scale and the masks around the softmax itself are applied in float32."""

    body: Body

    def __call__(
        self, chip: OnChip[Softmax], x: jax.Array, *others: jax.Array
    ) -> Sequence[jax.Array]:
        (graph, _), core = read(self.body), plain_softmax(self.body)
        if core is None:
            raise ValueError("the body has no plain softmax")
        known = {graph.arguments[0]: chip.loaded(0, x)}
        masks = dict(zip(graph.arguments[1:], others, strict=True))
        logits = in_format(logits_of(core, known, masks), chip.op.dtype)
        y = jnp.moveaxis(probabilities(chip, jnp.moveaxis(logits, core.axis, -1)), -1, core.axis)
        # JAX's NaN stays where a row is all hidden, since a guard may look for it.
        y = jnp.where(jnp.isfinite(logits.max(core.axis, keepdims=True)), y, np.nan)
        (made,) = core.last.outputs
        known[made] = core.known[made].strides.arranged(y, made.shape)
        return [value_of(graph.results[0], known, masks)]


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
    graph, found = read(body)
    cores = (each for exp in exponentials(found) for each in softmaxes(found, exp))

    def start_and_end(core: FoundSoftmax) -> tuple[int, int]:
        first = graph.nodes.index(core.x.producer) if core.x.producer else -1
        return first, graph.nodes.index(core.last)

    return min(filter(_is_plain, cores), key=start_and_end, default=None)


def _is_plain(core: FoundSoftmax) -> bool:
    masked = (mask.node.outputs[0] for mask in core.proof.masks)
    return core.proof.is_plain and all(map(core.is_laid_out_as_x, masked))
