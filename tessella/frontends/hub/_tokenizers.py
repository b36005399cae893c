"""Loads a checkpoint's tokenizer with Transformers' own class. That needs no PyTorch."""

import json
import os
import pathlib
import shutil
import tempfile
from typing import Any

from tessella._files import read_text
from tessella.frontends._extras import extra
from tessella.frontends.hub._checkpoint import Checkpoint, damaged, read_json

_JSON_FILES = ("tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens")
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_TEMPLATE = "chat_template.jinja"
_OLDER_FILES = ("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "tokenizer.model")
"""Those that stand for tokenizer.json in a checkpoint that has none."""


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    older = (
        []
        if checkpoint.find("tokenizer.json")
        else [*filter(None, map(checkpoint.find, _OLDER_FILES))]
    )
    path = older[0] if older else checkpoint.fetch("tokenizer.json")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent
    transformers = extra("transformers")
    with tempfile.TemporaryDirectory() as folder:
        _copy_in_plain_utf8(checkpoint, folder)
        for each in older:
            shutil.copy(each, folder)
        try:
            return transformers.AutoTokenizer.from_pretrained(
                folder, config=_named_config(folder, checkpoint.name), trust_remote_code=False
            )
        except Exception as error:  # the libraries raise no narrower class
            raise damaged(path, f"{type(error).__name__}: {error}") from None


def _copy_in_plain_utf8(checkpoint: Checkpoint, folder: str) -> None:
    """Transformers takes no byte-order mark, and checks a config's unrelated keys."""
    for name in (*_JSON_FILES, "config"):
        content = read_json(path) if (path := checkpoint.find(f"{name}.json")) else {}
        if name == "tokenizer" and not path:
            continue
        if name == "config":
            content = {key: content[key] for key in _CONFIG_KEYS if content.get(key)}
        pathlib.Path(folder, f"{name}.json").write_text(json.dumps(content), "utf-8")
    if template := checkpoint.find(_TEMPLATE):
        text = read_text(template, errors="replace")
        pathlib.Path(folder, _TEMPLATE).write_text(text, "utf-8")


def _named_config(folder: str, name: str) -> Any:
    """Transformers knows a few models' tokenizers by their names, which the copy has lost."""
    try:
        config = extra("transformers").AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # it knows no such model_type
        return None
    config.name_or_path = name
    return config
