"""Checking the arguments that several public functions take, stored JSON among them."""

import json
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from tessella._files import parsed_json
from tessella.core._arrays import ARRAY_TYPES
from tessella.core._checks import is_being_checked
from tessella.errors import _ArgumentError

_TRACED = (*ARRAY_TYPES, jax.Ref)


def checked_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """In any letter case."""
    known = {choice.lower(): choice for choice in choices}
    if not isinstance(value, str) or value.lower() not in known:
        raise _ArgumentError(f"unknown {name} {value!r}; use one of {', '.join(known.values())}")
    return known[value.lower()]


def checked_flag(name: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise _ArgumentError(
            f"{name} is traced, but it is compiled into the kernel; pass True or False, "
            "with static_argnames if it is an argument of a jitted function"
        )
    if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
        raise _ArgumentError(f"{name}={value!r} is not a flag; pass True or False")
    return bool(value)


def check_callable(fn: object, caller: str) -> None:
    if not callable(fn):
        raise _ArgumentError(
            f"{caller} takes a function, not {type(fn).__name__}; write {caller}(fn)(*args)"
        )
    if is_torch_module(module := getattr(fn, "__self__", fn)):
        raise _ArgumentError(
            f"{caller} takes a JAX function, and {type(module).__name__} is a PyTorch module; "
            "write fn, weights = tessella.from_torch(module, *example_inputs), and pass fn"
        )


def is_torch_module(x: object) -> bool:
    """If nobody has imported torch, nothing is one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.nn.Module)


@jax.tree_util.register_pytree_node_class
class Arguments:
    """A call's arguments, as a pytree in which all that is not an array is static."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        leaves, self._structure = jax.tree.flatten((tuple(args), kwargs))
        self._arrays = [leaf if isinstance(leaf, _TRACED) else None for leaf in leaves]
        self.is_checked = is_being_checked()  # then a jit needs a trace of its own
        # With its text, because 1, 1.0 and True are equal, as are 0.0 and -0.0.
        self._static = tuple(
            (leaf, repr(leaf) if isinstance(leaf, numbers.Number) else "")
            for leaf in leaves
            if not isinstance(leaf, _TRACED)
        )

    def apply(self, fn: Callable[..., Any]) -> Any:
        static = (leaf for leaf, _ in self._static)
        leaves = [next(static) if array is None else array for array in self._arrays]
        args, kwargs = jax.tree.unflatten(self._structure, leaves)
        return fn(*args, **kwargs)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._arrays, (self._structure, self._static, self.is_checked)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Sequence[Any]) -> "Arguments":
        arguments = object.__new__(cls)
        arguments._arrays = list(arrays)
        arguments._structure, arguments._static, arguments.is_checked = static
        return arguments


def opened(text: str | bytes, name: str, newest: int, what: str, writer: str) -> dict[str, Any]:
    """Stored JSON, if it has the format `name` in a version that this release reads."""
    hint = ", not a file's name" * (not isinstance(text, bytes))  # bytes are a file's contents
    try:
        stored = dict(parsed_json(text))
    except json.JSONDecodeError as error:
        if name in error.doc or error.doc.lstrip().startswith("{"):
            raise _ArgumentError(f"{what} must be JSON, but {_mistake(error)}") from None
        stored, text = {}, error.doc
    except (ValueError, TypeError, RecursionError):
        stored = {}
    if stored.get("format") != name:
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        raise _ArgumentError(
            f"{str(text)[:40]!r} is not {what}; pass the text that {writer} returned{hint}"
        )
    if type(version := stored.get("version")) is not int:
        raise _ArgumentError(
            f"the version of {what} is {version!r:.40}; write a whole number such as {newest}"
        )
    if not 1 <= version <= newest:
        raise _ArgumentError(
            f"this is {what} in format {version}, and this Tessella reads formats up to {newest}; "
            "upgrade Tessella"
        )
    return stored


def _mistake(error: json.JSONDecodeError) -> str:
    """Says where the text stops being JSON, and how to mend it."""
    where = f"line {error.lineno} is not, at column {error.colno}"
    before, after = error.doc[: error.pos + 1].rstrip("}] \t\r\n"), error.doc[error.pos :]
    if before.endswith(",") and after.lstrip(", \t\r\n").startswith(("}", "]")):
        return f"{where}; remove the last comma of line {before.count(chr(10)) + 1}"
    return f"{where} ({error.msg}); mend it, or write the file again"
