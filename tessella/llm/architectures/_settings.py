"""A config's values, checked."""

from collections.abc import Mapping
from typing import Any

from tessella.errors import UnsupportedError, _ArgumentError

_LARGEST_SIZE = 2**24
_NEVER_NULL = (
    *("hidden_size", "intermediate_size", "vocab_size"),
    *("num_hidden_layers", "num_attention_heads"),
)
_NULL_IS_NONE = (
    *("sliding_window", "num_key_value_heads"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)


class ConfigValues:
    """An absent key has its default. So has a null one, unless null is a value of its own."""

    def __init__(
        self, config: Mapping[str, Any], source: str, defaults: Mapping[str, Any] | None = None
    ) -> None:
        kept = (*_NEVER_NULL, *_NULL_IS_NONE)
        given = {key: value for key, value in config.items() if value is not None or key in kept}
        merged = {**(defaults or {}), **given}
        self._values = {key: value for key, value in merged.items() if value is not None}
        self.source = source

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value: Any = self._values.get(key, default)
        if kind in (int, float):
            if type(value) in (int, float) and 0 <= value < 2**63 and kind(value) == value:
                return kind(value)
            raise self.wrong(key, f"a positive {'whole ' * (kind is int)}number")
        if not isinstance(value, kind):
            raise self.wrong(key, f"a {kind.__name__}")
        return value

    def size(self, key: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        if not 0 < (value := int(self.get(key, int, default))) <= most:
            raise self.wrong(key, f"a number from 1 to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := float(self.get(key, float, default))):
            raise self.wrong(key, "a positive number")
        return value

    def require(self, key: str, *allowed: Any) -> Any:
        """The first that is allowed stands for no key."""
        if (value := self._values.get(key, allowed[0])) not in allowed:
            raise UnsupportedError(
                f"{self.source} has {key}={value!r:.60}; use a model with "
                f"{' or '.join(map(repr, allowed))}"
            )
        return value

    def wrong(self, key: str, wanted: str) -> _ArgumentError:
        found = f"{key}={self._values[key]!r:.60}" if key in self else f"no {key}"
        return _ArgumentError(f"the config of {self.source} has {found}; set it to {wanted}")
