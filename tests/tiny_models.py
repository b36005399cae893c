"""Small random checkpoints, with Hugging Face's names."""

import json

import numpy as np
import safetensors.numpy

VOCABULARY, TOKENS = 45, [(7 * i * i + 3 * i) % 45 for i in range(24)]
LETTERS = 'ab<"é▁cdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNO'
_LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"type": "longrope", "short_factor": [1, 1.2, 1.5], "long_factor": [1.1, 3, 9]}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_GEMMA = _LLAMA | {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 12}
_GEMMA_3 = _GEMMA | {"model_type": "gemma3_text", "num_hidden_layers": 5}
CONFIGS = {
    "llama": _LLAMA | {"rope_theta": 100.0, "rope_scaling": _LLAMA_3_ROPE},
    "biased": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True}
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": _LLAMA
    | {"model_type": "qwen2", "rms_norm_eps": 0.01}
    | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4}
    | {"vocab_size": VOCABULARY, "n_positions": 160},
    "yarn": _LLAMA | {"rope_scaling": _YARN, "max_position_embeddings": 64, "hidden_act": "gelu"},
    "dynamic": _LLAMA
    | {"rope_scaling": {"type": "dynamic", "factor": 16.0}, "max_position_embeddings": 16},
    "qwen3": _LLAMA
    | {"model_type": "qwen3", "head_dim": 16, "attention_bias": True, "rope_theta": 100.0}
    | {"rope_scaling": _YARN | {"mscale": 1.5, "mscale_all_dim": 0.5, "beta_fast": 4.0}},
    "qwen3_moe": _LLAMA
    | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [0]}
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"use_sliding_window": True, "sliding_window": 9},
    "mixtral": _LLAMA | _EXPERTS | {"model_type": "mixtral"},
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "num_hidden_layers": 4}
    | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA_3
    | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _GEMMA_3
        | {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
        | {"rope_parameters": {"full_attention": _YARN | {"rope_theta": 300.0}}},
        "vision_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "phi3": _LLAMA
    | {"model_type": "phi3", "pad_token_id": 0, "sliding_window": 20, "partial_rotary_factor": 0.75}
    | {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 12},
    "gpt_oss": _LLAMA
    | _EXPERTS
    | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 4, "swiglu_limit": 2.0},
}

PENALTY = {"repetition_penalty": 1.1}
SAMPLED = {"temperature": 0.7, "top_k": 8, "top_p": 0.95}
SAMPLED_SETTINGS = {"repetition_penalty": 3.0, "min_p": 0.1, "suppress_tokens": [3]}
GENERATIONS = {
    "penalty": (PENALTY | {"do_sample": True, "temperature": 5.0, "top_k": 3}, {}),
    "reward": ({"repetition_penalty": 0.6}, {}),
    "penalty in the config": (None, {"repetition_penalty": 1.5}),
    "the config's are ignored": ({}, {"repetition_penalty": 1.5, "eos_token_id": 21}),
    "no repeated token": ({"no_repeat_ngram_size": 1}, {}),
    "no repeated pair": ({"no_repeat_ngram_size": 2}, {}),
    "bad words": ({"bad_words_ids": [[22, 3], [3, 17], [16], [21]], "eos_token_id": 21}, {}),
    "biases": ({"sequence_bias": [[[5], 9.0], [[5], 1.5], [[27, 3], -4.0]]} | PENALTY, {}),
    "min_length": ({"min_length": 13, "eos_token_id": [21, 39, 99]}, {}),
    "min_new_tokens": ({"min_new_tokens": 3, "min_length": 20, "eos_token_id": [21, 3]}, {}),
    "forced": ({"forced_bos_token_id": 4, "forced_eos_token_id": [7, 2]}, {}),
    "suppressed": ({"suppress_tokens": [39, 99], "begin_suppress_tokens": [3]}, {}),
    "suppressed after forced": ({"forced_bos_token_id": 3, "begin_suppress_tokens": [3, 16]}, {}),
    "idle": ({"num_beams": 1, "typical_p": 0.2, "max_length": 5, "renormalize_logits": True}, {}),
    "a window that is not outgrown": (None, {"sliding_window": 20}),
    "a window with no cache": ({"use_cache": False}, {"sliding_window": 4}),
    "a window on no layer": (None, {"sliding_window": 4, "layer_types": ["full_attention"] * 2}),
}
"""For each case, the llama's generation config if it has one, and more keys for its config."""
GENERATION_PROMPTS = [TOKENS[:9], TOKENS[3:4], TOKENS[5:7]]
RESTARTED = PENALTY | {"begin_suppress_tokens": list(range(1, VOCABULARY))}
"""For phi3, whose request is prefilled again on the way."""


