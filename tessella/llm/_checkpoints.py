"""Loads checkpoints and tokenizers, from the Hugging Face hub or from a folder."""

import importlib
import json
import os
import pathlib
from typing import Any

import jax.numpy as jnp

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.llm._gpt2 import GPT2
from tessella.llm._tokenizer import Tokenizer

_DEFAULT_MODEL = "distilbert/distilgpt2"

_REQUIRED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_BLOCK_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def load_gpt2(source: str | os.PathLike[str] = _DEFAULT_MODEL) -> GPT2:
    """A GPT-2 in float32, from a hub name or a folder with config.json and model.safetensors."""
    config = json.loads(_fetch(source, "config.json").read_text(encoding="utf-8"))
    for key, required in _REQUIRED_SETTINGS.items():
        if config.get(key, required) != required:
            raise UnsupportedError(
                f"{source} has {key}={config[key]!r}; use a GPT-2 checkpoint with {required!r}"
            )
    layers = config.get("n_layer", 12)
    modules = ["ln_f", *(f"h.{layer}.{part}" for layer in range(layers) for part in _BLOCK_PARTS)]
    names = ["wte.weight", "wpe.weight", *(f"{m}.{p}" for m in modules for p in ("weight", "bias"))]
    names += [] if config.get("tie_word_embeddings", True) else ["lm_head.weight"]

    tensors = _extra("safetensors.numpy").load_file(_fetch(source, "model.safetensors"))
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    if missing := [name for name in names if name not in tensors]:
        raise _ArgumentError(
            f"{source} lacks {len(missing)} weights, such as {missing[0]}; "
            "check that its config.json and model.safetensors belong together"
        )
    weights = {name: jnp.asarray(tensors[name], jnp.float32) for name in names}
    return GPT2(weights, layers, config.get("n_head", 12), config.get("layer_norm_epsilon", 1e-5))


def load_tokenizer(source: str | os.PathLike[str] = _DEFAULT_MODEL) -> Tokenizer:
    """A model's tokenizer, from a hub name or a folder with tokenizer.json."""
    loaded = _extra("tokenizers").Tokenizer.from_file(str(_fetch(source, "tokenizer.json")))
    return Tokenizer(loaded)


def _fetch(source: str | os.PathLike[str], filename: str) -> pathlib.Path:
    is_hub_name = isinstance(source, str) and not source.startswith((".", "/", "~"))
    folder = pathlib.Path(source).expanduser()
    if is_hub_name and not folder.is_dir():
        return pathlib.Path(_extra("huggingface_hub").hf_hub_download(source, filename))
    if not (folder / filename).is_file():
        raise FileNotFoundError(f"there is no {filename} in {folder}; give a checkpoint's folder")
    return folder / filename


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"loading a model needs {error.name}; in Tessella's folder, run: pip install '.[llm]'"
        ) from error
