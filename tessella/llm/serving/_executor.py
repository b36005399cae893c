"""Runs prefill and decode over a paged cache, and counts their cycles."""

import collections
import dataclasses
import threading
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

import tessella as ts
from tessella._integers import checked_integer, checked_items
from tessella.chips._description import DeviceLike
from tessella.chips._formats import format_name
from tessella.chips._systems import system_of
from tessella.core._arguments import checked_choice
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.llm import _configs
from tessella.llm._configs import Llama3ExecutorConfig, PageTableLayout
from tessella.llm._errors import _OrderError
from tessella.llm._generation import Generation
from tessella.llm._model import Model, checked_tokens
from tessella.llm._prefill_plan import CHUNK_UNIT, Wave, chunk_length, plan_prefill
from tessella.llm._step import POOL_SPEC, step_inputs
from tessella.llm.port._deployment import Deployment
from tessella.llm.pricing._cycles import Cycles, StepRun
from tessella.llm.pricing._estimate import MOST_SLOTS
from tessella.llm.serving import _programs
from tessella.llm.serving._kv_cache import KVCache, live_entries
from tessella.llm.serving._locking import exclusive
from tessella.llm.serving._logit_rules import adjust, check_applicable
from tessella.llm.serving._sampling import (
    Sampling,
    checked_sampling,
    is_greedy,
    settings_of,
    variant_for,
)
from tessella.llm.serving._traces import Key, Traces, warmup_keys


