"""From a config.json to an `Architecture`."""

from collections.abc import Mapping
from typing import Any

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.frontends.hub._checkpoint import Checkpoint, Source
from tessella.llm.architectures._description import Architecture, DecoderLayer
from tessella.llm.architectures._families import FAMILIES, TEXT_MODELS, Family
from tessella.llm.architectures._rope import RotaryEncoding, read_rope
from tessella.llm.architectures._settings import ConfigValues

_MOST_LAYERS = 1024
_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")
_REQUIRED = {"is_causal": True, "per_layer_config": {}}


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    return described(checkpoint.config, checkpoint.name)


def described(config: Mapping[str, Any], source: Source) -> Architecture:
    kind, config = _text_model(config, str(source))
    family = FAMILIES[kind]
    settings = ConfigValues(_respelt(config, family, str(source)), str(source), family.defaults)
    for key, wanted in (_REQUIRED | dict(family.required)).items():
        settings.require(key, wanted)

    def optional(key: str) -> float | None:
        return settings.positive(key) if family.reads(key) and key in settings else None

    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads, size = settings.size("num_key_value_heads", heads), width // heads
    size = settings.size("head_dim", size)
    if heads % kv_heads:
        raise _ArgumentError(
            f"{source} has {heads} heads over {kv_heads} key-value heads; those must divide them"
        )
    layers = _layers(settings, family, size)
    served = (layer.rope.positions for layer in layers if layer.rope)
    flagged = (names for flag, names in family.biases.items() if settings.get(flag, bool, False))
    activation = "hidden_activation" if family.reads("hidden_activation") else "hidden_act"
    slope, limit = optional("swiglu_alpha"), optional("swiglu_limit")
    experts = max(layer.experts for layer in layers)
    is_optional = family.reads("norm_topk_prob")
    return Architecture(
        name=str(source),
        family=kind,
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        vocabulary=settings.size("vocab_size"),
        max_positions=min(served, default=settings.size("max_position_embeddings")),
        eps=settings.get("rms_norm_eps", float),
        is_tied=settings.get("tie_word_embeddings", bool, False),
        biased=sum(flagged, family.always_biased),
        embedding_scale=width**0.5 if family.scales_embedding else 1.0,
        score_scale=(optional("query_pre_attn_scalar") or size) ** -0.5,
        score_cap=optional("attn_logit_softcapping"),
        logit_cap=optional("final_logit_softcapping"),
        activation=_ACTIVATIONS[settings.require(activation, *_ACTIVATIONS)],
        clamped_gate=(slope, limit) if slope and limit else None,
        active_experts=experts and settings.size("num_experts_per_tok", most=experts),
        normalises_routing=not is_optional or settings.get("norm_topk_prob", bool),
        is_quantised="quantization_config" in settings,
        **family.parts,
    )


def cache_windows(checkpoint: Checkpoint, shapes: Architecture) -> dict[str, int]:
    """Returns the keys that Transformers' model ignores, but by which `generate` cuts its cache."""
    _, config = _text_model(checkpoint.config, checkpoint.name)
    family, kinds = FAMILIES[shapes.family], config.get("layer_types")
    if not isinstance(kinds, list):
        if family.full_every or family.reads("max_window_layers") or shapes.layers[0].window:
            return {}  # each layer then has a kind, which the model follows too
        kinds = [_SLIDING, _CHUNKED]
    keys = ["attention_chunk_size"] if _CHUNKED in kinds else []
    if _SLIDING in kinds and not family.reads("sliding_window"):
        keys.append("sliding_window")
    return {key: int(config[key]) for key in keys if _is_size(config.get(key))}


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < 2**63


def _text_model(config: Mapping[str, Any], source: str) -> tuple[str, Mapping[str, Any]]:
    if (kind := config.get("model_type")) not in (*FAMILIES, *TEXT_MODELS):
        raise UnsupportedError(
            f"{source} has model_type {kind!r:.60}; use one of "
            f"{', '.join(sorted((*FAMILIES, *TEXT_MODELS)))}"
        )
    if kind in FAMILIES:
        return kind, config
    shared = ("tie_word_embeddings", "quantization_config")
    outer = {key: config[key] for key in shared if config.get(key) is not None}
    return TEXT_MODELS[kind], ConfigValues(config, source).get("text_config", dict, {}) | outer


