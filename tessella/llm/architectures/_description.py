"""A decoder's parts and sizes."""

import dataclasses
import functools
from typing import NamedTuple

from tessella._frozen import Frozen
from tessella.llm.architectures._rope import RotaryEncoding

_LONGEST_PATTERN = 8


class DecoderLayer(Frozen, kw_only=True):
    hidden: int
    experts: int = 0
    window: int | None = None
    """How many tokens it looks back over, or None for all."""
    rope: RotaryEncoding | None = None


class DecoderStage(NamedTuple):
    """Layers that repeat, and so are compiled once."""

    first: int
    pattern: tuple[DecoderLayer, ...]
    repeats: int

    def indices(self, place: int) -> range:
        """Of the layers that are at that place in the pattern."""
        period = len(self.pattern)
        return range(self.first + place, self.first + self.repeats * period, period)


class Matrix(NamedTuple):
    group: str
    """Its field of `Formats`."""
    shape: tuple[int, ...]
    """[K, N], after the experts if it has them."""


class Architecture(Frozen, kw_only=True):
    name: str = dataclasses.field(compare=False)
    family: str
    """Its `model_type`."""
    width: int
    layers: tuple[DecoderLayer, ...]
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_positions: int
    eps: float = 1e-5
    is_tied: bool = False
    biased: tuple[str, ...] = ()
    """The matmuls that add a bias."""
    norm: str = "rms_norm"
    has_head_norms: bool = False
    """On the queries and the keys."""
    has_post_norms: bool = False
    """On what attention and the MLP add to the residual."""
    has_learned_positions: bool = False
    embedding_scale: float = 1.0
    score_scale: float
    score_cap: float | None = None
    logit_cap: float | None = None
    has_sinks: bool = False
    """For each head, a score that takes its share of the softmax and has no value."""
    activation: str = "silu"
    is_gated: bool = True
    clamped_gate: tuple[float, float] | None = None
    """The slope and the limit of gpt-oss's SwiGLU."""
    active_experts: int = 0
    normalises_routing: bool = True
    """Whether the chosen experts' weights add up to 1."""
    is_quantised: bool = False
    """Then its checkpoint cannot be run."""

    @functools.cached_property
    def stages(self) -> tuple[DecoderStage, ...]:
        stages, first = [], 0
        while first < len(self.layers):
            repeating = (self._stage(first, period + 1) for period in range(_LONGEST_PATTERN))
            stage = max(repeating, key=lambda each: len(each.pattern) * (each.repeats - 1))
            stages.append(stage)
            first += len(stage.pattern) * stage.repeats
        return tuple(stages)

    def _stage(self, first: int, period: int) -> DecoderStage:
        rest, repeats = self.layers[first:], 1
        while rest[repeats * period : (repeats + 1) * period] == rest[:period]:
            repeats += 1
        return DecoderStage(first, rest[:period], repeats)

    @property
    def ropes(self) -> list[RotaryEncoding]:
        kinds = (layer for stage in self.stages for layer in stage.pattern)
        return list(dict.fromkeys(layer.rope for layer in kinds if layer.rope))

    def matrices(self, layer: DecoderLayer) -> dict[str, Matrix]:
        """In the order in which the layer uses them."""
        width, size, experts = self.width, self.head_size, (layer.experts,) * bool(layer.experts)
        up = Matrix("ff1_3", (*experts, width, layer.hidden))
        return {
            "qkv": Matrix("wqkv", (width, (self.heads + 2 * self.kv_heads) * size)),
            "out": Matrix("wo", (self.heads * size, width)),
            **({"router": Matrix("activation", (width, *experts))} if experts else {}),
            **({"gate": up} if self.is_gated else {}),
            "up": up,
            "down": Matrix("ff2", (*experts, layer.hidden, width)),
        }

    @property
    def norms(self) -> dict[str, int]:
        """Those of a layer, with their widths. The next layer's first one ends it."""
        after = ("attention post norm", "mlp post norm") * self.has_post_norms
        on_heads = dict.fromkeys(("q norm", "k norm") * self.has_head_norms, self.head_size)
        return dict.fromkeys(("mlp norm", "next norm", *after), self.width) | on_heads

    @property
    def norm_parts(self) -> tuple[str, ...]:
        return ("weight", "bias") if self.norm == "layer_norm" else ("weight",)
