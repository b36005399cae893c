"""Drop-in `LayerNorm` and `RMSNorm`, in `tessella.nn.nnx`, `.linen` and `.equinox`.

Each is a subclass of the library's own layer, with its arguments, defaults and parameters. It runs
on the device of a placed input, else on the default device.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType


def __getattr__(name: str) -> _ModuleType:
    if name in ("nnx", "linen", "equinox"):  # each library is an extra
        return _importlib.import_module(f"tessella.nn.{name}")
    raise AttributeError(
        f"module 'tessella.nn' has no attribute {name!r}; the layers are in tessella.nn.nnx, "
        "tessella.nn.linen and tessella.nn.equinox"
    )
