"""Loads models and tokenizers, from the Hugging Face hub or from a folder."""

import dataclasses
import warnings
from typing import Any

from tessella.llm._files import Checkpoint, Source, UnreachableError, read_json
from tessella.llm._formats import Formats
from tessella.llm._model import Model
from tessella.llm._tokenizer import Tokenizer
from tessella.llm._weights import read_weights
from tessella.llm.architectures._reading import read_architecture, stop_tokens

DEFAULT_MODEL = "distilbert/distilgpt2"

_UNAPPLIED = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("sequence_bias", "stop_strings", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
    "guidance_scale": 1,
}
"""What would change Transformers' greedy tokens, unless it has this value."""


def load_model(source: Source = DEFAULT_MODEL, formats: Any = "float32") -> Model:
    """A model from its config.json and safetensors files.

    It reads them as Transformers does. In detail:

    - An absent key has Transformers' default, except that no `eos_token_id` means no stop token.
      So has a null one, unless null means "none", as for `sliding_window`.
    - Linear, dynamic and YaRN RoPE serve `factor` times the original positions. When a request
      outgrows LongRoPE's original length, a `Generator` prefills it again, as Transformers' Phi-3
      does; an `Executor` alone warns.
    - Gemma 3's `final_logit_softcapping` is applied, though Transformers' multimodal wrapper
      omits it.
    - A stored `lm_head.weight` is the head, even if the config says that it is tied.

    Args:
        source: a hub name or a folder.
        formats: a dtype or `vendor`, then any exceptions, as in `vendor,ff1_3=bfloat8_b`.
    """
    return read_model(Checkpoint(source), formats)


def read_model(checkpoint: Checkpoint, formats: Any) -> Model:
    shapes = read_architecture(checkpoint)
    chosen = Formats.parse(formats, shapes)
    try:
        generation = read_json(path) if (path := checkpoint.find("generation_config.json")) else {}
    except UnreachableError as error:
        warnings.warn(f"{error}. It is taken to be absent", stacklevel=3)
        generation = {}
    settings = generation or checkpoint.config
    weights = read_weights(checkpoint, shapes, chosen)
    asked = (key for key, idle in _UNAPPLIED.items() if settings.get(key) not in (None, [], idle))
    if unapplied := ", ".join(f"{key}={settings[key]!r:.30}" for key in asked):
        warnings.warn(
            f"{checkpoint.name} asks for {unapplied} in generating, which Tessella does not "
            "apply, so its tokens may differ from Transformers'",
            stacklevel=3,
        )
    stops = stop_tokens(generation) or shapes.stop_tokens
    return Model(weights, dataclasses.replace(shapes, stop_tokens=stops), chosen)


def load_tokenizer(source: Source = DEFAULT_MODEL) -> Tokenizer:
    """A model's tokenizer, from a hub name or a folder with tokenizer.json."""
    return Tokenizer(Checkpoint(source))
