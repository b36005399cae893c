"""Text to token ids and back, by Transformers' tokenizers. They need no PyTorch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsInt

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.frontends.hub._checkpoint import Checkpoint
from tessella.frontends.hub._tokenizers import read_tokenizer


class Tokenizer:
    """Get one from `load_tokenizer`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.fetch("tokenizer.json")
        self._tokenizer, self._source = read_tokenizer(checkpoint), checkpoint.name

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
