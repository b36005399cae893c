"""Reads `--policy`: a file, a list of settings, or a policy as `tune` prints it."""

import ast
import re
from typing import Any

import tessella as ts
from tessella._files import user_path
from tessella.compiler._policy import FLAGS, OPTIONS
from tessella.errors import _ArgumentError

_LONGEST_FILE = 2**24
_PRINTED = re.compile(r"(\w+\.)?Policy\(")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_policy(text: str) -> ts.Policy:
    if text.lstrip().startswith("{"):
        return ts.Policy.from_json(text)
    if _PRINTED.match(text.strip()):
        return _as_printed(text.strip())
    if "=" not in text or user_path(text).exists():
        return _from_file(text)
    settings: dict[str, Any] = {}
    for part in filter(str.strip, text.split(",")):
        name, _, value = (word.strip(" \t\r\n'\"") for word in part.partition("="))
        name = _checked_name(name.lower().replace("-", "_"))
        settings[name] = _TRUTHS.get(value.lower(), value) if name in FLAGS else value
    return ts.Policy(**settings)


def _from_file(path: str) -> ts.Policy:
    with user_path(path).open("rb") as file:
        try:
            return ts.Policy.from_json(file.read(_LONGEST_FILE))
        except _ArgumentError as error:
            raise _ArgumentError(f"in {path}, {error}") from None


def _checked_name(name: Any) -> str:
    if name not in (known := (*OPTIONS, "norm")):
        raise _ArgumentError(f"a policy has no setting {name!r}; use {', '.join(known)}")
    return str(name)


def _as_printed(text: str) -> ts.Policy:
    """The text is parsed, and never run."""
    try:
        return _of_call(ast.parse(text, mode="eval").body)
    except (SyntaxError, AttributeError, RecursionError):
        raise _ArgumentError(
            f"{text[:60]!r} is not a whole policy; copy one as tune prints it, in double quotes"
        ) from None


def _of_call(call: Any) -> ts.Policy:
    settings: dict[str, Any] = {}
    for keyword in call.keywords:
        if keyword.arg == "overrides":
            overrides = zip(keyword.value.keys, keyword.value.values, strict=True)
            settings["overrides"] = {key.value: _of_call(each) for key, each in overrides}
        else:
            is_constant = isinstance(keyword.value, ast.Constant)
            value = keyword.value.value if is_constant else ast.unparse(keyword.value)
            settings[_checked_name(keyword.arg)] = value
    if call.args:
        raise SyntaxError("a policy's settings have names")
    return ts.Policy(**settings)
