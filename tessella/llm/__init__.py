"""Language models on Tessella's kernels. Loading one needs the `llm` extra."""

from tessella.llm._checkpoints import load_gpt2, load_tokenizer
from tessella.llm._gpt2 import GPT2

__all__ = ["GPT2", "load_gpt2", "load_tokenizer"]
