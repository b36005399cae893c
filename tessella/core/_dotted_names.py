"""PyTorch names a module or a weight by its whole path, with dots in between."""

import re

_BETWEEN_MODULES = re.compile(r"(?<=[^.])\.(?=[^.])(?!\d+(?:\.|$))")


def modules_in(name: str) -> list[str]:
    """Returns the names on the path. An index stays with its list, as in `layer.0`."""
    return _BETWEEN_MODULES.split(name)
