"""Which files a checkpoint is read from, in a folder and on the hub.

The hub's own client and cache run as they are. Only the server is a stand-in.
"""

import hashlib
import json
import re
import shutil
import time

import chex
import huggingface_hub
import pytest
from huggingface_hub.utils import _http, httpx

import tessella as ts
from tessella import llm

from support import error_line, run_json
from tiny_models import (
    LETTERS,
    load_tensors,
    save_model,
    save_shards,
    save_tensors,
    save_tokenizer,
)

pytestmark = pytest.mark.unoptimised

NAME, INDEX = "some/model", "model.safetensors.index.json"
CHAT = [{"role": "user", "content": ""}]


class Hub:
    """Serves folders as the commits of one model."""

    def __init__(self):
        self.commits, self.main = {}, None
        self.after_a_download = lambda: None
        self.failures = {}
        """The status or the exception for a file's name, or under None for every file."""
        self.has_error_codes = self.honours_revisions = True

    def push(self, folder):
        self.main = hashlib.sha1(bytes(folder)).hexdigest()
        self.commits[self.main] = folder

    def answer(self, request):
        revision, name = request.url.path.partition("/resolve/")[2].split("/", 1)
        if failure := self.failures.get(name, self.failures.get(None)):
            if isinstance(failure, int):
                return httpx.Response(failure)
            raise failure("no answer")
        commit = revision if revision != "main" and self.honours_revisions else self.main
        headers, path = {"X-Repo-Commit": commit}, self.commits[commit] / name
        if not path.is_file():
            headers["X-Error-Code"] = "EntryNotFound"
            return httpx.Response(404, headers=headers if self.has_error_codes else {})
        data = path.read_bytes()
        headers |= {"ETag": hashlib.sha1(data).hexdigest(), "Content-Length": str(len(data))}
        if request.method == "GET":
            self.after_a_download()
        return httpx.Response(200, headers=headers, content=data)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server, hooks = Hub(), {"request": [_http.hf_request_event_hook]}
    transport = httpx.MockTransport(server.answer)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport, event_hooks=hooks))
    with huggingface_hub.utils.disable_progress_bars():
        yield server
    huggingface_hub.set_client_factory(_http.default_client_factory)


def save_other_model(folder, name="llama", **settings):
    tensors = load_tensors(save_model(folder, name, **settings))
    save_tensors(folder, {key: -each for key, each in tensors.items()})
    return folder


def save_two_commits(tmp_path, name="llama"):
    """Every file differs, and each commit has one that the other lacks."""
    old = save_tokenizer(save_shards(save_model(tmp_path / "old", name)), bos_token="a")
    (old / "chat_template.jinja").write_text("{{ bos_token }}bc")
    new = save_other_model(tmp_path / "new", name, rms_norm_eps=0.5)
    vocabulary = {letter: i for i, letter in enumerate(reversed(LETTERS))}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    save_tokenizer(save_shards(new), {"model": model}, bos_token="d", chat_template="e")
    (new / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(45))}))
    return old, new


def push_during_the_load(hub, old, new, downloads=1):
    """The push comes after so many files."""
    folders = iter([old] * (downloads - 1))
    hub.push(old)
    hub.after_a_download = lambda: hub.push(next(folders, new))


@pytest.mark.parametrize(
    ("load", "name", "downloads"),
    [*((llm.load_model, "llama", count) for count in (1, 2, 3)), (llm.load_gpt2, "gpt2", 1)],
)
def test_a_push_between_two_downloads_gives_one_commit(hub, tmp_path, load, name, downloads):
    old, new = save_two_commits(tmp_path, name)
    push_during_the_load(hub, old, new, downloads)
    chex.assert_trees_all_equal(load(NAME), load(old))
    chex.assert_trees_all_equal(load(NAME), load(new))


def test_a_tokenizer_is_of_one_commit(hub, tmp_path):
    push_during_the_load(hub, *save_two_commits(tmp_path))
    assert llm.load_tokenizer(NAME).encode_chat(CHAT) == [0, 1, LETTERS.index("c")]


