"""Rotary embeddings, and the ways in which Transformers stretches them over more positions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.llm.architectures._settings import ConfigValues

_ORIGINAL = "original_max_position_embeddings"
_WIDEST_HEAD = 2**14


class RotaryEncoding(Frozen, kw_only=True):
    frequencies: tuple[float, ...]
    """One for each pair. The rest of a head is not turned."""
    positions: int
    """How many it serves."""
    amplitude: float = 1.0
    short: int = 0
    """If not 0, a sequence that is longer than this has other frequencies."""
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's."""
    growth: float = 0.0
    """Dynamic RoPE's factor."""

    def tables(self, positions: jax.Array, lengths: jax.Array) -> list[jax.Array]:
        """Cosines and sines [rows, length, pairs], for rows of sequences of those lengths."""
        frequencies: Any = np.array(self.frequencies, np.float32)[None, None]
        length = lengths.astype(np.float32)[:, None, None]
        if self.long_frequencies:
            long = np.array(self.long_frequencies, np.float32)[None, None]
            frequencies = jnp.where(length > self.short, long, frequencies)
        elif self.growth:
            stretch = self.growth * jnp.maximum(length / self.short - 1, 0) + 1
            powers = np.linspace(0, -1, frequencies.size, dtype=np.float32)[None, None]
            frequencies = frequencies * stretch**powers
        angles = positions.astype(np.float32)[..., None] * frequencies
        return [wave(angles) * np.float32(self.amplitude) for wave in (jnp.cos, jnp.sin)]


def read_rope(settings: ConfigValues, kind: str, size: int, positions: int) -> RotaryEncoding:
    """`settings` has the RoPE's own keys, and `size` is how much of a head is turned."""
    if size % 2 or not 0 < size <= _WIDEST_HEAD:
        raise settings.wrong("head_dim", f"one that turns an even number up to {_WIDEST_HEAD}")
    frequencies = settings.positive("rope_theta") ** -(np.arange(0, size, 2) / size)
    kind = ConfigValues({"rope_type": kind}, settings.source).require("rope_type", *_STRETCHES)
    return _STRETCHES[kind](
        RotaryEncoding(frequencies=tuple(frequencies), positions=positions), settings
    )


def _slowed(rope: RotaryEncoding, factor: Any, kept: Any = 0, **fields: Any) -> RotaryEncoding:
    frequencies = np.array(rope.frequencies) * (kept + (1 - kept) / factor)
    return dataclasses.replace(rope, frequencies=tuple(frequencies), **fields)


def _linear(rope: RotaryEncoding, settings: ConfigValues) -> RotaryEncoding:
    factor = settings.positive("factor")
    return _slowed(rope, factor, positions=_served(rope, rope.positions * factor))


def _dynamic(rope: RotaryEncoding, settings: ConfigValues) -> RotaryEncoding:
    factor, short = settings.positive("factor"), rope.positions
    served = _served(rope, short * factor)
    return dataclasses.replace(rope, growth=factor, short=short, positions=served)


def _llama3(rope: RotaryEncoding, settings: ConfigValues) -> RotaryEncoding:
    """Slows the long waves, keeps the short ones, and blends between."""
    turns = settings.size(_ORIGINAL, rope.positions) * np.array(rope.frequencies) / (2 * np.pi)
    ends = [settings.positive(f"{each}_freq_factor") for each in ("low", "high")]
    return _slowed(rope, settings.positive("factor"), np.interp(turns, ends, [0, 1]))


def _yarn(rope: RotaryEncoding, settings: ConfigValues) -> RotaryEncoding:
    """The same, blending by the pair's number (Peng et al., arXiv:2309.00071)."""
    original, pairs = settings.size(_ORIGINAL, rope.positions), len(rope.frequencies)
    factor = settings.positive("factor", rope.positions / original)
    if (theta := settings.positive("rope_theta")) <= 1:
        raise settings.wrong("rope_theta", "more than 1")

    def pair_with(key: str, default: float) -> float:
        turns = settings.get(key, float, 0) or default
        return pairs * math.log(original / (turns * 2 * math.pi), theta)

    low, high = pair_with("beta_fast", 32), pair_with("beta_slow", 1)
    if settings.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    above, below = (settings.get(key, float, 0) for key in ("mscale", "mscale_all_dim"))
    above, below = (above, below) if above and below else (1, 0)
    gain = 0.1 * math.log(max(factor, 1))
    amplitude = settings.positive("attention_factor", (1 + gain * above) / (1 + gain * below))
    served = _served(rope, original * factor)
    return _slowed(rope, factor, kept, amplitude=amplitude, positions=served)


def _longrope(rope: RotaryEncoding, settings: ConfigValues) -> RotaryEncoding:
    original, pairs = settings.size(_ORIGINAL, rope.positions), len(rope.frequencies)

    def factors(key: str) -> np.ndarray:
        given = settings.get(key, list)
        if len(given) != pairs or not all(type(x) in (int, float) and 0 < x < 2**63 for x in given):
            raise settings.wrong(key, f"{pairs} positive numbers")
        return np.array(given)

    factor = max(settings.positive("factor", rope.positions / original), 1)
    amplitude = math.sqrt(1 + math.log(factor, max(original, 2)))
    return _slowed(
        rope,
        factors("short_factor"),
        amplitude=settings.positive("attention_factor", amplitude),
        short=original,
        long_frequencies=_slowed(rope, factors("long_factor")).frequencies,
    )


def _served(rope: RotaryEncoding, stretched: float) -> int:
    """Float32 holds no later position exactly."""
    return min(max(rope.positions, int(stretched)), 2**24)


_STRETCHES: dict[str, Callable[[RotaryEncoding, ConfigValues], RotaryEncoding]] = {
    "default": lambda rope, _: rope,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