def save_model(folder, name="llama", **settings):
    config, random = CONFIGS[name], np.random.default_rng(0)
    text = config.get("text_config", config)
    shapes = _gpt2_shapes() if name == "gpt2" else _llama_shapes(text)
    prefix, is_centered = "language_model." * (text is not config), "gemma" in name
    weights = {
        prefix + key: random.standard_normal(shape) / 4 + (is_gamma(key) and not is_centered)
        for key, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(folder, weights)
    (folder / "config.json").write_text(json.dumps(config | settings, indent=1))
    return folder


def save_generating_model(folder, generation, settings=(), name="llama"):
    save_model(folder, name, **dict(settings))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def save_tensors(folder, tensors):
    arrays = {name: np.ascontiguousarray(each, np.float32) for name, each in tensors.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")


def save_shards(folder, pattern="{}.safetensors", index="model.safetensors.index.json"):
    """Replaces model.safetensors with two shards and their index."""
    tensors = load_tensors(folder)
    (folder / "model.safetensors").unlink()
    files = {name: pattern.format(i % 2) for i, name in enumerate(tensors)}
    for file in (index, *files.values()):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    for file in set(files.values()):
        own = {name: each for name, each in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(own, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def save_tokenizer(folder, saved=(), **settings):
    model = {"type": "BPE", "vocab": {letter: i for i, letter in enumerate(LETTERS)}, "merges": []}
    files = {"": {"version": "1.0", "added_tokens": [], "model": model, **dict(saved)}}
    for name, content in (files | {"_config": settings}).items():
        (folder / f"tokenizer{name}.json").write_text(json.dumps(content))
    return folder


def load_tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def is_gamma(key):
    return key.endswith("weight") and ("norm" in key or "ln_" in key)


def _llama_shapes(config):
    kind, size = config["model_type"], config.get("head_dim", 8)
    is_tied = config.get("tie_word_embeddings", "gemma" in kind)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, 32), "model.norm.weight": (32,)}
    shapes |= {} if is_tied else {"lm_head.weight": (VOCABULARY, 32)}
    norms = [
        "input",
        "post_attention",
        *["pre_feedforward", "post_feedforward"] * ("gemma" in kind),
    ]
    for index in range(config["num_hidden_layers"]):
        own = {f"{name}_layernorm.weight": (32,) for name in norms}
        has_experts = "num_experts_per_tok" in config
        has_experts &= index not in config.get("mlp_only_layers", ())
        for name, shape in _matrices(kind, size).items():
            if name.startswith("mlp") and has_experts:
                continue
            own[f"{name}_proj.weight"] = shape
            flag = "mlp_bias" if name.startswith("mlp") else "attention_bias"
            if config.get(flag, kind == "gpt_oss") or (kind == "qwen2" and name[-1] in "qkv"):
                own[f"{name}_proj.bias"] = shape[:1]
        if kind.startswith(("qwen3", "gemma3")):
            own |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
        own |= _experts(kind) if has_experts else {}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    return shapes


def _matrices(kind, size):
    matrices = {"self_attn.q": (4 * size, 32), "self_attn.o": (32, 4 * size), "mlp.down": (32, 48)}
    if kind == "phi3":
        del matrices["self_attn.q"]
        return matrices | {"self_attn.qkv": (8 * size, 32), "mlp.gate_up": (96, 32)}
    matrices |= dict.fromkeys(("self_attn.k", "self_attn.v"), (2 * size, 32))
    return matrices | dict.fromkeys(("mlp.gate", "mlp.up"), (48, 32))


def _experts(kind):
    if kind == "gpt_oss":
        shapes = {"mlp.router.weight": (6, 32), "mlp.router.bias": (6,), "self_attn.sinks": (4,)}
        for name, (k, n) in {"gate_up": (32, 96), "down": (48, 32)}.items():
            shapes |= {
                f"mlp.experts.{name}_proj": (6, k, n),
                f"mlp.experts.{name}_proj_bias": (6, n),
            }
        return shapes
    module, hidden, names = "mlp", 16, ("gate_proj", "up_proj", "down_proj")
    if kind == "mixtral":
        module, hidden, names = "block_sparse_moe", 48, ("w1", "w3", "w2")
    each = dict(zip(names, [(hidden, 32), (hidden, 32), (32, hidden)], strict=True))
    own = {f"{module}.experts.{i}.{name}.weight": each[name] for i in range(6) for name in each}
    return own | {f"{module}.gate.weight": (6, 32)}


def _gpt2_shapes():
    parts = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32), "ln_1": (32,), "ln_2": (32,)}
    parts |= {"mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}
    modules = {f"h.{i}.{name}": shape for i in range(2) for name, shape in parts.items()}
    shapes = {"wte.weight": (VOCABULARY, 32), "wpe.weight": (160, 32)}
    for name, shape in (modules | {"ln_f": (32,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes
