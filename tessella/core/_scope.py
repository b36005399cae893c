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
_READERS: list[Callable[[str], Any]] = [
    *(str, "1".__eq__, lambda cores: int(cores) or None),
    *("1".__eq__, "1".__eq__, str, str, "1".__eq__, "1".__eq__, str),
]


def function_name(settings: Settings) -> str:
    device, *options = vars(settings).values()
    columns, rows = device.grid or (0, 0)
    words = ("x" if o is None else str(int(o) if isinstance(o, bool) else o) for o in options)
    return f"tessella_offload3_{device.name}_{columns}x{rows}_{'__'.join(words)}_end"


def settings_of(function: str) -> Settings | None:
    if (match := _NAME.search(function)) is None:
        return None
    version, name, columns, rows, options = match.groups()
    device = _catalog.device(name, grid=(int(columns), int(rows)) if int(columns) else None)
    words = zip(_READERS, options.split(_SEPARATORS[version]), strict=False)
    values: list[Any] = [None if word == "x" else read(word) for read, word in words]
    return Settings(device, *values)


def without_settings(function: str) -> str:
    return _NAME.sub("shadow", function)


def scoped(fn: Callable[..., Any], settings: Settings) -> Any:
    """`fn`, jitted so that a clock prices its ordinary ops."""

    def on_chip(*args: Any) -> Any:
        return fn(*args)

    on_chip.__name__ = on_chip.__qualname__ = function_name(settings)
    return jax.jit(on_chip)
