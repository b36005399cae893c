"""Requests that come and go: gives each its blocks, and batches those that are running."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tessella._integers import ceil_div
from tessella.errors import _ArgumentError
from tessella.llm._configs import check_exactly, check_positive
from tessella.llm._errors import CacheFullError, TraceCoverageError
from tessella.llm.serving._executor import Executor
from tessella.llm.serving._locking import exclusive
from tessella.llm.serving._logit_rules import RequestSampling, adjust
from tessella.llm.serving._programs import compile_sampler
from tessella.llm.serving._sampling import (
    Sampling,
    checked_sampling,
    is_greedy,
    settings_of,
    variant_for,
)

_GREEDY = Sampling()


@dataclasses.dataclass(eq=False)
class Request:
    """From `Generator.submit`."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    tokens: list[int] = dataclasses.field(default_factory=list)
    """The new ids so far. The last may be one of the model's stop tokens."""
    finish_reason: str | None = None
    """`stop`, `length`, `cancelled`, or `error` if its logits were not finite."""


class Generator:
    """Allocates an executor's cache, in full unless its size is set, and warms it up.

    It is the cache's only owner, so an executor takes one `Generator`. A request gets all the
    blocks that it may need at the start, so it never runs out.
    """

    def __init__(self, executor: Executor, *, progress: bool = False) -> None:
        check_exactly("executor", executor, Executor)
        if executor._state == "unresolved":
            executor.configure_kv_cache(executor._config.paged_kv_cache.max_num_blocks)
        # A cache that is bound already has another owner, so this refuses it.
        self._executor, self._cache = executor, executor.allocate_kv_cache()
        executor.warmup(progress=progress)
        self._lock = executor._lock
        self._free = list(range(executor._blocks))
        self._running: dict[Request, list[int]] = {}
        on_host = () if executor._config.device_sampling_enabled else ("argmax", "top_k")
        # Past its original length LongRoPE turns every key anew, so a request is prefilled again.
        ropes = executor._deployment.shapes.ropes
        self._restarts = {rope.short + 1 for rope in ropes if rope.long_frequencies}
        self._host_samplers = {each: compile_sampler(executor._model, each, 1) for each in on_host}

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def generate(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling = _GREEDY
    ) -> list[list[int]]:
        """Each prompt's new ids. Prompts wait their turn if the cache or the batch is full."""
        requests = [self._request(prompt, max_tokens, sampling) for prompt in prompts]
        try:
            for request in requests:
                while self._admit_unless_short(request):
                    self.step()
            while any(request in self._running for request in requests):
                self.step()
        finally:
            for request in requests:
                self.cancel(request)
        for request in requests:
            check_finite(request)
        return [request.tokens for request in requests]

    def submit(
        self, prompt: Sequence[int], max_tokens: int, sampling: Sampling = _GREEDY
    ) -> Request:
        """Starts a request, or raises `CacheFullError`. `step` then advances it."""
        request = self._request(prompt, max_tokens, sampling)
        if shortage := self._admit_unless_short(request):
            raise CacheFullError(f"{shortage}; submit it again once a request has finished")
        return request

    @exclusive
    def step(self) -> bool:
        """Prefills the new requests, or else decodes a token of each. True if any is unfinished."""
        if new := [request for request in self._running if self._needs_prefill(request)]:
            try:
                self._advance(new)
            except TraceCoverageError:  # of their batch: each alone was checked when it came
                for request in new:
                    self._advance([request])
        elif self._running:
            self._advance(list(self._running))
        return bool(self._running)

    @exclusive
    def cancel(self, request: Request) -> None:
        """Frees its blocks, unless it has finished."""
        self._finish(request, "cancelled")

    def _needs_prefill(self, request: Request) -> bool:
        return not request.tokens or _length(request) in self._restarts

    def _advance(self, requests: list[Request]) -> None:
        executor, table = self._executor, [self._running[request] for request in requests]
        sampling = self._on_device([_sampling_of(request) for request in requests])
        if not self._needs_prefill(requests[0]):
            tokens = [request.tokens[-1] for request in requests]
            positions = [_length(request) - 1 for request in requests]
            results = executor.decode(tokens, positions, table, self._cache, sampling=sampling)
        else:
            prompts = [request.prompt + request.tokens for request in requests]
            results = executor.prefill(prompts, table, self._cache, sampling=sampling)
        for request, result in zip(requests, results, strict=True):
            token = int(result) if sampling else self._sample_on_host(request, result)
            if token < 0:
                self._finish(request, "error")
                continue
            request.tokens.append(token)
            if token in executor._generation.stop_tokens:
                self._finish(request, "stop")
            elif len(request.tokens) == request.max_tokens:
                self._finish(request, "length")

    def _sample_on_host(self, request: Request, logits: np.ndarray) -> int:
        padding = self._executor._model._weights["head"].shape[-1] - len(logits)
        scores, rules = np.pad(logits, (0, padding)), self._executor._generation
        adjust(rules, scores, np.array(request.prompt + request.tokens), _sampling_of(request))
        inputs = scores[None], np.array([_length(request)], np.int32)
        sampler = self._host_samplers[variant_for([request.sampling])]
        return int(np.asarray(sampler(*inputs, settings_of([request.sampling], 1, rules.min_p)))[0])

    def _on_device(self, sampling: list[Sampling]) -> list[Sampling] | None:
        return None if self._host_samplers else sampling

    def _request(self, prompt: Sequence[int], max_tokens: int, sampling: Sampling) -> Request:
        """Refuses whatever could never run, so that no later step fails for it."""
        executor = self._executor
        check_positive("max_tokens", max_tokens)
        ids = executor._checked_prompt(prompt).tolist()
        request = Request(ids, max_tokens, checked_sampling(sampling))
        check_length(len(ids), max_tokens, executor._longest)
        executor._generation.check(len(ids) + max_tokens - 1, is_greedy=is_greedy(sampling))
        if (needed := self._blocks_for(request)) > executor._blocks:
            raise CacheFullError(
                f"the request needs {needed} blocks, and the whole cache has {executor._blocks}; "
                "shorten it, or raise num_blocks"
            )
        executor._require("run", "bound")
        for length in (len(ids), *(n for n in self._restarts if 0 < n - len(ids) < max_tokens)):
            executor._waves([length], [0], self._on_device([sampling]))
        executor._decode_key(self._on_device([sampling]))
        return request

    def _blocks_for(self, request: Request) -> int:
        """The last token is never fed back."""
        return ceil_div(len(request.prompt) + request.max_tokens - 1, self._executor._block_size)

    @exclusive
    def _admit_unless_short(self, request: Request) -> str:
        """Returns what is short, if anything."""
        if (needed := self._blocks_for(request)) > len(self._free):
            return (
                f"the KV cache is full: the request needs {needed} blocks of {len(self._free)} free"
            )
        if len(self._running) == self._executor._slots:
            return f"the batch is full, at {len(self._running)} requests"
        self._running[request] = [self._free.pop() for _ in range(needed)]
        return ""

    def _finish(self, request: Request, reason: str) -> None:
        if request in self._running:
            self._free += self._running.pop(request)
            request.finish_reason = reason


def check_length(prompt: int, max_tokens: int, longest: int) -> None:
    if not prompt:
        raise _ArgumentError("the prompt has no tokens; give some text")
    if prompt + max_tokens - 1 > longest:
        raise _ArgumentError(
            f"a prompt of {prompt} tokens, with {max_tokens} more, is too long for {longest} "
            "positions; shorten it, or ask for fewer tokens"
        )


def check_finite(request: Request) -> None:
    if request.finish_reason == "error":
        raise _ArgumentError(
            f"the logits after {_length(request)} tokens are not finite; check the weights and "
            "that the checkpoint does not ban every token, or use wider formats"
        )


def _sampling_of(request: Request) -> Sampling:
    chosen = {
        field.name: getattr(request.sampling, field.name) for field in dataclasses.fields(Sampling)
    }
    return RequestSampling(
        **chosen, prompt_length=len(request.prompt), max_tokens=request.max_tokens
    )


def _length(request: Request) -> int:
    return len(request.prompt) + len(request.tokens)
