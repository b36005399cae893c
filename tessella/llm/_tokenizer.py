"""Text to token ids and back."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, SupportsInt

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.llm._files import MissingFileError, Source, extra, fetch, optional_json

_GENERATION_TAG = re.compile(r"({%-?\s*(?:end)?)generation(\s*-?%})")
"""Transformers' mark of the assistant's words for training. An empty `with` does nothing too."""


class Tokenizer:
    """One interface over `tokenizers` before and after its 1.0. Get one from `load_tokenizer`."""

    def __init__(self, loaded: Any, source: Source) -> None:
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        self._source = source

    def encode(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Messages with a `role` and `content`, up to where the assistant's answer starts.

        The model's template is rendered in Jinja's sandbox, as Transformers does.
        """
        settings = optional_json(self._source, "tokenizer_config.json")
        specials = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and value
        }
        template = self._template(settings)
        jinja = extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        try:
            text = jinja.from_string(_GENERATION_TAG.sub(r"\1with\2", template)).render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **specials,
            )
        except Exception as error:  # a template can raise whatever its expressions do
            raise _ArgumentError(
                f"the chat template of {self._source} failed ({error}); give a raw prompt"
            ) from None
        return self._ids(text, add_special_tokens=False)

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        return str(self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=False))

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except (AttributeError, UnicodeError):
            raise _ArgumentError(f"{text!r:.60} is not Unicode text; pass a str") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _template(self, settings: Mapping[str, Any]) -> Any:
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = next((t["template"] for t in template if t["name"] == "default"), None)
        try:
            return template or fetch(self._source, "chat_template.jinja").read_text("utf-8-sig")
        except MissingFileError:
            raise UnsupportedError(
                f"{self._source} has no chat template; give a raw prompt"
            ) from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