def _respelt(config: Mapping[str, Any], family: Family, source: str) -> dict[str, Any]:
    found = dict(config)
    for own, usual in family.keys.items():
        if config.get(own) is not None:
            if config.get(usual) not in (None, config[own]):
                raise _ArgumentError(
                    f"the config of {source} has {own}={config[own]!r:.60} and "
                    f"{usual}={config[usual]!r:.60}, which mean the same; keep one"
                )
            found[usual] = config[own]
    return found


def _layers(settings: ConfigValues, family: Family, head_size: int) -> tuple[DecoderLayer, ...]:
    count = settings.size("num_hidden_layers", most=_MOST_LAYERS)
    slides = family.reads("sliding_window") and "sliding_window" in settings
    slides &= not family.reads("use_sliding_window") or settings.get("use_sliding_window", bool)
    kinds = _attention_kinds(settings, family, count, slides)
    ropes = {kind: _rope(settings, family, kind, head_size) for kind in set(kinds)}
    return tuple(
        DecoderLayer(
            window=settings.size("sliding_window") if slides and kind == _SLIDING else None,
            rope=ropes[kind],
            **_mlp(settings, family, index),
        )
        for index, kind in enumerate(kinds)
    )


def _attention_kinds(settings: ConfigValues, family: Family, count: int, slides: bool) -> list[str]:
    if family.reads("layer_types") and "layer_types" in settings:
        kinds: list[str] = settings.get("layer_types", list)
        if len(kinds) < count or any(each not in (_FULL, _SLIDING) for each in kinds):
            raise settings.wrong("layer_types", f"{_FULL} or {_SLIDING} for each of {count} layers")
        return kinds[:count]
    if period := family.full_every:
        if family.reads("sliding_window_pattern"):
            period = settings.size("sliding_window_pattern")
        return [_SLIDING if (index + 1) % period else _FULL for index in range(count)]
    first = settings.get("max_window_layers", int) if family.reads("max_window_layers") else 0
    return [_SLIDING if slides and index >= first else _FULL for index in range(count)]


def _mlp(settings: ConfigValues, family: Family, index: int) -> dict[str, int]:
    usual = None if family.defaults["intermediate_size"] else 4 * settings.size("hidden_size")
    hidden = settings.size("intermediate_size", usual)
    if not family.reads("num_local_experts") or not settings.get("num_local_experts", int):
        return {"hidden": hidden}
    if family.reads("moe_intermediate_size"):
        is_between = (index + 1) % settings.size("decoder_sparse_step")
        if is_between or index in settings.get("mlp_only_layers", list):
            return {"hidden": hidden}
        hidden = settings.size("moe_intermediate_size")
    return {"hidden": hidden, "experts": settings.size("num_local_experts")}


def _rope(
    settings: ConfigValues, family: Family, kind: str, head_size: int
) -> RotaryEncoding | None:
    """Transformers 5 saves in `rope_parameters` what 4 saves in `rope_scaling` and beside it."""
    if family.parts.get("has_learned_positions"):
        return None
    scaling, saved = (settings.get(key, dict, {}) for key in ("rope_scaling", "rope_parameters"))
    fields, theta = scaling or saved, "rope_theta"
    if family.reads("rope_local_base_freq"):
        is_local = kind == _SLIDING
        fields = ConfigValues(saved, settings.source).get(kind, dict, {}) | (
            {} if is_local else scaling
        )
        theta = "rope_local_base_freq" if is_local else theta
    elif fields.keys() & {_FULL, _SLIDING}:
        raise settings.wrong("rope_parameters", "those of one RoPE for all layers")
    original = "original_max_position_embeddings"
    beside = {
        "rope_theta": settings.positive(theta),
        "partial_rotary_factor": settings.positive("partial_rotary_factor", 1),
        "head_dim": head_size,
    }
    fields = fields | ({original: settings.size(original)} if original in settings else {})
    rope = ConfigValues(fields, settings.source, beside)
    if not family.reads("partial_rotary_factor"):
        rope.require("partial_rotary_factor", 1)
    if (share := rope.positive("partial_rotary_factor")) > 1:
        raise rope.wrong("partial_rotary_factor", "at most 1")
    name = rope.get("rope_type", str, rope.get("type", str, "default"))
    positions = settings.size("max_position_embeddings")
    return read_rope(rope, family.rope_kinds.get(name, name), int(head_size * share), positions)
