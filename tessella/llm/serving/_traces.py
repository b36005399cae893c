"""The registry of compiled programs: what warm-up compiles, and what a traced call may use."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tessella.frontends._extras import extra
from tessella.llm._configs import Llama3ExecutorConfig
from tessella.llm._errors import TraceCoverageError
from tessella.llm._prefill_plan import SHORTEST, chunk_length


class Key(NamedTuple):
    """A program's padded shape. One that has a variant is the sampler after it."""

    rows: int
    length: int
    variant: str | None = None


class Traces:
    def __init__(
        self, config: Llama3ExecutorConfig, listed: list[Key], compile_key: Callable[[Key], Any]
    ) -> None:
        self._trace, self._listed, self._compile = config.trace, listed, compile_key
        self.compiled: dict[Key, Any] = {}

    def warm_up(self, progress: bool) -> None:
        keys: Any = [key for key in self._listed if key not in self.compiled]
        if progress:
            keys = extra("tqdm").tqdm(keys, "warming up", unit="program", leave=False)
        self.compiled |= {key: self._compile(key) for key in keys}

    def is_traced(self, key: Key) -> bool:
        return self._trace.decode_enabled if key.length == 1 else self._trace.prefill_enabled

    def covered(self, key: Key) -> Key:
        if self.is_traced(key) and key not in self.compiled:
            fix = "call warmup() first"
            if key not in self._listed and key.length == 1:
                fix = "set include_decode_top_k in the WarmupConfig"
            elif key not in self._listed:
                fix = f"list it in the WarmupConfig, which has batches at length {SHORTEST} only"
            raise TraceCoverageError(
                f"there is no trace for {key.rows} rows of {key.length} tokens with "
                f"{key.variant or 'logits'}; {fix}"
            )
        return key

    def program(self, key: Key) -> Any:
        if key not in self.compiled:
            self.compiled[key] = self._compile(key)
        return self.compiled[key]


def warmup_keys(
    config: Llama3ExecutorConfig, slots: int, largest_wave: int, longest: int, max_chunk: int
) -> list[Key]:
    """A program also serves a cached prefix, since its first position is an input."""
    warmup, decode = config.warmup, Key(slots, 1)
    listed = warmup.prefill_seq_lens or (
        min(2**power, longest) for power in range(longest.bit_length() + 1)
    )
    prefills = [
        Key(rows, length)
        for length in sorted({chunk_length(each, max_chunk) for each in listed})
        for rows in (warmup.prefill_batch_sizes if length == SHORTEST else (1,))
        if rows <= largest_wave
    ]
    keys = [*prefills, decode]
    if config.device_sampling_enabled:
        greedy = [*(key for key in prefills if key.rows == 1), decode]
        random = [*prefills, *[decode] * warmup.include_decode_top_k]
        keys += [key._replace(variant="argmax") for key in greedy]
        keys += [key._replace(variant="top_k") for key in random]
    return keys
