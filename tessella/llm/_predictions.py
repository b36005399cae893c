"""What a model predicts after each token of a text, and how far two such runs agree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import tessella as ts
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.llm._decoder import hidden_states, logits_of
from tessella.llm._kernels import DecoderKernels
from tessella.llm._model import Model
from tessella.llm._prefill_plan import SHORTEST
from tessella.llm._step import step_inputs
from tessella.llm.serving._kv_cache import KVCache
from tessella.llm.serving._programs import StepArithmetic

_LIKELIEST = 5


class Predictions(NamedTuple):
    likeliest: np.ndarray
    """Five ids for each token but the last, best first. They are -1 if a logit is not finite."""
    losses: np.ndarray
    """Of the token that does come next."""

    @property
    def perplexity(self) -> float | None:
        with np.errstate(over="ignore"):
            found = float(np.exp(self.losses.mean(dtype=np.float64)))
        return found if np.isfinite(found) else None

    def agreement(self, reference: "Predictions", top: int) -> float:
        """How often its best token is among so many of the reference's."""
        best = self.likeliest[:, :1]
        return float(((best == reference.likeliest[:, :top]) & (best >= 0)).any(1).mean())


def predictions(
    model: Model, arithmetic: StepArithmetic, ids: Sequence[int], advance: Callable[[int], Any]
) -> Predictions:
    """The text is prefilled in chunks. `advance` is told each one's length."""
    shapes, formats, count = model._architecture, model._formats, len(ids) - 1
    blocks, found = ceil_div(count, PAGE), []
    pools = KVCache(shapes, blocks, PAGE, formats.cache_dtype, None).pools
    for start in range(0, count, SHORTEST):
        own, following = ids[start:count][:SHORTEST], np.zeros(SHORTEST, np.int32)
        following[: len(own)] = ids[start + 1 :][:SHORTEST]
        inputs = step_inputs(1, SHORTEST, blocks, [(own, start, count, range(blocks))])
        with ts.default_device(arithmetic.deployment.system.chip):
            chunk, pools = _chunk(model, pools, inputs, following, arithmetic)
        found.append([np.asarray(each)[: len(own)] for each in chunk])
        advance(len(own))
    return Predictions(*map(np.concatenate, zip(*found, strict=True)))


@functools.partial(jax.jit, static_argnames="arithmetic", donate_argnames="pools")
def _chunk(
    model: Model, pools: Any, inputs: Any, following: Any, arithmetic: StepArithmetic
) -> Any:
    def every_logit(
        kernels: DecoderKernels, weights: Any, pools: Any, tokens: Any, places: Any
    ) -> Any:
        y, pools = hidden_states(kernels, weights, tokens, places, pools)
        return logits_of(kernels, weights, y), pools

    logits, pools = arithmetic.run(every_logit, model, pools, *inputs)
    logits = logits[0, :, : model._architecture.vocabulary].astype(np.float32)
    _, likeliest = jax.lax.top_k(logits, min(_LIKELIEST, logits.shape[1]))
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), following[:, None], 1)[:, 0]
    return (jnp.where(jnp.isfinite(logits).all(1, keepdims=True), likeliest, -1), losses), pools
