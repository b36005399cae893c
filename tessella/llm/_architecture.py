"""A model's shapes and settings, from its config.json or by name."""

import dataclasses
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.llm._files import MissingFileError, Source, fetch, read_json

_LLAMA_POSITIONS = {"llama": 2048, "mistral": 131072, "qwen2": 32768}
"""The default of max_position_embeddings, as in Transformers."""
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
GPT2_SETTINGS = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_LARGEST_SIZE, _MOST_LAYERS = 2**24, 1024

# Meta's sizes (meta-llama/llama-models, sku_list.py): width, layers, heads, hidden, tied.
_LLAMA_3 = {
    "Llama-3.2-1B": (2048, 16, 32, 8192, True),
    "Llama-3.2-3B": (3072, 28, 24, 8192, True),
    "Llama-3.1-8B": (4096, 32, 32, 14336, False),
    "Llama-3.1-70B": (8192, 80, 64, 28672, False),
    "Llama-3.3-70B": (8192, 80, 64, 28672, False),
    "Llama-3.1-405B": (16384, 126, 128, 53248, False),
    "Llama-3-8B": (4096, 32, 32, 14336, False),
    "Llama-3-70B": (8192, 80, 64, 28672, False),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str = dataclasses.field(compare=False)
    is_gpt2: bool = False
    """It has LayerNorm, learned positions and GELU, in place of RMSNorm, RoPE and a gate."""
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    vocabulary: int
    max_positions: int
    eps: float = 1e-5
    is_tied: bool = False
    biased: tuple[str, ...] = ()
    """The matmuls that add a bias."""
    rope_theta: float = 10000.0
    rope_scaling: tuple[float, ...] = ()
    """The values of `_ROPE_FIELDS`."""
    windows: tuple[int | None, ...] = ()
    """How many tokens each layer looks back over, or None for all."""
    stop_tokens: tuple[int, ...] = ()

    @property
    def matmuls(self) -> dict[str, tuple[str, int, int]]:
        """Each matmul of a layer, with its field of `Formats`, and K and N."""
        gate = {} if self.is_gpt2 else {"gate": ("ff1_3", self.width, self.hidden)}
        return {
            "qkv": ("wqkv", self.width, (self.heads + 2 * self.kv_heads) * self.head_size),
            "out": ("wo", self.heads * self.head_size, self.width),
            **gate,
            "up": ("ff1_3", self.width, self.hidden),
            "down": ("ff2", self.hidden, self.width),
        }


def read_architecture(source: Source) -> Architecture:
    """From a hub name, a folder, or a config.json under any name."""
    path = pathlib.Path(source).expanduser()
    config = read_json(path if path.is_file() else fetch(source, "config.json"))
    settings = Settings(config, str(source))
    kind = config.get("model_type")
    if kind not in ("gpt2", *_LLAMA_POSITIONS):
        raise UnsupportedError(
            f"{source} has model_type {kind!r}; use a llama, mistral, qwen2 or gpt2 model"
        )
    found = _gpt2(settings) if kind == "gpt2" else _llama(settings, kind)
    if found.heads % found.kv_heads or (found.head_size % 2 and not found.is_gpt2):
        raise _ArgumentError(
            f"{source} has {found.heads} heads of size {found.head_size} over {found.kv_heads} "
            "key-value heads; those must divide the heads, and the size must be even"
        )
    return dataclasses.replace(found, stop_tokens=stop_tokens(config))


def built_in_or_read(source: Source) -> Architecture:
    """A Llama 3 size, however it is spelt, unless the source is on disk."""

    def key(name: str) -> str:
        return re.sub(r"^meta|instruct$", "", re.sub(r"[^a-z0-9]", "", name.lower()))

    wanted = key(str(source).lower().removeprefix("meta-llama/"))
    name = next((name for name in _LLAMA_3 if key(name) == wanted), None)
    if name is None or pathlib.Path(source).exists():
        try:
            return read_architecture(source)
        except MissingFileError as error:
            raise MissingFileError(f"{error}; built in are {', '.join(_LLAMA_3)}") from error
    width, layers, heads, hidden, is_tied = _LLAMA_3[name]
    return Architecture(
        name=name,
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=8,
        head_size=width // heads,
        hidden=hidden,
        vocabulary=128256,
        max_positions=8192 if name.startswith("Llama-3-") else 131072,
        is_tied=is_tied,
        windows=(None,) * layers,
    )


def stop_tokens(config: Mapping[str, Any]) -> tuple[int, ...]:
    ids = config.get("eos_token_id")
    return tuple(i for i in (ids if isinstance(ids, list) else [ids]) if type(i) is int)


class Settings:
    """A config's values, checked. A null is the same as no key."""

    def __init__(self, config: Mapping[str, Any], source: str) -> None:
        self._values = {key: value for key, value in config.items() if value is not None}
        self.source = source

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value: Any = self._values.get(key, default)
        if kind in (int, float):
            if type(value) in (int, float) and 0 <= value < 2**63 and kind(value) == value:
                return kind(value)
            raise self._wrong(key, f"a positive {'whole ' * (kind is int)}number")
        if not isinstance(value, kind):
            raise self._wrong(key, f"a {kind.__name__}")
        return value

    def size(self, key: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        if not 0 < (value := int(self.get(key, int, default))) <= most:
            raise self._wrong(key, f"a number from 1 to {most}")
        return value

    def require(self, key: str, wanted: Any) -> None:
        if self._values.get(key, wanted) != wanted:
            raise UnsupportedError(
                f"{self.source} has {key}={self._values[key]!r}; use a model with {wanted!r}"
            )

    def _wrong(self, key: str, wanted: str) -> _ArgumentError:
        found = f"{key}={self._values[key]!r}" if key in self else f"no {key}"
        return _ArgumentError(f"the config of {self.source} has {found}; set it to {wanted}")


def _gpt2(settings: Settings) -> Architecture:
    for key, wanted in GPT2_SETTINGS.items():
        settings.require(key, wanted)
    width, heads = settings.size("n_embd", 768), settings.size("n_head", 12)
    layers = settings.size("n_layer", 12, _MOST_LAYERS)
    return Architecture(
        name=settings.source,
        is_gpt2=True,
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_size=settings.size("head_dim", width // heads),
        hidden=settings.size("n_inner", 4 * width),
        vocabulary=settings.size("vocab_size", 50257),
        max_positions=settings.size("n_positions", 1024),
        eps=settings.get("layer_norm_epsilon", float, 1e-5),
        is_tied=settings.get("tie_word_embeddings", bool, True),
        biased=("qkv", "out", "up", "down"),
        windows=(None,) * layers,
    )


def _llama(settings: Settings, kind: str) -> Architecture:
    settings.require("hidden_act", "silu")
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    layers = settings.size("num_hidden_layers", most=_MOST_LAYERS)
    biased = ("qkv",) * (kind == "qwen2")
    if kind == "llama":
        biased += ("qkv", "out") * settings.get("attention_bias", bool, False)
        biased += ("gate", "up", "down") * settings.get("mlp_bias", bool, False)
    theta, scaling = _rope(settings)
    return Architecture(
        name=settings.source,
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_size=settings.size("head_dim", width // heads),
        hidden=settings.size("intermediate_size"),
        vocabulary=settings.size("vocab_size"),
        max_positions=settings.size("max_position_embeddings", _LLAMA_POSITIONS[kind]),
        eps=settings.get("rms_norm_eps", float, 1e-6),
        is_tied=settings.get("tie_word_embeddings", bool, False),
        biased=biased,
        rope_theta=theta,
        rope_scaling=scaling,
        windows=_windows(settings, kind, layers),
    )


def _rope(settings: Settings) -> tuple[float, tuple[float, ...]]:
    """Transformers 5 saves in `rope_parameters` what 4 saves in `rope_scaling` and beside it."""
    fields = settings.get("rope_scaling", dict, {}) or settings.get("rope_parameters", dict, {})
    rope = Settings(fields, settings.source)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind not in _ROPE_FIELDS:
        raise UnsupportedError(
            f"{settings.source} scales RoPE by {kind!r}; use a model with {', '.join(_ROPE_FIELDS)}"
        )
    for each in (settings, rope):
        each.require("partial_rotary_factor", 1)
    theta = rope.get("rope_theta", float, settings.get("rope_theta", float, 10000.0))
    scaling = tuple(rope.get(key, float) for key in _ROPE_FIELDS[kind])
    if not all((theta, *scaling)):
        raise _ArgumentError(f"{settings.source} has a RoPE setting of 0; make each positive")
    return theta, scaling


def _windows(settings: Settings, kind: str, layers: int) -> tuple[int | None, ...]:
    slides = kind == "mistral" or (
        kind == "qwen2" and settings.get("use_sliding_window", bool, False)
    )
    if not slides or "sliding_window" not in settings:
        return (None,) * layers
    window, kinds = settings.size("sliding_window"), settings.get("layer_types", list, [])
    if len(kinds) == layers:
        return tuple(window if each == "sliding_attention" else None for each in kinds)
    first = settings.get("max_window_layers", int, 28) if kind == "qwen2" else 0
    return tuple(window if layer >= first else None for layer in range(layers))
