"""A setting that would change Transformers' tokens is followed, or refused when generating."""

import json

import numpy as np
import pytest
import transformers

import tessella as ts
from tessella import llm
from tessella.llm import _generation

from support import DATA, error_line, run_json
from tiny_models import (
    CONFIGS,
    GENERATION_PROMPTS,
    GENERATIONS,
    LETTERS,
    RESTARTED,
    SAMPLED,
    SAMPLED_SETTINGS,
    TOKENS,
    VOCABULARY,
    save_generating_model,
    save_tokenizer,
)

pytestmark = pytest.mark.unoptimised

WANTED = json.loads((DATA / "transformers_generation.json").read_text())
ON_DEVICE = pytest.mark.parametrize("on_device", [True, False])


@pytest.fixture
def executor_of(tmp_path):
    def make(*checkpoint, on_device=True):
        model = llm.load_model(save_generating_model(tmp_path, *checkpoint))
        cache = llm.PagedKVCacheConfig(8, 24, "float32", num_blocks=24)
        warmup = llm.WarmupConfig((128,), (1,))
        config = llm.Llama3ExecutorConfig(llm.TraceConfig("none"), warmup, cache, on_device)
        return llm.Executor(model, config, max_batch_size=4, max_prefill_batch_size=1)

    return make


@ON_DEVICE
@pytest.mark.parametrize("case", GENERATIONS)
def test_greedy_tokens_are_transformers_own(executor_of, case, on_device):
    generator = llm.Generator(executor_of(*GENERATIONS[case], on_device=on_device))
    # The second time, the blocks hold the tokens of other requests.
    assert generator.generate(GENERATION_PROMPTS, 12) == WANTED[case]
    assert generator.generate(GENERATION_PROMPTS[::-1], 12) == WANTED[case][::-1]


@pytest.mark.extended
def test_a_second_prefill_does_not_move_the_prompts_end(executor_of):
    generator = llm.Generator(executor_of(RESTARTED, {}, "phi3"))
    assert generator.generate([TOKENS[:9]], 12) == [WANTED["restarted"]]


@ON_DEVICE
def test_draws_have_transformers_shares(executor_of, on_device):
    generator = llm.Generator(executor_of(SAMPLED_SETTINGS, on_device=on_device))
    samplings = (llm.Sampling(**SAMPLED, seed=seed) for seed in range(150))
    tokens = [generator.generate([TOKENS], 1, each)[0][0] for each in samplings]
    shares = np.bincount(tokens, minlength=VOCABULARY) / len(tokens)
    np.testing.assert_array_equal(shares > 0, np.array(WANTED["shares"]) > 0)
    np.testing.assert_allclose(shares, WANTED["shares"], atol=0.08)


def test_an_executor_alone_applies_the_penalty_to_tokens_and_not_to_logits(executor_of):
    executor, prompt = executor_of(*GENERATIONS["penalty"]), TOKENS[:9]
    cache, table, greedy = executor.allocate_kv_cache(), [[5, 2, 7]], [llm.Sampling()]
    logits = executor.prefill([prompt], table, cache)
    tokens = executor.prefill([prompt], table, cache, cached=[8], sampling=greedy).tolist()
    for position in range(9, 20):
        tokens += executor.decode(tokens[-1:], [position], table, cache, sampling=greedy).tolist()
    assert tokens == WANTED["penalty"][0] != WANTED["idle"][0]
    plain = executor_of({})
    np.testing.assert_array_equal(plain.prefill([prompt], table, plain.allocate_kv_cache()), logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"min_new_tokens": 2}, "use a Generator"), ({"num_beams": 2}, "beams")],
)
def test_an_executor_alone_refuses_a_token_and_gives_logits(executor_of, settings, message):
    executor = executor_of(settings)
    call = [TOKENS[:3]], [[0]], executor.allocate_kv_cache()
    with pytest.raises(ts.UnsupportedError, match=message):
        executor.prefill(*call, sampling=[llm.Sampling()])
    assert np.isfinite(executor.prefill(*call)).all()