class Executor:
    """One model on one system. The caller owns the page tables, or leaves them to a `Generator`.

    `prefill` and `decode` take page tables, with cached prefixes. First call `configure_kv_cache`
    unless `num_blocks` is set, then `allocate_kv_cache` and `warmup`. At last call `release`.

    Args:
        device: a card, several as in `p150x4`, or a system such as `t3k`.
        max_batch_size: decode's slots, at most 32.
        max_sequence_length: by default, the model's.
        mesh: JAX devices, one for each chip, to split the weights and the cache over.
        ops: `tessella`, or `tessella.reference`, for the norms' values.
        values: `chip` runs the kernels that are priced, with their arithmetic. With `xla`, only
            the norms have the chip's.
    """

    def __init__(
        self,
        model: Model,
        config: Llama3ExecutorConfig,
        device: DeviceLike = None,
        *,
        max_batch_size: int = MOST_SLOTS,
        max_sequence_length: int | None = None,
        max_prefill_chunk_size: int = CHUNK_UNIT,
        max_prefill_batch_size: int = 8,
        mesh: jax.sharding.Mesh | None = None,
        ops: ModuleType = ts,
        values: str = "xla",
    ) -> None:
        if checked_choice("values", values, ("xla", "chip")) == "chip" and ops is not ts:
            raise _ArgumentError("values='chip' runs Tessella's own kernels; leave out ops")
        _configs.check_exactly("model", model, Model)
        _configs.check_exactly("config", config, Llama3ExecutorConfig)
        shapes, cache, system = model._architecture, config.paged_kv_cache, system_of(device)
        longest = shapes.max_positions if max_sequence_length is None else max_sequence_length
        _check_at_most("max_batch_size", max_batch_size, MOST_SLOTS)
        _check_at_most("max_sequence_length", longest, shapes.max_positions)
        _configs.check_positive("max_prefill_batch_size", max_prefill_batch_size)
        _configs.check_positive("max_prefill_chunk_size", max_prefill_chunk_size)
        if max_prefill_chunk_size % CHUNK_UNIT:
            raise _ArgumentError(
                f"max_prefill_chunk_size is {max_prefill_chunk_size}; "
                f"give a multiple of {CHUNK_UNIT}"
            )
        in_l1 = cache.memory_config == ts.L1_MEMORY_CONFIG
        if not in_l1 and cache.memory_config != ts.DRAM_MEMORY_CONFIG:
            raise UnsupportedError(f"a KV cache cannot be {cache.memory_config}; interleave it")
        if mesh is not None:
            if system.chips not in (1, mesh.size):
                raise _ArgumentError(
                    f"{system.name} has {system.chips} chips and the mesh {mesh.size} devices; "
                    "make them agree, or pass one chip's Device"
                )
            system = system.with_chips(mesh.size)
            model, mesh = _programs.split_over(model, mesh, values)
        formats = dataclasses.replace(model._formats, kv_cache=format_name(cache.dtype))
        self._deployment = Deployment(
            shapes, formats, system, shapes.name, cache_in_l1=in_l1 and bool(system.chip.grid)
        )
        # A step does not depend on how tokens are picked, so that is kept out of jit's key.
        self._model = dataclasses.replace(model, _generation=Generation())
        self._generation, self._config, self._mesh = model._generation, config, mesh
        self._arithmetic = _programs.StepArithmetic.of(self._deployment, values, ops, mesh)
        self._slots, self._longest, self._chunk = max_batch_size, longest, max_prefill_chunk_size
        batches = not config.device_sampling_enabled or (
            config.allow_batched_prefill_with_device_sampling_for_diagnostics
        )
        self._largest_wave = min(max_prefill_batch_size, max_batch_size) if batches else 1
        self._state = "configured" if cache.is_resolved() else "unresolved"
        self._blocks, self._block_size = cache.num_blocks or 0, cache.block_size
        self._cache: KVCache | None = None
        listed = warmup_keys(config, self._slots, self._largest_wave, longest, self._chunk)
        self._traces = Traces(config, listed, self._compile)
        self._lock = threading.RLock()
        self._cycles, self._unpriced = Cycles(), collections.Counter[StepRun]()

    @property
    @exclusive
    def cycles(self) -> Cycles:
        """Of all calls so far, by the part of the model. They are worked out when asked for."""
        for call, count in list(self._unpriced.items()):
            spent = Cycles({part: count * each for part, each in call.cycles().items()})
            self._cycles = self._cycles + spent  # not in place: a caller may hold the earlier count
            del self._unpriced[call]
        return self._cycles

    @cycles.setter
    @exclusive
    def cycles(self, cycles: Cycles) -> None:
        self._cycles, self._unpriced = cycles, collections.Counter()

    @property
    @exclusive
    def seconds(self) -> float:
        """The simulated time of all calls so far."""
        return self.cycles.total() / self._deployment.system.chip.clock_hz

    @property
    def page_table_layout(self) -> PageTableLayout:
        self._require("lay out page tables", "configured", "bound")
        return PageTableLayout.resolve(
            block_size=self._block_size,
            model_max_sequence_length=self._longest,
            physical_num_blocks=self._blocks,
            max_prefill_chunk_size=self._chunk,
        )

    @exclusive
    def configure_kv_cache(self, num_blocks: int) -> None:
        """Gives the capacity that the config left open. It is given once."""
        self._require("set the capacity", "unresolved")
        _configs.check_positive("num_blocks", num_blocks)
        dataclasses.replace(self._config.paged_kv_cache, num_blocks=num_blocks)  # checks it
        self._blocks, self._state = num_blocks, "configured"

    @exclusive
    def allocate_kv_cache(self) -> KVCache:
        """Raises `TileMemoryError` unless the model and the cache fit on the system."""
        self._require("allocate", "configured")
        deployment, blocks, size = self._deployment, self._blocks, self._block_size
        chunk = chunk_length(self._longest, self._chunk)
        deployment.check_fit(deployment.memory(1, blocks * size, chunk))
        sharding = self._mesh and jax.sharding.NamedSharding(self._mesh, POOL_SPEC)
        dtype = deployment.formats.cache_dtype
        self._cache = KVCache(deployment.shapes, blocks, size, dtype, sharding)
        self._state = "bound"
        return self._cache

    @exclusive
    def release(self) -> None:
        """Frees the cache and the programs, for good."""
        for pool in self._cache.pools if self._cache else ():
            pool.delete()
        self._cache, self._traces.compiled, self._state = None, {}, "released"

    @exclusive
    def warmup(self, *, progress: bool = False) -> None:
        """Compiles the config's shapes. They are the only ones that a traced call may have."""
        self._require("warm up", "bound")
        self._traces.warm_up(progress)

    @exclusive
    def prefill(
        self,
        prompts: Sequence[Sequence[int]],
        page_table: Any,
        kv_cache: KVCache,
        *,
        cached: Sequence[int] | None = None,
        sampling: Sequence[Sampling] | None = None,
    ) -> np.ndarray:
        """Each prompt's next logits, or with `sampling` its next token.

        The logits are the model's own. Only a token is subject to the checkpoint's penalties.

        Args:
            page_table: for each prompt, its blocks in order.
            cached: how many tokens of each are in the cache already, in whole blocks. A prompt
                that is all there is skipped, and gives NaN or -1.
        """
        ids = [self._checked_prompt(prompt) for prompt in prompts]
        ends = [len(each) for each in ids]
        starts = [0] * len(ids) if cached is None else _integers("cached", cached, len(ids))
        for start, end in zip(starts, ends, strict=True):
            if start % self._block_size or start > end:
                raise _ArgumentError(
                    f"{start} tokens of {end} cannot be cached; give a multiple of the block size, "
                    f"{self._block_size}, within the prompt"
                )
        blocks = self._checked_call(kv_cache, page_table, starts, ends, sampling)
        self._warn_of_stale_keys(starts, ends)
        waves = self._waves(ends, starts, sampling)
        vocabulary = self._deployment.shapes.vocabulary
        results: np.ndarray = np.full((len(ids), vocabulary), np.nan, np.float32)
        results = results if sampling is None else np.full(len(ids), -1, np.int32)
        for wave, key in waves:
            span = slice(wave.start, wave.start + wave.length)
            rows = [(ids[row][span], wave.start, ends[row], blocks[row]) for row in wave.rows]
            own = sampling and [sampling[row] for row in wave.rows]
            is_last, is_traced = span.stop >= ends[wave.rows[0]], self._traces.is_traced(key)
            spent = StepRun.of_wave(self._deployment, wave, is_last, key.variant, is_traced)
            results[list(wave.rows)] = self._run(key, rows, own, spent)
        return results

    @exclusive
    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        page_table: Any,
        kv_cache: KVCache,
        *,
        sampling: Sequence[Sampling] | None = None,
    ) -> np.ndarray:
        """As `prefill`, for one token of each request, at its position."""
        ids = checked_tokens(tokens, self._deployment.shapes.vocabulary, MOST_SLOTS).ravel()
        starts = _integers("positions", positions, len(ids))
        ends = [start + 1 for start in starts]
        blocks = self._checked_call(kv_cache, page_table, starts, ends, sampling)
        self._warn_of_stale_keys(starts, ends)
        key = self._decode_key(sampling)
        rows = list(zip(ids[:, None], starts, ends, blocks, strict=True))
        return self._run(key, rows, sampling, self._decode_call(key, max(ends)))

    def _warn_of_stale_keys(self, starts: Sequence[int], ends: Sequence[int]) -> None:
        for rope in self._deployment.shapes.ropes:
            spans = zip(starts, ends, strict=True)
            if rope.long_frequencies and any(0 < a <= rope.short < z for a, z in spans):
                warnings.warn(
                    f"a request outgrows LongRoPE's original {rope.short} positions, so the keys "
                    "in its cache have the wrong frequencies; prefill all of it again",
                    stacklevel=4,
                )

    def _run(self, key: Key, rows: Any, sampling: Any, spent: StepRun) -> np.ndarray:
        cache: Any = self._cache
        inputs = self._inputs(key, rows)
        program = self._traces.program(key._replace(variant=None))
        logits, cache.pools = program(self._model, cache.pools, inputs)
        self._unpriced[spent] += 1
        for ids, start, _, blocks in rows:
            cache._record(ids, start, blocks)
        if key.variant is None:
            return np.asarray(logits)[: len(rows), : self._deployment.shapes.vocabulary]
        scores, ends = np.array(logits), inputs[1].ends
        for row, (*_, blocks) in enumerate(rows):
            ids = cache._ids_before(ends[row], blocks)
            adjust(self._generation, scores[row], ids, sampling[row])
        settings = settings_of(sampling, key.rows, self._generation.min_p)
        return np.asarray(self._traces.program(key)(scores, ends, settings))[: len(rows)]

    def _waves(
        self, ends: Sequence[int], starts: Sequence[int], sampling: Sequence[Sampling] | None
    ) -> list[tuple[Wave, Key]]:
        found = []
        for wave in plan_prefill(ends, starts, self._chunk, self._largest_wave):
            variant = None
            if sampling is not None:
                variant = "top_k" if wave.size > 1 else variant_for([sampling[wave.rows[0]]])
            found.append((wave, self._traces.covered(Key(wave.size, wave.length, variant))))
        return found

    def _decode_key(self, sampling: Sequence[Sampling] | None) -> Key:
        variant = None if sampling is None else variant_for(sampling)
        return self._traces.covered(Key(self._slots, 1, variant))

    def _decode_call(self, key: Key, context: int) -> StepRun:
        return StepRun.of_decode(
            self._deployment, key.rows, context, key.variant, self._traces.is_traced(key)
        )

    def _compile(self, key: Key) -> Any:
        if key.variant:
            return _programs.compile_sampler(self._model, key.variant, key.rows)
        cache: Any = self._cache
        arrays = (self._model, cache.pools, self._inputs(key))
        with ts.default_device(self._deployment.system.chip), _programs.within(self._mesh):
            lowered = _programs.last_logits.lower(*arrays, arithmetic=self._arithmetic)
        return lowered.compile()

    def _inputs(self, key: Key, rows: Any = ()) -> Any:
        return step_inputs(key.rows, key.length, self.page_table_layout.decode_width, rows)

    def _checked_prompt(self, prompt: Any) -> np.ndarray:
        if isinstance(prompt, range):
            prompt = checked_items("the prompt", prompt)
        if np.ndim(np.asarray(prompt, object)) != 1 or not len(prompt):
            raise _ArgumentError(f"the prompt is {prompt!r:.60}; give one token id or more")
        return np.asarray(checked_tokens(prompt, self._deployment.shapes.vocabulary, len(prompt)))

    def _checked_call(
        self, cache: Any, table: Any, starts: list[int], ends: list[int], sampling: Any
    ) -> list[list[int]]:
        self._require("run", "bound")
        if cache is not self._cache:
            raise _ArgumentError("kv_cache is not this executor's; pass the one that it allocated")
        if len(ends) > self._slots:
            raise _ArgumentError(f"{len(ends)} requests are too many; give at most {self._slots}")
        if max(ends, default=0) > self._longest:
            raise _ArgumentError(
                f"a sequence of {max(ends)} tokens is too long; give at most {self._longest}"
            )
        if sampling is not None:
            if not self._config.device_sampling_enabled:
                raise _ArgumentError("sampling needs device_sampling_enabled; or take the logits")
            if not isinstance(sampling, Sequence) or len(sampling) != len(ends):
                raise _ArgumentError(f"sampling is {sampling!r}; give a list of {len(ends)}")
            for each, end in zip(sampling, ends, strict=True):
                self._generation.check(end, is_greedy=is_greedy(checked_sampling(each)))
                check_applicable(self._generation, each)
        return live_entries(table, starts, ends, self._blocks, self._block_size)

    def _require(self, action: str, *states: str) -> None:
        if self._state not in states:
            raise _OrderError(
                f"cannot {action} while the KV cache is {self._state}; call configure_kv_cache if "
                "num_blocks is unset, then allocate_kv_cache, each once and before release; a "
                "Generator does both, so it needs a new Executor"
            )


def _check_at_most(name: str, value: int, most: int) -> None:
    _configs.check_positive(name, value)
    if value > most:
        raise _ArgumentError(f"{name} is {value}; give at most {most}")


def _integers(name: str, values: Any, count: int) -> list[int]:
    if np.shape(values) != (count,):
        raise _ArgumentError(f"{name} is {values!r}; give one number for each of {count} requests")
    return [checked_integer(name, value, 0) for value in values]
