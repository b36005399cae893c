"""Imports a library that only an extra installs."""

import importlib
from typing import Any

from tessella.errors import TessellaError


class _MissingExtraError(TessellaError, ModuleNotFoundError):
    pass


def extra(module: str, name: str = "llm") -> Any:
    """Returns the module, or says how to install the extra of that name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _MissingExtraError(
            f"running a model needs {error.name}; in Tessella's folder, run: "
            f"pip install '.[{name}]'"
        ) from error
