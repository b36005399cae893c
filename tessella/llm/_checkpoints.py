"""Loads models and tokenizers, from the Hugging Face hub or from a folder."""

from typing import Any

from tessella.frontends.hub._checkpoint import Checkpoint, Source
from tessella.llm._formats import Formats
from tessella.llm._generation import read_generation
from tessella.llm._model import Model
from tessella.llm._tokenizer import Tokenizer
from tessella.llm._weights import read_weights
from tessella.llm.architectures._reading import read_architecture

DEFAULT_MODEL = "distilbert/distilgpt2"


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
    - The settings in generation_config.json are followed, or refused when a token is asked for.
      Only `Sampling` decides the temperature, `top_k` and `top_p`.

    Args:
        source: a hub name or a folder.
        formats: a dtype or `vendor`, then any exceptions, as in `vendor,ff1_3=bfloat8_b`.
    """
    return read_model(Checkpoint(source), formats)


def read_model(checkpoint: Checkpoint, formats: Any) -> Model:
    shapes = read_architecture(checkpoint)
    chosen = Formats.parse(formats, shapes)
    generation = read_generation(checkpoint, shapes)
    return Model(read_weights(checkpoint, shapes, chosen), shapes, chosen, generation)


def load_tokenizer(source: Source = DEFAULT_MODEL) -> Tokenizer:
    """A model's tokenizer, from a hub name or a folder with tokenizer.json."""
    return Tokenizer(Checkpoint(source))
