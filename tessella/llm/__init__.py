"""Language models on Tessella's kernels. Loading one needs the `llm` extra."""

from tessella.llm._checkpoints import load_model, load_tokenizer
from tessella.llm._configs import (
    Llama3ExecutorConfig,
    PagedKVCacheConfig,
    PageTableLayout,
    TraceConfig,
    WarmupConfig,
)
from tessella.llm._errors import CacheFullError, TraceCoverageError
from tessella.llm._gpt2 import GPT2, load_gpt2
from tessella.llm._model import Model
from tessella.llm.pricing._estimate import Estimate, estimate
from tessella.llm.serving._executor import Executor
from tessella.llm.serving._generator import Generator, Request
from tessella.llm.serving._sampling import Sampling

__all__ = [
    "GPT2",
    "CacheFullError",
    "Estimate",
    "Executor",
    "Generator",
    "Llama3ExecutorConfig",
    "Model",
    "PageTableLayout",
    "PagedKVCacheConfig",
    "Request",
    "Sampling",
    "TraceConfig",
    "TraceCoverageError",
    "WarmupConfig",
    "estimate",
    "load_gpt2",
    "load_model",
    "load_tokenizer",
]
