import collections
import json

import jax.numpy as jnp
import pytest

import tessella as ts
from tessella import llm
from tessella.cli import main
from tessella.llm.pricing._deployment import Deployment, system_of
from tessella.llm.pricing._launches import Step

from support import error_line, require_model, run_json
from tiny_models import save_model

pytestmark = pytest.mark.unoptimised

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.extended
def test_smollm_continues_as_transformers_does(capsys):
    require_model(SMOL)
    prompt = "The three primary colours of light are"
    result = run_json(capsys, "generate", SMOL, "--prompt", prompt, "--max-tokens", "12")
    assert result["prompt_tokens"] == [504, 1296, 3003, 14797, 282, 1420, 359]
    assert result["tokens"] == [2382, 28, 10245, 28, 284, 5724, 30, 1216, 4683, 359, 260, 768]
    assert result["text"] == " red, orange, and yellow. These colors are the most"
    same = llm.estimate(SMOL, batch=1, context=18, formats="float32", device_sampling=True)
    assert result["ttft_ms"] == same.ttft_ms
    assert result["tokens_per_second_per_user"] == pytest.approx(same.tokens_per_second_per_user)


@pytest.mark.extended
def test_chat_streams_until_the_stop_token(capsys):
    require_model(SMOL)
    assert main(["generate", SMOL, "--chat", "--prompt", "What is the capital of France?"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("The capital of France is Paris.\n\nsimulated on p150")
    assert "mlp matmuls" in out and "warming up" in err


@pytest.mark.parametrize(  # tt-metal's models/README.md, November 2025
    ("model", "rates"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", {"n150": 26, "p150": 33.1}),
        ("llama_3.2_1b", {"n150": 80.5}),
    ],
)
def test_decode_rates_are_near_silicon(capsys, model, rates):
    results = run_json(capsys, "estimate", model, "--device", ",".join(rates))
    found = {each["device"]: each["tokens_per_second_per_user"] for each in results}
    assert found == pytest.approx(rates, rel=0.2)
    assert all(each["fits"] and each["ttft_ms"] > 0 for each in results)


def test_planned_readers_apply_where_planning_says():
    p150, p100 = (llm.estimate("llama-3.1-8b", device) for device in ("p150", "p100"))
    assert p150.tokens_per_second_with_planned_readers > 1.15 * p150.tokens_per_second_per_user
    assert p100.tokens_per_second_with_planned_readers == p100.tokens_per_second_per_user


def test_no_step_beats_reading_its_weights_and_its_cache():
    found = llm.estimate("llama-3.1-8b", "p150", batch=32, context=4096, dram_readers=3)
    read = found.memory_bytes["weights"] - 128256 * 4096 * 2 + found.memory_bytes["kv_cache"]
    assert found.memory_bytes["kv_cache"] == 32 * 4096 * 32 * 2 * 1024 * 17 // 16
    assert 0.4 < found.tokens_per_second_per_user * read / 512e9 < 1


def test_a_model_that_does_not_fit_has_no_times(capsys):
    small, large = run_json(capsys, "estimate", "llama-3.1-70b", "--device", "n150,galaxy")
    assert (small["fits"], small["ttft_ms"], small["tokens_per_second_per_user"]) == (0, None, None)
    assert large["fits"] and large["chips"] == 32 and large["decode_cycles"]["collectives"] > 0


@pytest.mark.parametrize("name", ["biased", "gpt2"])
@pytest.mark.both_jax
def test_the_launches_are_the_models_matmuls_and_norms(tmp_path, name):
    model = llm.load_model(save_model(tmp_path, name))
    step = Step(Deployment(model._architecture, model._formats, system_of("p150"), ""), 1, 7, 7)
    launched = [request for _, request in (*step.layers(), *step.head())]
    traced = ts.profile(ts.offload(llm.Model.__call__))(model, jnp.arange(7)).ops

    def counted(ops):
        weighty = (op for op in ops if "norm" in op.name or op.name == "matmul")
        sizes = ((op.name, op.shape[-2:]) for op in weighty)
        return collections.Counter(e for e in sizes if e[0] != "matmul" or min(e[1]) >= 32)

    assert counted(launched) == counted(traced)
    assert counted(launched).total() > 12


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--device n150,,p150", "unknown device"),
        ("--device p100x2", "cannot be joined"),
        ("--batch 0", "batch"),
        ("--context 200000", "too long"),
        ("--formats int4", "int4"),
        ("--formats ff3=bfloat16", "ff3"),
        ("--formats vendor --device bow", "bow has no bfloat8_b"),
        ("--dram-readers 2 --device n150", "Blackhole"),
    ],
)
def test_bad_estimates(capsys, words, message):
    assert message in error_line(capsys, "estimate", "llama-3.2-1b", *words.split())


def test_generate_refuses_in_one_line(capsys, tmp_path):
    def refusal(*words):
        return error_line(capsys, "generate", str(tmp_path), "--prompt", "a a a", *words)

    assert "no config.json" in refusal()
    save_model(tmp_path, intermediate_size=2**24, num_hidden_layers=9)
    assert "does not fit on n150" in refusal("--device", "n150")
    save_model(tmp_path)
    assert "no tokenizer.json" in refusal()
    model = {"type": "BPE", "vocab": {"a": 0, " ": 1}, "merges": []}
    text = json.dumps({"version": "1.0", "added_tokens": [], "model": model})
    (tmp_path / "tokenizer.json").write_text(text[:-5])
    assert "cannot read" in refusal()
    (tmp_path / "tokenizer.json").write_text(text)
    assert "too long" in refusal("--max-tokens", "5000")
    assert "no chat template" in refusal("--chat")


def test_one_users_cache_is_not_split_over_a_meshs_columns():
    one, three = (llm.estimate("llama-3.2-1b", device, batch=1) for device in ("p150", "p150x3"))
    assert three.memory_bytes["kv_cache"] == one.memory_bytes["kv_cache"]


def test_saved_truncation_is_ignored_and_templates_have_transformers_names(tmp_path):
    letters = {letter: i for i, letter in enumerate('ab<"é')}
    model = {"type": "BPE", "vocab": letters, "merges": []}
    cut = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    saved = {"version": "1.0", "added_tokens": [], "model": model, "truncation": cut}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    (tmp_path / "chat_template.jinja").write_text(
        "{% if tools is not none %}a{% endif %}{% generation %}b{% endgeneration %}"
        "{{ messages[0].content | tojson }}"
    )
    tokenizer = llm.load_tokenizer(tmp_path)
    assert tokenizer.encode("abab") == [0, 1, 0, 1]
    assert tokenizer.encode_chat([{"role": "user", "content": "<é"}]) == [1, 3, 2, 4, 3]
