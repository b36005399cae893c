"""`profile`, `tune` and `port` take a Hugging Face model, or a torch module from a file."""

import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from scipy.io import wavfile

import tessella as ts
from tessella.cli import _main, _targets
from tessella.frontends.hub._checkpoint import Checkpoint
from tessella.frontends.hub._models import HubModel

import mock_cards
from support import error_line, require_model, run_json
from torch_models import FAMILIES, as_numpy, assert_same, tiny

pytestmark = [pytest.mark.torch, pytest.mark.unoptimised]

SLOW = pytest.mark.slow
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the keeper climbed stairs boat came twice in winter"
TEXTS = "the keeper climbed the stairs", "in winter the boat came twice"


def saved(folder, name, **changes):
    (module := tiny(name, **changes)).save_pretrained(folder)
    return module


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    module = saved(folder, "BertForMaskedLM", num_hidden_layers=1, attn_implementation="eager")
    (folder / "vocab.txt").write_text("\n".join(WORDS.split()))
    return str(folder), module


@pytest.fixture(autouse=True, scope="module")
def _no_progress_bars():
    transformers.utils.logging.disable_progress_bar()


def with_config(folder, source, **changes):
    config = Checkpoint(source).config | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def call_of(*words, **options):
    with _targets.target_of(
        _main._parser("profile").parse_args(["profile", *words]), None, **options
    ) as x:
        return x.call()


def test_profile_reads_only_the_config_and_prices_the_real_model(bert, tmp_path, capsys):
    folder, module = bert
    words = with_config(tmp_path, folder), "--batch", "2", "--tokens", "32", "--device", "n150"
    ids = np.ones((2, 32), np.int32)
    inputs = {"input_ids": ids, "attention_mask": ids > 0, "token_type_ids": ids}
    fn, weights = ts.from_torch(module, **inputs)
    wanted = ts.profile(ts.offload(fn, "n150"))(weights, **inputs)
    report = run_json(capsys, "profile", *words)
    assert (report["cycles"], report["host_ops"]) == (wanted.cycles, [])


def test_tune_holds_a_sample_out_and_port_takes_its_policy(bert, tmp_path, capsys):
    (folder, module), policy = bert, str(tmp_path / "policy.json")
    (texts := tmp_path / "texts.txt").write_text("\r\n\r\n".join(TEXTS), "utf-8-sig")
    words = folder, "--text", str(texts), "--tokens", "32", "--device", "n150"
    tuned = run_json(capsys, "tune", *words, "--budget", "1", "--output", policy)
    assert 0.99 < tuned["held_out_pcc"] < 1 and tuned["held_out_pcc"] != tuned["pcc"]

    words += "--policy", policy, "--optimize", "-o", str(tmp_path / "port")
    seconds = run_json(capsys, "port", *words)["predicted_seconds"]
    assert seconds == pytest.approx(tuned["cycles"] / 1e9)  # an n150 runs at 1 GHz
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(TEXTS[0], padding="max_length", max_length=32, return_tensors="pt")
    with np.load(tmp_path / "port/example.npz") as example:
        pcc = np.corrcoef(example["result_0"].ravel(), as_numpy(module(**inputs).logits).ravel())
    assert pcc[0, 1] == pytest.approx(tuned["pcc"], abs=1e-5)


def test_a_text_that_is_cut_gives_a_warning(bert):
    arguments = _main._parser("profile").parse_args(
        ["profile", bert[0], "--text", *TEXTS, "--tokens", "4"]
    )
    with pytest.warns(UserWarning, match="7 tokens is cut to 4"):
        _targets.target_of(arguments, None)


def test_a_picture_goes_through_the_models_own_processor(tmp_path):
    module = saved(tmp_path, "ViTForImageClassification", num_hidden_layers=1)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}, image_mean=0.3)
    processor.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(40, 50, 4), dtype=np.uint8)
    (picture := Image.fromarray(pixels)).save(tmp_path / "a photo.PNG")
    fn, args, kwargs, *_ = call_of(str(tmp_path), "--image", str(tmp_path))
    wanted = module(**processor(picture.convert("RGB"), return_tensors="pt"))
    assert_same(fn(*args, **kwargs), wanted, 1e-4)


def test_a_recording_is_brought_to_one_channel_at_the_models_rate(tmp_path):
    saved(tmp_path, "Wav2Vec2ForCTC", num_hidden_layers=1)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    tone = lambda rate: np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate) / 2
    wavfile.write(tmp_path / "a.wav", 44_100, np.int16(np.outer(tone(44_100), [2**15] * 2)))
    call = call_of(str(tmp_path), "--audio", str(tmp_path / "a.wav"), has_weights=False)
    np.testing.assert_allclose(
        call.kwargs["input_values"][0, 20:-20], tone(16_000)[20:-20], 0, 2e-3
    )


