"""Applies a checkpoint's penalties and bans to one request's logits, in Transformers' order."""

import dataclasses

import numpy as np

from tessella.errors import UnsupportedError
from tessella.llm._generation import Generation, Ids
from tessella.llm.serving._sampling import Sampling

_NEED_A_REQUEST = ("min_new_tokens", "begin_suppress_tokens", "forced_eos_token_id")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestSampling(Sampling):
    """A `Generator` adds what an executor cannot know: where the new tokens start and end."""

    prompt_length: int
    max_tokens: int


def check_applicable(rules: Generation, sampling: Sampling) -> None:
    needy = [key for key in _NEED_A_REQUEST if getattr(rules, key)]
    if needy and not isinstance(sampling, RequestSampling):
        raise UnsupportedError(
            f"the model has {', '.join(needy)}, and an Executor does not know where a request "
            "starts or ends; use a Generator, or take the logits"
        )


def adjust(rules: Generation, scores: np.ndarray, ids: np.ndarray, sampling: Sampling) -> None:
    """Turns the logits after `ids`, in place, into the scores that the next token is picked by."""
    for sequence, bias in rules.sequence_bias:
        if _ends_with(ids, sequence[:-1]):
            scores[sequence[-1]] += bias
    if rules.repetition_penalty != 1:
        penalty, seen = np.float32(rules.repetition_penalty), scores[ids]
        scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
    banned = _banned_before_forcing(rules, ids, sampling)
    scores[[i for i in banned if 0 <= i < len(scores)]] = -np.inf  # a stop token may be no token
    forced = rules.forced_bos_token_id if len(ids) == 1 else ()
    suppressed = rules.suppress_tokens
    if isinstance(sampling, RequestSampling):
        if len(ids) == sampling.prompt_length + sampling.max_tokens - 1:
            forced = rules.forced_eos_token_id or forced
        if len(ids) == max(sampling.prompt_length, 2 if rules.forced_bos_token_id else 1):
            suppressed += rules.begin_suppress_tokens
    if forced:
        scores[:] = -np.inf
        scores[list(forced)] = 0
    scores[list(suppressed)] = -np.inf


def _banned_before_forcing(rules: Generation, ids: np.ndarray, sampling: Sampling) -> list[int]:
    banned = []
    if 0 < (size := rules.no_repeat_ngram_size) <= len(ids):
        ngrams = np.lib.stride_tricks.sliding_window_view(ids, size)
        banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1].tolist()
    for *start, last in rules.bad_words_ids:
        # A stop token alone is no bad word.
        if _ends_with(ids, tuple(start)) and (start or last not in rules.stop_tokens):
            banned.append(last)
    shortest = rules.min_length
    if isinstance(sampling, RequestSampling):
        shortest = max(shortest, sampling.prompt_length + rules.min_new_tokens)
    if len(ids) < shortest:
        banned += rules.stop_tokens
    return banned


def _ends_with(ids: np.ndarray, tail: Ids) -> bool:
    return not tail or tuple(ids[-len(tail) :]) == tail
