"""Text to token ids and back."""

from collections.abc import Iterable
from typing import Any, SupportsInt


class Tokenizer:
    """One interface over `tokenizers` before and after its 1.0. Get one from `load_tokenizer`."""

    def __init__(self, loaded: Any) -> None:
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        return str(self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=False))
