"""Integer helpers for every layer."""

import operator
from typing import Any

from tessella.errors import _ArgumentError


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def checked_integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise _ArgumentError(f"{name} must be a fixed integer; got {value!r}") from None
    if least is not None and number < least:
        raise _ArgumentError(f"{name} must be >= {least}; got {number}")
    return number
