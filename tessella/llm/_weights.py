"""Reads safetensors files by Hugging Face's names. Nothing is unpickled, and no code is run."""

import pathlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tessella.core._conversions import converted
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.llm._architecture import Architecture
from tessella.llm._files import MissingFileError, Source, damaged, extra, fetch, optional_json
from tessella.llm._formats import Formats
from tessella.planning import compute_padded_vocab_size

_LLAMA_NAMES = {
    "words": "embed_tokens",
    "last norm": "norm",
    "attention norm": "layers.{}.input_layernorm",
    "mlp norm": "layers.{}.post_attention_layernorm",
    "out": "layers.{}.self_attn.o_proj",
    **{name: f"layers.{{}}.self_attn.{name}_proj" for name in "qkv"},
    **{name: f"layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GPT2_NAMES = {
    "words": "wte",
    "last norm": "ln_f",
    "attention norm": "h.{}.ln_1",
    "mlp norm": "h.{}.ln_2",
    "qkv": "h.{}.attn.c_attn",
    "out": "h.{}.attn.c_proj",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
}


class Tensors:
    """Those of one checkpoint, which may be in shards. Each is read when it is asked for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._places: dict[str, tuple[Any, str]] = {}
        safetensors = extra("safetensors")
        for path in _files(source):
            try:
                file = safetensors.safe_open(path, "numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise damaged(path, error) from None
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                self._places[name.removeprefix("transformer.").removeprefix("model.")] = file, name

    def read(self, name: str, *shape: int) -> np.ndarray:
        together = "check that its config.json and its weights belong together"
        if name not in self._places:
            raise _ArgumentError(f"{self._source} lacks weights, such as {name}; {together}")
        file, own_name = self._places[name]
        header = file.get_slice(own_name)
        if (dtype := header.get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UnsupportedError(f"{name} of {self._source} is {dtype}; use unquantised weights")
        if shape and (found := tuple(header.get_shape())) != shape:
            raise _ArgumentError(f"{name} of {self._source} is {found}, not {shape}; {together}")
        return np.asarray(file.get_tensor(own_name)).astype(np.float32)


def _files(source: Source) -> list[pathlib.Path]:
    try:
        return [fetch(source, "model.safetensors")]
    except MissingFileError:
        shards = optional_json(source, "model.safetensors.index.json").get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise
    return [fetch(source, pathlib.Path(name).name) for name in sorted({*map(str, shards.values())})]


def read_weights(source: Source, shapes: Architecture, formats: Formats) -> dict[str, Any]:
    """As `Model` holds them, each rounded to its format."""
    tensors, names = Tensors(source), _GPT2_NAMES if shapes.is_gpt2 else _LLAMA_NAMES

    def stored(array: np.ndarray, group: str = "activation") -> Any:
        return converted(jnp.asarray(array), getattr(formats, group), on_device=False)

    def stacked(read: Callable[[int], np.ndarray], group: str = "activation") -> Any:
        return stored(np.stack([read(layer) for layer in range(shapes.layers)]), group)

    def norm(name: str, layer: int, part: str) -> np.ndarray:
        name = "last norm" if layer == shapes.layers else name
        return tensors.read(f"{names[name].format(layer)}.{part}", shapes.width)

    def linear(name: str, layer: int, part: str, *shape: int) -> np.ndarray:
        if name not in names:
            sizes = (shapes.head_size * n for n in (shapes.heads, *[shapes.kv_heads] * 2))
            parts = (
                linear(each, layer, part, *shape[:-1], size)
                for each, size in zip("qkv", sizes, strict=True)
            )
            return _by_head(list(parts), shapes)
        full_name = f"{names[name].format(layer)}.{part}"
        if not shapes.is_gpt2:
            return tensors.read(full_name, *shape[::-1]).T
        array = tensors.read(full_name, *shape)
        return _by_head(np.split(array, 3, -1), shapes) if name == "qkv" else array

    def stacked_linear(name: str, part: str, group: str, *shape: int) -> Any:
        return stacked(lambda layer: linear(name, layer, part, *shape), group)

    def stacked_norm(name: str, offset: int, part: str) -> Any:
        return stacked(lambda layer: norm(name, layer + offset, part))

    parts = ("weight", "bias") if shapes.is_gpt2 else ("weight",)
    layers: dict[str, Any] = {
        "mlp norm": [stacked_norm("mlp norm", 0, part) for part in parts],
        "next norm": [stacked_norm("attention norm", 1, part) for part in parts],
    }
    for name, (group, k, n) in shapes.matmuls.items():
        layers[name] = stacked_linear(name, "weight", group, k, n)
        if name in shapes.biased:
            layers[f"{name} bias"] = stacked_linear(name, "bias", "activation", n)
    words = tensors.read(f"{names['words']}.weight", shapes.vocabulary, shapes.width)
    head = words if shapes.is_tied else tensors.read("lm_head.weight", *words.shape)
    padding = compute_padded_vocab_size(shapes.vocabulary, 1) - shapes.vocabulary
    weights = {
        "words": stored(words),
        "first norm": [stored(norm("attention norm", 0, part)) for part in parts],
        "layers": layers,
        "head": stored(np.pad(head.T, [(0, 0), (0, padding)]), "head"),
    }
    if shapes.is_gpt2:
        positions = tensors.read("wpe.weight", shapes.max_positions, shapes.width)
        weights["positions"] = stored(positions)
    return weights


def _by_head(qkv: list[np.ndarray], shapes: Architecture) -> np.ndarray:
    leading = qkv[0].shape[:-1]
    heads = [part.reshape(*leading, shapes.kv_heads, -1) for part in qkv]
    return np.concatenate(heads, -1).reshape(*leading, -1)
