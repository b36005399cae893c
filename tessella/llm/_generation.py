"""What a checkpoint asks of generation: the settings that are followed, and those refused."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tessella._frozen import Frozen
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.frontends.hub._checkpoint import Checkpoint, UnreachableError, read_json
from tessella.llm.architectures._description import Architecture
from tessella.llm.architectures._reading import cache_windows
from tessella.llm.architectures._settings import ConfigValues

_FILE = "generation_config.json"
_REFUSED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("token_healing", "is_assistant", "force_bos_token_to_be_generated"), False),
    **dict.fromkeys(("watermarking_config", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers"), None),
    **dict.fromkeys(("stop_strings", "max_time", "assistant_ensemble_weight"), None),
}
"""Each changes Transformers' tokens, unless it has this value."""
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_OTHER_STEPS = dict.fromkeys(
    ("prefill_chunk_size", "prompt_lookup_num_tokens", "assistant_early_exit")
)
"""With these, Transformers does not read the whole prompt and then one token at a time."""

Ids = tuple[int, ...]


class Refusal(NamedTuple):
    message: str
    harmless_length: int = 0
    """A request of at most so many positions is not affected."""
    spares_greedy: bool = False


class Generation(Frozen, kw_only=True):
    """The fields that Transformers' `GenerationConfig` has too mean what they do there."""

    stop_tokens: Ids = ()
    sequence_bias: tuple[tuple[Ids, float], ...] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[Ids, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: Ids = ()
    forced_eos_token_id: Ids = ()
    suppress_tokens: Ids = ()
    begin_suppress_tokens: Ids = ()
    min_p: float = 0.0
    refusals: tuple[Refusal, ...] = ()
    """They wait until a token is asked for, since the model's logits are right all the same."""

    def check(self, positions: int, *, is_greedy: bool) -> None:
        """Raises if a request that takes so many positions would not get Transformers' tokens."""
        for refusal in self.refusals:
            if positions > refusal.harmless_length and not (is_greedy and refusal.spares_greedy):
                raise UnsupportedError(refusal.message)


def read_generation(checkpoint: Checkpoint, shapes: Architecture) -> Generation:
    """As in Transformers, config.json counts only if there is no generation_config.json."""
    try:
        path = checkpoint.find(_FILE)
    except UnreachableError as error:
        message = f"{error}. That file decides the tokens, so to generate, load the model again"
        warnings.warn(message, stacklevel=4)
        return Generation(refusals=(Refusal(message),))
    if path:
        filename, given = _FILE, read_json(path)
    else:
        text_config = ConfigValues(checkpoint.config, checkpoint.name).get("text_config", dict, {})
        outer = {key: value for key, value in checkpoint.config.items() if value is not None}
        filename, given = "config.json", text_config | outer
    try:
        followed = _followed(ConfigValues(given, f"{checkpoint.name}, in {filename},"), shapes)
    except _ArgumentError as error:
        return Generation(refusals=(Refusal(str(error)),))
    ends = given.get("eos_token_id")
    stops = tuple(i for i in (ends if isinstance(ends, list) else [ends]) if type(i) is int)
    refusals = tuple(_refusals(checkpoint, filename, given, shapes))
    return Generation(stop_tokens=stops, refusals=refusals, **followed)


def _followed(settings: ConfigValues, shapes: Architecture) -> dict[str, Any]:
    def ids(key: str, value: Any) -> Ids:
        is_list = isinstance(value, list) and value
        if not is_list or not all(type(i) is int and 0 <= i < shapes.vocabulary for i in value):
            raise settings.wrong(key, f"Transformers' form, with ids below {shapes.vocabulary}")
        return tuple(value)

    def biased(pair: Any) -> tuple[Ids, float]:
        match pair:
            case [sequence, float(bias) | int(bias)] if bias == -math.inf or abs(bias) < 2**127:
                return ids("sequence_bias", sequence), float(bias)
        raise settings.wrong("sequence_bias", "pairs of a list of ids and a number")

    def forced(key: str) -> Ids:
        value = settings.get(key, object, [])
        return () if value == [] else ids(key, value if isinstance(value, list) else [value])

    def suppressed(key: str) -> Ids:
        """Transformers passes over what is no token."""
        listed = settings.get(key, list, [])
        return tuple(i for i in listed if type(i) is int and 0 <= i < shapes.vocabulary)

    if (min_p := settings.get("min_p", float, 0)) > 1:
        raise settings.wrong("min_p", "at most 1")
    biases = dict(map(biased, settings.get("sequence_bias", list, [])))  # the last of two wins
    bad_words = settings.get("bad_words_ids", list, [])
    return {
        "sequence_bias": tuple(biases.items()),
        "repetition_penalty": settings.positive("repetition_penalty", 1),
        "no_repeat_ngram_size": settings.get("no_repeat_ngram_size", int, 0),
        "bad_words_ids": tuple(ids("bad_words_ids", word) for word in bad_words),
        "min_length": 0 if "min_new_tokens" in settings else settings.get("min_length", int, 0),
        "min_new_tokens": settings.get("min_new_tokens", int, 0),
        "min_p": min_p,
        **{key: forced(key) for key in ("forced_bos_token_id", "forced_eos_token_id")},
        **{key: suppressed(key) for key in ("suppress_tokens", "begin_suppress_tokens")},
    }


def _refusals(
    checkpoint: Checkpoint, filename: str, given: Mapping[str, Any], shapes: Architecture
) -> Iterator[Refusal]:
    def message(asked: Mapping[str, Any], filename: str, other_fix: str = "") -> str:
        listed = ", ".join(f"{key}={value!r:.40}" for key, value in asked.items())
        fix = f"remove that from its {filename}"
        if checkpoint.is_on_hub:
            fix += f", in a folder from `hf download {checkpoint.name} --local-dir FOLDER`"
        return (
            f"{checkpoint.name} has {listed}, which changes Transformers' tokens and which "
            f"Tessella does not follow; {other_fix}{fix}"
        )

    def in_use(idle: Mapping[str, Any]) -> dict[str, Any]:
        return {key: given[key] for key in idle if given.get(key) not in (None, [], idle[key])}

    def past(length: int, asked: Mapping[str, Any], filename: str) -> Refusal:
        shorter = f"keep the prompt and the new tokens within {length + 1}, or "
        return Refusal(message(asked, filename, shorter), harmless_length=length)

    asked = in_use(_REFUSED)
    if given.get("cache_implementation") == "quantized":
        asked["cache_implementation"] = "quantized"
    if asked:
        yield Refusal(message(asked, filename))
    if asked := in_use(_REFUSED_IN_SAMPLING):
        yield Refusal(message(asked, filename, "generate greedily, or "), spares_greedy=True)
    if given.get("use_cache") is not False:
        for key, window in cache_windows(checkpoint, shapes).items():
            yield past(window, {key: window}, "config.json")
    # Where a RoPE follows the sequence's length, it matters when each key is turned.
    for rope in (rope for rope in shapes.ropes if rope.short):
        # Without a cache, LongRoPE's keys are those that a Generator's second prefill gives.
        if asked := in_use(_OTHER_STEPS | ({"use_cache": True} if rope.growth else {})):
            yield past(rope.short, asked, filename)