@pytest.mark.extended
def test_the_command_applies_the_penalty(capsys, tmp_path):
    save_tokenizer(save_generating_model(tmp_path, *GENERATIONS["penalty"]))
    prompt = "".join(LETTERS[i] for i in TOKENS[:9])
    result = run_json(capsys, "generate", str(tmp_path), "--prompt", prompt, "--max-tokens", "12")
    assert result["tokens"] == WANTED["penalty"][0]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("watermarking_config", {"bias": 2.0}), ("watermarking_config", {}), ("num_beams", 4)),
        *(("guidance_scale", 1.5), ("penalty_alpha", 0.6), ("dola_layers", "low")),
        *(("encoder_repetition_penalty", 1.2), ("encoder_no_repeat_ngram_size", 2)),
        *(("exponential_decay_length_penalty", [2, 1.5]), ("stop_strings", "a")),
        *(("token_healing", True), ("force_words_ids", [[1]]), ("max_time", 0.1)),
        ("cache_implementation", "quantized"),
        *(("repetition_penalty", 0), ("repetition_penalty", "1.1"), ("min_p", 2)),
        *(("bad_words_ids", [3]), ("bad_words_ids", [[45]]), ("sequence_bias", [[[1], None]])),
        *(("forced_eos_token_id", -1), ("no_repeat_ngram_size", 1.5), ("suppress_tokens", 3)),
    ],
)
def test_what_is_not_followed_loads_and_is_refused(tmp_path, capsys, key, value):
    for filename, checkpoint in {
        "config.json": (None, {key: value}),
        "generation_config.json": ({key: value},),
    }.items():
        llm.load_model(save_tokenizer(save_generating_model(tmp_path, *checkpoint)))
        line = error_line(capsys, "generate", str(tmp_path), "--prompt", "a")
        assert f" {key}=" in line and f" {filename}" in line


def test_a_refusal_leaves_a_generator_to_other_requests(executor_of):
    generator = llm.Generator(executor_of({"typical_p": 0.2}, {"sliding_window": 20}))
    with pytest.raises(ts.UnsupportedError, match=r"typical_p=0\.2.*generate greedily"):
        generator.submit(TOKENS[:9], 12, llm.Sampling(temperature=1))
    with pytest.raises(ts.UnsupportedError, match=r"sliding_window=20.*within 21, .* config\.json"):
        generator.submit(TOKENS[:9], 13)
    assert generator.generate([TOKENS[:9]], 12) == WANTED["idle"][:1]


@pytest.mark.parametrize(
    ("name", "generation", "settings", "key"),
    [
        ("gpt2", None, {"sliding_window": 16}, "sliding_window"),
        ("llama", None, {"sliding_window": 16, "use_sliding_window": False}, "sliding_window"),
        ("mixtral", None, {"attention_chunk_size": 16}, "attention_chunk_size"),
        ("dynamic", {"use_cache": False}, {}, "use_cache"),
        ("dynamic", {"prompt_lookup_num_tokens": 3}, {}, "prompt_lookup_num_tokens"),
        ("phi3", {"prefill_chunk_size": 4}, {"original_max_position_embeddings": 16}, "prefill"),
        ("phi3", {"use_cache": False}, {"attention_chunk_size": 16}, None),
        ("mistral", None, {"attention_chunk_size": 16}, None),
        ("qwen2", None, {"attention_chunk_size": 16, "use_sliding_window": False}, None),
    ],
)
def test_keys_that_matter_past_a_length(tmp_path, name, generation, settings, key):
    rules = llm.load_model(save_generating_model(tmp_path, generation, settings, name))._generation
    rules.check(16, is_greedy=True)
    if key is None:
        assert not rules.refusals
    else:
        with pytest.raises(ts.UnsupportedError, match=key):
            rules.check(17, is_greedy=True)


def test_a_text_config_has_the_settings_that_the_outer_one_lacks(tmp_path):
    inner = CONFIGS["gemma3"]["text_config"] | {"repetition_penalty": 1.5, "eos_token_id": 1}
    settings = {"text_config": inner, "eos_token_id": 2, "repetition_penalty": None}
    rules = llm.load_model(save_generating_model(tmp_path, None, settings, "gemma3"))._generation
    assert (rules.repetition_penalty, rules.stop_tokens) == (1.5, (2,))


def test_each_setting_of_transformers_has_been_considered():
    """A new release of Transformers may add one that has to be followed or refused."""
    handled = {*vars(_generation.Generation()), "eos_token_id", "use_cache", "cache_implementation"}
    handled |= {*_generation._REFUSED, *_generation._REFUSED_IN_SAMPLING, *_generation._OTHER_STEPS}
    the_callers = "do_sample temperature top_k top_p max_length max_new_tokens num_return_sequences"
    for_beams = "early_stopping length_penalty num_beam_groups diversity_penalty low_memory"
    for_drafts = """use_mtp speculation_type num_assistant_tokens num_assistant_tokens_schedule
        assistant_confidence_threshold assistant_lookbehind target_lookbehind
        max_matching_ngram_size"""
    harmless = """renormalize_logits remove_invalid_values cache_config max_cache_len
        compile_config disable_compile continuous_batching_config pad_token_id bos_token_id
        decoder_start_token_id return_dict_in_generate transformers_version"""
    handled |= {*f"{the_callers} {for_beams} {for_drafts} {harmless}".split()}
    keys = vars(transformers.GenerationConfig())
    assert not {key for key in keys if not key.startswith(("_", "output_"))} - handled
