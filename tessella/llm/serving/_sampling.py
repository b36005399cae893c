"""Picking the next token of each row."""

import dataclasses
import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tessella._integers import checked_integer
from tessella.errors import _ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one request picks its tokens. The default is greedy.

    The checkpoint's own penalties and bans, such as `repetition_penalty`, come first.

    Args:
        top_k: keeps so many of the likeliest tokens, or all if it is 0.
        top_p: of those, keeps the fewest that have this share of their probability.
        seed: with the position it decides each draw, so a batch does not change a request.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < math.inf):
            raise _ArgumentError(f"temperature is {self.temperature!r}; give 0 or more")
        if not (isinstance(self.top_p, numbers.Real) and 0 < self.top_p <= 1):
            raise _ArgumentError(f"top_p is {self.top_p!r}; give more than 0, and at most 1")
        for name in ("top_k", "seed"):
            if (value := checked_integer(name, getattr(self, name), 0)) >= 2**31:
                raise _ArgumentError(f"{name} is {value}; give less than 2**31")


def checked_sampling(sampling: object) -> Sampling:
    if not isinstance(sampling, Sampling):
        raise _ArgumentError(f"{sampling!r} is not a Sampling; pass one, such as Sampling()")
    return sampling


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_k == 1


def variant_for(samplings: Sequence[Sampling]) -> str:
    return "argmax" if all(map(is_greedy, samplings)) else "top_k"


def settings_of(
    samplings: Sequence[Sampling], rows: int, min_p: float = 0.0
) -> dict[str, np.ndarray]:
    padded = [*samplings, *[Sampling()] * (rows - len(samplings))]
    kinds = {"temperature": np.float32, "top_k": np.int32, "top_p": np.float32, "seed": np.int32}
    settings = {name: np.array([getattr(s, name) for s in padded], kinds[name]) for name in kinds}
    return settings | {"min_p": np.full(rows, min_p, np.float32)}


def sample(
    variant: str,
    vocabulary: int,
    logits: jax.Array,
    positions: jax.Array,
    settings: dict[str, jax.Array],
) -> jax.Array:
    """From [rows, padded vocabulary]. A row whose likeliest logit is not finite gives -1."""
    logits = logits[:, :vocabulary]
    if variant == "argmax":
        tokens = logits.argmax(-1)
    else:
        tokens = jax.vmap(lambda *row: _draw(*row[:2], **row[2]))(logits, positions, settings)
    is_valid = (logits < np.inf).all(-1) & (logits > -np.inf).any(-1)  # `max` may pass over a NaN
    return jnp.where(is_valid, tokens.astype(np.int32), -1)


def _draw(
    logits: jax.Array,
    position: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array,
    top_p: jax.Array,
    seed: jax.Array,
    min_p: jax.Array,
) -> jax.Array:
    order, ranks = jnp.argsort(-logits), np.arange(len(logits), dtype=np.int32)
    top_k = jnp.where(temperature > 0, top_k, 1)
    scaled = (logits[order] - logits.max()) / jnp.where(temperature > 0, temperature, 1)
    scaled = jnp.where((top_k == 0) | (ranks < top_k), scaled, -np.inf)
    shares = jax.nn.softmax(scaled)
    is_kept = (shares.cumsum() - shares < top_p) | (top_p == 1) | (ranks == 0)
    is_kept &= shares >= min_p * shares[0]
    key = jax.random.fold_in(jax.random.key(seed), position)
    # The noise goes with the id, so that two near-equal logits changing places changes no draw.
    noise = jax.random.gumbel(key, logits.shape, np.float32)[order]
    return order[jnp.where(is_kept, scaled + noise, -np.inf).argmax()]
