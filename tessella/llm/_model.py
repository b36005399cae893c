"""A model's weights, and its logits with no cache."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import tessella as ts
from tessella.errors import _ArgumentError
from tessella.llm._attention import Places
from tessella.llm._decoder import hidden_states, logits_of
from tessella.llm._formats import Formats
from tessella.llm._generation import Generation
from tessella.llm._kernels import DecoderKernels, Weights
from tessella.llm.architectures._description import Architecture, DecoderStage


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A callable pytree of weights, from `load_model`. Pass it to `jax.jit` as an argument."""

    _weights: dict[str, Any] = dataclasses.field(repr=False)
    """As `_layout.weight_layout` has them."""
    _architecture: Architecture = dataclasses.field(repr=False, metadata={"static": True})
    _formats: Formats = dataclasses.field(metadata={"static": True})
    _generation: Generation = dataclasses.field(
        default=Generation(), repr=False, metadata={"static": True}
    )

    def __call__(self, tokens: ArrayLike, *, ops: ModuleType = ts) -> jax.Array:
        """Float32 logits [..., length, vocabulary] for ids [..., length], with no cache.

        Args:
            tokens: under `jax.jit`, where it cannot be refused, an unknown id gives NaN.
            ops: `tessella`, on the default device, or `tessella.reference`.
        """
        kernels = DecoderKernels(shapes=self._architecture, formats=self._formats, ops=ops)
        return uncached_logits(kernels, self._weights, tokens)


def uncached_logits(
    kernels: DecoderKernels,
    weights: Weights,
    tokens: ArrayLike,
    stages: tuple[DecoderStage, ...] = (),
) -> jax.Array:
    shapes = kernels.shapes
    ids = checked_tokens(tokens, shapes.vocabulary, shapes.max_positions)
    rows = jnp.asarray(ids).reshape(-1, ids.shape[-1])
    positions = jnp.broadcast_to(jnp.arange(rows.shape[1], dtype=np.int32), rows.shape)
    lengths = jnp.full(len(rows), rows.shape[1], np.int32)
    y, _ = hidden_states(kernels, weights, rows, Places(positions, lengths, lengths), (), stages)
    logits = logits_of(kernels, weights, y)[..., : shapes.vocabulary]
    return logits.reshape(*ids.shape, -1)


def checked_tokens(tokens: Any, vocabulary: int, most: int) -> Any:
    is_traced = any(isinstance(t, jax.core.Tracer) for t in jax.tree.leaves(tokens))
    try:
        ids = jnp.asarray(tokens) if is_traced else np.asarray(tokens)
    except ValueError:
        raise _ArgumentError(f"tokens is {tokens!r:.60}; pass rows of ids of one length") from None
    length = ids.shape[-1] if ids.ndim else 0
    if not jnp.issubdtype(ids.dtype, jnp.integer) or not 1 <= length <= most:
        raise _ArgumentError(
            f"tokens is {ids.dtype} of shape {ids.shape}; pass integer ids with a last axis "
            f"of 1 to {most}"
        )
    if not is_traced and (unknown := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise _ArgumentError(f"no token has id {unknown[0]}; use ids from 0 to {vocabulary - 1}")
    return ids
