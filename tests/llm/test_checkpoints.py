"""A key or a tensor that would change the logits is applied or refused."""

import json
import re

import chex
import huggingface_hub
import numpy as np
import pytest
import transformers

import tessella as ts
from tessella import llm
from tessella.llm.architectures._families import FAMILIES
from tessella.llm.architectures._reading import described

from support import normal
from tiny_models import CONFIGS, VOCABULARY, load_tensors, save_model, save_tensors

HEAD, WORDS = "lm_head.weight", "model.embed_tokens.weight"


def changed(folder, removed=(), **added):
    kept = {name: each for name, each in load_tensors(folder).items() if name not in removed}
    save_tensors(folder, kept | added)
    return folder


@pytest.mark.parametrize("kind", [*FAMILIES, "gemma3"])
def test_absent_keys_have_transformers_defaults(kind):
    whole = json.loads(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    for each in (whole, whole.get("text_config", {})):
        each.pop("eos_token_id", None)
    assert described({"model_type": kind}, "") == described(whole, "")


def test_a_null_window_is_none_and_an_absent_one_is_the_default():
    configs = ({"model_type": "mistral"} | each for each in ({}, {"sliding_window": None}))
    assert [described(each, "").layers[0].window for each in configs] == [4096, None]


def test_gpt2_under_the_usual_keys():
    usual = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    own = dict(zip(("n_embd", "n_layer", "n_head"), usual.values(), strict=True))
    first, second = (described({"model_type": "gpt2"} | each, "") for each in (usual, own))
    assert first == second and (first.width, first.layers[2].hidden) == (64, 256)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_a_stretched_rope_serves_more_positions(kind):
    config = {"rope_scaling": {"type": kind, "factor": 4.0}, "max_position_embeddings": 256}
    assert described(CONFIGS["mistral"] | config, "").max_positions == 1024


@pytest.mark.parametrize(("name", "words"), [("biased", WORDS), ("gpt2", "wte.weight")])
def test_a_tied_head_that_is_stored(tmp_path, name, words):
    loaders = [llm.load_model, *[llm.load_gpt2] * (name == "gpt2")]
    table, other = load_tensors(save_model(tmp_path, name))[words], normal(VOCABULARY, 32)
    wanted = [load(tmp_path) for load in loaders]
    for removed in ((), [words]):
        changed(tmp_path, removed, **{HEAD: table})
        chex.assert_trees_all_equal([load(tmp_path) for load in loaders], wanted)
    changed(tmp_path, **{HEAD: other, words: table})
    head = llm.load_model(tmp_path)._weights["head"]
    np.testing.assert_array_equal(head[:, :VOCABULARY], other.T)
    if name == "gpt2":
        np.testing.assert_array_equal(llm.load_gpt2(tmp_path).weights[HEAD], other)


@pytest.mark.parametrize(
    "name",
    [
        *("model.layers.1.self_attn.q_proj.bias", "model.layers.0.self_attn.q_norm.weight"),
        *("model.layers.0.mlp.up_proj.weight_scale", "model.norm.bias", "lm_head.bias"),
    ],
)
def test_a_tensor_that_has_no_place_is_refused(tmp_path, name):
    with pytest.raises(ts.UnsupportedError, match=re.escape(name)):
        llm.load_model(changed(save_model(tmp_path, "mistral"), **{name: normal(32)}))


def test_tensors_outside_the_decoder(tmp_path):
    harmless = ("model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.head.weight")
    llm.load_model(changed(save_model(tmp_path), **dict.fromkeys(harmless, normal(4))))
    with pytest.warns(UserWarning, match=r"layers\.1\..* and 8 more"):
        llm.load_model(save_model(tmp_path, num_hidden_layers=1))


def test_experts_in_two_tensors(tmp_path):
    wanted, tensors = llm.load_model(save_model(tmp_path, "mixtral")), load_tensors(tmp_path)
    for layer in ("model.layers.0", "model.layers.1"):
        gate, down, up = (
            np.stack(
                [tensors.pop(f"{layer}.block_sparse_moe.experts.{i}.w{n}.weight") for i in range(6)]
            )
            for n in "123"
        )
        tensors[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{layer}.mlp.experts.down_proj"] = down
    save_tensors(tmp_path, tensors)
    chex.assert_trees_all_equal(llm.load_model(tmp_path), wanted)


def test_a_hub_that_does_not_answer_is_not_taken_for_no_file(tmp_path, monkeypatch):
    def download(source, name):
        if name == "generation_config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
        return tmp_path / name

    save_model(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.warns(UserWarning, match=r"did not give its generation_config\.json"):
        llm.load_model("some/model")
