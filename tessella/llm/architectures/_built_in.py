"""The models that an estimate knows by name."""

import os
import re

from tessella._files import user_path
from tessella.frontends.hub._checkpoint import Checkpoint, MissingFileError
from tessella.llm.architectures._description import Architecture
from tessella.llm.architectures._reading import described, read_architecture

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
_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("intermediate_size", "tie_word_embeddings"),
)


def built_in_or_read(checkpoint: Checkpoint) -> Architecture:
    """A Llama 3 size, however it is spelt, unless the checkpoint is on disk."""
    typed = checkpoint.name.lower().removeprefix("meta-llama/")
    name = next((name for name in _LLAMA_3 if _spells(typed, name.lower())), None)
    if name is None or os.path.exists(user_path(checkpoint.name)):
        try:
            return read_architecture(checkpoint)
        except MissingFileError as error:
            raise MissingFileError(f"{error}; built in are {', '.join(_LLAMA_3)}") from error
    config = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
    config["max_position_embeddings"] = 8192 if name.startswith("Llama-3-") else 131072
    return described(config | dict(zip(_KEYS, _LLAMA_3[name], strict=True)), name)


def _spells(typed: str, name: str) -> bool:
    """Marks do not count, unless they set another size apart: llama-3-18b is not llama-3.1-8b."""
    keys = {re.sub(r"^meta|instruct$", "", re.sub(r"[^a-z0-9]", "", x)) for x in (typed, name)}
    numbers, own = (re.findall(r"[0-9]+", each) for each in (typed, name))
    return len(keys) == 1 and (len(numbers) == 1 or numbers[-1] == own[-1])
