import json

import jax
import numpy as np
import pytest

from tessella import llm
from tessella.cli import main

from support import error_line, require_model, run_json
from tiny_models import LETTERS, save_model, save_tokenizer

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


def test_chat_stops_at_the_tokenizers_last_token_too(capsys, tmp_path):
    words = "generate", str(save_model(tmp_path)), "--prompt", "abc", "--max-tokens", "4", "--chat"
    save_tokenizer(tmp_path, chat_template="{{ messages[0].content }}")
    first, second, *_ = run_json(capsys, *words)["tokens"]
    save_tokenizer(tmp_path, chat_template="{{ messages[0].content }}", eos_token=LETTERS[second])
    result = run_json(capsys, *words)
    assert (result["tokens"], result["finish_reason"]) == ([first, second], "stop")


@pytest.mark.slow
def test_smollm_with_the_chips_values(capsys):
    require_model(SMOL)
    words = "--prompt", "The capital of France is", "--max-tokens", "2", "--formats", "bfloat8_b"
    result = run_json(capsys, "generate", SMOL, *words, "--values", "chip")
    assert result["values"] == "chip" and result["text"].startswith(" Paris")


@pytest.fixture
def compared(tmp_path):
    save_tokenizer(save_model(tmp_path))
    ids = np.random.default_rng(0).integers(len(LETTERS), size=200)
    (tmp_path / "text").write_text("".join(LETTERS[i] for i in ids), "utf-8-sig")
    return ids, ("compare", str(tmp_path), "--text", str(tmp_path / "text"))


@pytest.mark.extended
def test_compare_ranks_formats_against_float32(capsys, tmp_path, compared):
    ids, words = compared
    result = run_json(capsys, *words, "--formats", "bfloat16", "bfloat4_b", "--max-tokens", "150")
    likelihoods = jax.nn.log_softmax(llm.load_model(tmp_path)(ids[:149]))[
        np.arange(149), ids[1:150]
    ]
    assert result["float32_perplexity"] == pytest.approx(np.exp(-likelihoods.mean()), rel=1e-4)
    wide, narrow = result["formats"]
    assert wide["top5"] == 1 > wide["top1"] > 0.85 > narrow["top1"] > 0.3
    assert narrow["top5"] > narrow["top1"]
    assert wide["perplexity"] == pytest.approx(result["float32_perplexity"], rel=0.03)
    rate = llm.estimate(tmp_path, formats="bfloat4_b").tokens_per_second_per_user
    assert narrow["tokens_per_second_per_user"] == rate


@pytest.mark.extended
def test_float32_agrees_with_itself_under_xlas_values(capsys, compared):
    assert main([*compared[1], "--formats", "float32", "--values", "xla"]) == 0
    reference, own = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert own[:4] == ["float32", "100.0%", "100.0%", reference[-2]]


def test_compare_refuses_in_one_line(capsys, tmp_path, compared):
    assert "int4" in error_line(capsys, *compared[1], "--formats", "int4")
    assert "No such file" in error_line(capsys, *compared[1], "--text", "absent")
    (tmp_path / "text").write_text("abc", "utf-16")
    assert "UTF-8" in error_line(capsys, *compared[1])
    (tmp_path / "text").write_text("a")
    assert "give more" in error_line(capsys, *compared[1], "--formats", "vendor")