def test_a_decoder_is_given_the_tokens_that_the_model_would_choose(bert, tmp_path):
    module = saved(tmp_path, "T5ForConditionalGeneration", tokenizer_class="BertTokenizer")
    transformers.AutoTokenizer.from_pretrained(bert[0]).save_pretrained(tmp_path)
    inputs = call_of(str(tmp_path), "--text", TEXTS[0], "--tokens", "8").kwargs
    inputs = {key: torch.tensor(np.asarray(x)).long() for key, x in inputs.items()}
    ids = inputs["decoder_input_ids"]
    assert ids[0].tolist() == [0, *module(**inputs).logits.argmax(-1)[0, :-1].tolist()]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "LlamaForCausalLM" else SLOW) for x in FAMILIES]
)
def test_a_model_without_weights_has_its_real_buffers(name, tmp_path):
    """Such as RoPE's frequencies. They decide which ops are made, and so the price."""
    wanted = dict((module := saved(tmp_path, name)).named_buffers())
    built = HubModel(Checkpoint(tmp_path)).without_weights("float32")
    for key in wanted.keys() - module.state_dict().keys():
        assert torch.equal(built.get_buffer(key), wanted[key]), key
    assert all(each.is_meta for each in built.parameters() if each.ndim > 1)


@pytest.mark.parametrize("name", [pytest.param(x, marks=SLOW) for x in FAMILIES])
def test_each_family_is_profiled_from_its_config(name, tmp_path, capsys):
    saved(tmp_path, name)
    report = run_json(capsys, "profile", str(tmp_path / "config.json"), "--batch", "2")
    assert report["host_ops"] == []
    assert "Mixtral" in name or "softmax" not in {op["name"] for op in report["ops"]}


@SLOW
def test_a_name_on_the_hub_downloads_no_weights_for_a_profile(capsys, monkeypatch):
    require_model(name := "openai/whisper-tiny", "config.json")
    fetched, fetch = [], Checkpoint.fetch
    monkeypatch.setattr(Checkpoint, "fetch", lambda x, file: fetched.append(file) or fetch(x, file))
    assert run_json(capsys, "profile", name, "--tokens", "32")["host_ops"] == []
    assert all(each.endswith(".json") for each in fetched)


@SLOW
@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", "LlamaForCausalLM", "ViTForImageClassification"]
)
def test_ttnn_runs_the_port_of_a_folder(name, tmp_path, capsys):
    saved(tmp_path / "model", name)
    words = "--device", "n150", "--policy", "weights=bfloat8_b,activations=bfloat16", "--optimize"
    run_json(capsys, "port", str(tmp_path / "model"), *words, "-o", str(port := tmp_path / "port"))
    assert not mock_cards.outcomes("n150", [port])[port]["error"]


@pytest.mark.parametrize("inputs", ["(x,)", "x", "{'input': x}"])
def test_a_file_may_return_a_module(inputs, tmp_path, capsys):
    (file := tmp_path / "net.py").write_text(
        "import torch\nx = torch.ones(32, 64)\n"
        f"def net(): return torch.nn.Linear(64, 96).eval(), {inputs}"
    )
    (op,) = run_json(capsys, "profile", f"{file}:net")["ops"]
    assert (op["name"], op["shape"]) == ("matmul", [1, 32, 64, 96])


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, ["profile"], "unquantised checkpoint"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "a.B"}}, ["profile"], "never run"),
        ({"model_type": None}, ["profile"], "is not a Transformers model"),
        ({"architectures": ["Mine"]}, ["profile"], "architecture 'Mine'"),
        ({"hidden_size": 63}, ["profile"], "config.json"),
        ({}, ["profile", "--tokens", "65"], "has 64 positions"),
        ({}, ["profile", "--batch", "0"], "--batch"),
        ({}, ["profile", "--image", __file__], "takes no --image; give --text"),
        ({}, ["profile", "--text", "absent.txt"], "cannot read 'absent.txt'"),
        ({}, ["tune"], "needs samples of your own; give --text"),
    ],
)
def test_a_mistake_is_named_in_one_line(changes, words, message, bert, tmp_path, capsys):
    (tmp_path / "a.py").write_text("raise SystemExit('it ran')")
    command, *options = words
    assert message in error_line(
        capsys, command, with_config(tmp_path, bert[0], **changes), *options
    )


def test_weights_that_are_pickled_partial_or_quantised_are_refused(bert, tmp_path, capsys):
    words = "port", with_config(tmp_path, bert[0]), "-o", str(tmp_path / "port")
    weights = safetensors.torch.load_file(f"{bert[0]}/model.safetensors")
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert "only as safetensors" in error_line(capsys, *words)
    dense = weights.pop(name := "bert.encoder.layer.0.output.dense.weight")
    for more, message in (({}, f"such as {name}"), ({name: dense.char()}, "is quantised")):
        safetensors.torch.save_file(weights | more, tmp_path / "model.safetensors")
        assert message in error_line(capsys, *words)


def test_an_unknown_name_is_named(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "nobody/nothing is no folder" in error_line(capsys, "profile", "nobody/nothing")


def test_a_missing_extra_is_named(bert, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[torch]'" in error_line(capsys, "profile", bert[0])
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[torch\]'"):
        ts.from_torch(bert[1])