def test_a_tokenizer_that_transformers_knows_by_name(hub, tmp_path):
    """Only the class that the files name puts a space first."""
    names = {"unk_token": "O", "bos_token": "N", "eos_token": "<"}
    folder = save_model(tmp_path / "model")
    hub.push(save_tokenizer(folder, tokenizer_class="LlamaTokenizer", **names))
    assert llm.load_tokenizer(NAME).encode("ab") == [5, 0, 1]
    assert llm.load_tokenizer("deepseek-ai/deepseek-coder-tiny").encode("ab") == [0, 1]


@pytest.mark.extended
@pytest.mark.parametrize(
    "words",
    [
        ("generate", "--chat", "--prompt", "a", "--max-tokens", "4"),
        ("compare", "--text", "text", "--formats", "bfloat16", "--values", "xla"),
        ("estimate", "--device", "n150,p150"),
    ],
    ids=lambda words: words[0],
)
def test_a_command_reads_one_commit(hub, tmp_path, capsys, monkeypatch, words):
    old, new = save_two_commits(tmp_path)
    save_model(new, "qwen3")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("abcdefgh")
    push_during_the_load(hub, old, new)
    assert run_json(capsys, *words, NAME) == run_json(capsys, *words, str(old))


def test_a_mirror_that_answers_with_another_commit_is_refused(hub, tmp_path):
    hub.honours_revisions = False
    push_during_the_load(hub, *save_two_commits(tmp_path), downloads=2)
    with pytest.raises(ts.TessellaError, match="another commit's; try again"):
        llm.load_model(NAME)


@pytest.mark.parametrize(
    ("has_error_codes", "outage"),
    [(True, "flag"), (False, "flag"), (False, httpx.ConnectError), (True, 500)],
)
def test_offline_with_a_whole_cache_is_quiet(hub, tmp_path, monkeypatch, has_error_codes, outage):
    """A warning fails a test. Without error codes, the cache has no note of absent files."""
    hub.has_error_codes = has_error_codes
    hub.push(folder := save_two_commits(tmp_path)[0])
    llm.load_model(NAME)
    ids = llm.load_tokenizer(NAME).encode_chat(CHAT)
    if outage == "flag":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    else:
        hub.failures[None] = outage
    chex.assert_trees_all_equal(llm.load_model(NAME), llm.load_model(folder))
    assert llm.load_tokenizer(NAME).encode_chat(CHAT) == ids
    next((tmp_path / "cache").rglob("1.safetensors")).unlink()
    with pytest.raises(ts.TessellaError, match=r"did not give its 1\.safetensors"):
        llm.load_model(NAME)


def test_nothing_is_downloaded_once_a_file_was_missed_for_want_of_a_network(hub, tmp_path):
    hub.push(save_model(tmp_path / "model"))
    hub.failures["generation_config.json"] = httpx.ConnectError
    with pytest.raises(ts.TessellaError, match="offline"):
        llm.load_model(NAME)


@pytest.mark.parametrize("has_error_codes", [True, False])
@pytest.mark.parametrize("failure", [403, 500, httpx.ConnectError])
def test_an_index_that_the_hub_refuses_is_named(hub, tmp_path, failure, has_error_codes):
    hub.push(save_shards(save_model(tmp_path / "model")))
    hub.failures[INDEX], hub.has_error_codes = failure, has_error_codes
    with pytest.raises(ts.TessellaError, match=re.escape(INDEX)) as refusal:
        llm.load_model(NAME)
    assert "model.safetensors" not in str(refusal.value).replace(INDEX, "")
    assert (str(failure) if isinstance(failure, int) else "offline") in str(refusal.value)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_another_file_that_the_hub_refuses_is_named(hub, tmp_path, capsys, name):
    hub.push(save_tokenizer(save_model(tmp_path / "model")))
    hub.failures[name] = 403
    line = error_line(capsys, "generate", NAME, "--prompt", "a")
    assert f"its {name} (" in line and "403" in line and INDEX not in line


