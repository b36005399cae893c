"""An offloaded function is a jit whose name holds its options. Transformations keep that name.

Exported functions hold such names, so each spelling is read for good.
"""

import re
from collections.abc import Callable
from typing import Any

import jax

from tessella._frozen import Frozen
from tessella.chips import _catalog
from tessella.chips._description import Device


class Settings(Frozen):
    """What `offload` was asked for, in one scope. None is ttnn's default, or the model's format."""

    device: Device
    math_fidelity: str | None = None
    fp32_accumulate: bool | None = None
    max_cores: int | None = None
    packer_l1_acc: bool | None = None
    approximate: bool | None = None
    weights: str | None = None
    activations: str | None = None
    optimize: bool = False
    strict: bool = False
    values: str = "xla"

    def weights_format(self, *, is_matrix: bool) -> str | None:
        """A bias or a norm's weight takes 16 bits if the activations take no more."""
        is_narrow = self.activations not in (None, "float32")
        return self.weights if is_matrix else self.device._matmul_dtype if is_narrow else None


_NAME = re.compile(r"tessella_offload(1|2|3)_([a-z0-9]+)_(\d+)x(\d+)_(\w+?)_end")
_SEPARATORS = {"1": "_", "2": "__", "3": "__"}
"""The first spelling has three options. A format's name has underscores, so the second has two.
The third adds `values`."""
_UNSET = "x"


def _flag(word: str) -> bool:
    return word == "1"


_OPTIONS: dict[str, Callable[[str], Any]] = {
    "math_fidelity": str,
    "fp32_accumulate": _flag,
    "max_cores": lambda word: int(word) or None,
    "packer_l1_acc": _flag,
    "approximate": _flag,
    "weights": str,
    "activations": str,
    "optimize": _flag,
    "strict": _flag,
    "values": str,
}
"""The fields that a name holds, with their readers. This order is stored, so it never changes.
An older spelling has only the first few."""


def _word(value: object) -> str:
    if value is None:
        return _UNSET
    return str(int(value) if isinstance(value, bool) else value)


def function_name(settings: Settings) -> str:
    columns, rows = settings.device.grid or (0, 0)
    words = "__".join(_word(getattr(settings, field)) for field in _OPTIONS)
    return f"tessella_offload3_{settings.device._full_name}_{columns}x{rows}_{words}_end"


def settings_of(function: str) -> Settings | None:
    if (match := _NAME.search(function)) is None:
        return None
    version, name, columns, rows, options = match.groups()
    device = _catalog.restored(name, (int(columns), int(rows)) if int(columns) else None)
    words = zip(_OPTIONS, options.split(_SEPARATORS[version]), strict=False)
    fields: dict[str, Any] = {
        field: None if word == _UNSET else _OPTIONS[field](word) for field, word in words
    }
    return Settings(device, **fields)


def without_settings(function: str) -> str:
    return _NAME.sub("shadow", function)


def scoped(fn: Callable[..., Any], settings: Settings) -> Any:
    """`fn`, jitted so that a clock prices its ordinary ops."""

    def on_chip(*args: Any) -> Any:
        return fn(*args)

    on_chip.__name__ = on_chip.__qualname__ = function_name(settings)
    return jax.jit(on_chip)
