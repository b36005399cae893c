"""Text to token ids and back, by Transformers' tokenizers. They need no PyTorch."""

import json
import os
import pathlib
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsInt

from tessella._files import read_text
from tessella.errors import UnsupportedError, _ArgumentError
from tessella.llm._files import Checkpoint, damaged, extra, read_json

_JSON_FILES = ("tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens")
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_TEMPLATE = "chat_template.jinja"


class Tokenizer:
    """Get one from `load_tokenizer`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path, self._source = checkpoint.fetch("tokenizer.json"), checkpoint.name
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent
        transformers = extra("transformers")
        with tempfile.TemporaryDirectory() as folder:
            _copy_in_plain_utf8(checkpoint, folder)
            try:
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, config=_named_config(folder, checkpoint.name), trust_remote_code=False
                )
            except Exception as error:  # the libraries raise no narrower class
                raise damaged(path, f"{type(error).__name__}: {error}") from None

    def encode(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Messages with a `role` and `content`, up to where the assistant's answer starts.

        The model's template is rendered in Jinja's sandbox.
        """
        if not self._tokenizer.chat_template:
            raise UnsupportedError(f"{self._source} has no chat template; give a raw prompt")
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template can raise whatever its expressions do
            raise _ArgumentError(
                f"the chat template of {self._source} failed ({error}); give a raw prompt"
            ) from None
        return self._ids(text, add_special_tokens=False)

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        return str(
            self._tokenizer.decode([int(i) for i in ids], clean_up_tokenization_spaces=False)
        )

    @property
    def _stop_tokens(self) -> tuple[int, ...]:
        last = self._tokenizer.eos_token_id
        return () if last is None else (last,)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except (AttributeError, UnicodeError):
            raise _ArgumentError(f"{text!r:.60} is not Unicode text; pass a str") from None
        options: Any = {"add_special_tokens": add_special_tokens, "verbose": False}
        return list(self._tokenizer.encode(text, **options))


def _copy_in_plain_utf8(checkpoint: Checkpoint, folder: str) -> None:
    """Transformers takes no byte-order mark, and checks a config's unrelated keys."""
    for name in (*_JSON_FILES, "config"):
        content = read_json(path) if (path := checkpoint.find(f"{name}.json")) else {}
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
