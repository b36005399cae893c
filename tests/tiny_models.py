"""Small random checkpoints, with Hugging Face's names."""

import json

import numpy as np
import safetensors.numpy

VOCABULARY, TOKENS = 45, [(7 * i * i + 3 * i) % 45 for i in range(24)]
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
}


def save_model(folder, name="llama", **settings):
    config, random = CONFIGS[name], np.random.default_rng(0)
    weights = {
        key: (random.standard_normal(shape) / 4 + is_gamma(key)).astype(np.float32)
        for key, shape in (_gpt2_shapes() if name == "gpt2" else _llama_shapes(config)).items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | settings, indent=1))
    return folder


def is_gamma(key):
    return key.endswith("weight") and ("norm" in key or "ln_" in key)


def _llama_shapes(config):
    size = config.get("head_dim", 8)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, 32), "model.norm.weight": (32,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head.weight": (VOCABULARY, 32)}
    matrices = {"self_attn.q": (4 * size, 32), "self_attn.o": (32, 4 * size), "mlp.down": (32, 48)}
    matrices |= dict.fromkeys(("self_attn.k", "self_attn.v"), (2 * size, 32))
    matrices |= dict.fromkeys(("mlp.gate", "mlp.up"), (48, 32))
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.{n}_layernorm.weight": (32,) for n in ("input", "post_attention")}
        for name, shape in matrices.items():
            shapes[f"{layer}.{name}_proj.weight"] = shape
            if config.get("mlp_bias") or (config["model_type"] == "qwen2" and name[-1] in "qkv"):
                shapes[f"{layer}.{name}_proj.bias"] = shape[:1]
    return shapes


def _gpt2_shapes():
    parts = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32), "ln_1": (32,), "ln_2": (32,)}
    parts |= {"mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}
    modules = {f"h.{i}.{name}": shape for i in range(2) for name, shape in parts.items()}
    shapes = {"wte.weight": (VOCABULARY, 32), "wpe.weight": (160, 32)}
    for name, shape in (modules | {"ln_f": (32,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes
