"""Loads models and tokenizers, from the Hugging Face hub or from a folder."""

import dataclasses
import json
from typing import Any

from tessella.llm._architecture import read_architecture, stop_tokens
from tessella.llm._files import Source, damaged, extra, fetch, optional_json, read_json
from tessella.llm._formats import Formats
from tessella.llm._model import Model
from tessella.llm._tokenizer import Tokenizer
from tessella.llm._weights import read_weights

DEFAULT_MODEL = "distilbert/distilgpt2"


def load_model(source: Source = DEFAULT_MODEL, formats: Any = "float32") -> Model:
    """A Llama, Mistral, Qwen2 or GPT-2 model, from its config.json and safetensors files.

    Args:
        source: a hub name or a folder.
        formats: a dtype or `vendor`, then any exceptions, as in `vendor,ff1_3=bfloat8_b`.
    """
    shapes, chosen = read_architecture(source), Formats.parse(formats)
    weights = read_weights(source, shapes, chosen)
    stops = stop_tokens(optional_json(source, "generation_config.json")) or shapes.stop_tokens
    return Model(weights, dataclasses.replace(shapes, stop_tokens=stops), chosen)


def load_tokenizer(source: Source = DEFAULT_MODEL) -> Tokenizer:
    """A model's tokenizer, from a hub name or a folder with tokenizer.json."""
    tokenizers, path = extra("tokenizers"), fetch(source, "tokenizer.json")
    # A file saved during training may pad or truncate, which would change a prompt.
    settings = read_json(path) | {"padding": None, "truncation": None}
    try:
        loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
    except Exception as error:  # the library raises no narrower class
        raise damaged(path, error) from None
    return Tokenizer(loaded, source)