def test_a_generation_config_that_the_hub_refuses_stops_generating(hub, tmp_path):
    hub.push(save_tokenizer(save_model(tmp_path / "model")))
    hub.failures["generation_config.json"] = 500
    with pytest.warns(UserWarning, match=r"its generation_config\.json .*500"):
        model = llm.load_model(NAME)
    with pytest.raises(ts.TessellaError, match="load the model again"):
        model._generation.check(1, is_greedy=True)


def test_generate_refuses_a_setting_before_the_weights_are_downloaded(hub, tmp_path, capsys):
    hub.push(save_tokenizer(save_model(tmp_path / "model", num_beams=4)))
    line = error_line(capsys, "generate", NAME, "--prompt", "a")
    assert "num_beams=4" in line and f"hf download {NAME}" in line
    cached = {path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*")}
    assert "config.json" in cached and "model.safetensors" not in cached


@pytest.mark.parametrize("is_on_hub", [False, True])
@pytest.mark.parametrize(
    ("named", "shards"),
    [
        ("other.safetensors", None),
        ("./sub/other.safetensors", None),
        ("sub/other.safetensors.index.json", "parts/{}.safetensors"),
        (None, "{}/part.safetensors"),
    ],
)
def test_the_files_that_are_named_are_run(hub, tmp_path, named, shards, is_on_hub):
    folder = save_model(tmp_path / "model", "gpt2", transformers_weights=named)
    if shards:
        save_shards(folder, shards, named or INDEX)
    else:
        (folder / named).parent.mkdir(exist_ok=True)
        (folder / "model.safetensors").rename(folder / named)
    if named:
        shutil.copy(save_other_model(tmp_path / "decoy", "gpt2") / "model.safetensors", folder)
    hub.push(folder)
    plain = save_model(tmp_path / "plain", "gpt2")
    for load in (llm.load_model, llm.load_gpt2):
        chex.assert_trees_all_equal(load(NAME if is_on_hub else folder), load(plain))


@pytest.mark.parametrize("key", ["transformers_weights", "weight_map"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../outside/model.safetensors", "outside its folder"),
        ("{}/outside/model.safetensors", "outside its folder"),
        ("sub\\..\\..\\model.safetensors", "outside its folder"),
        ("sub/C:model.safetensors", "outside its folder"),
        ("adapter_model.bin", "nothing is unpickled"),
        (3, "name a file that ends in"),
        ("absent.safetensors", r"absent\.safetensors"),
        ("a\0.safetensors", r"a.*\.safetensors"),
    ],
)
def test_a_name_that_cannot_be_run_is_refused(hub, tmp_path, key, name, message):
    name = name.format(tmp_path) if isinstance(name, str) else name
    save_model(tmp_path / "outside")
    if key == "weight_map":
        folder = save_shards(save_model(tmp_path / "model"))
        (folder / INDEX).write_text(json.dumps({key: {"lm_head.weight": name}}))
    else:
        folder = save_model(tmp_path / "model", **{key: name})
    hub.push(folder)
    for source in (folder, NAME):
        with pytest.raises(ts.TessellaError, match=message):
            llm.load_model(source)


def test_an_index_without_shards_is_named(tmp_path):
    (save_shards(save_model(tmp_path)) / INDEX).write_text("{}")
    with pytest.raises(ts.TessellaError, match=r"index\.json \(it has no weight_map"):
        llm.load_model(tmp_path)


def test_a_config_that_names_another_config(tmp_path):
    wanted = llm.load_model(save_model(tmp_path, rms_norm_eps=0.5))
    (tmp_path / "config.json").rename(tmp_path / "config.4.0.0.json")
    save_model(tmp_path, configuration_files=["config.4.0.0.json", "config.99.0.0.json"])
    chex.assert_trees_all_equal(llm.load_model(tmp_path), wanted)
    with pytest.raises(ts.TessellaError, match="configuration_files"):
        llm.load_model(save_model(tmp_path, configuration_files=[3]))
