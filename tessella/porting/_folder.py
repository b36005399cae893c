"""Writes a port's folder, whole or not at all."""

import contextlib
import hashlib
import json
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from tessella._files import PathLike, parsed_json, user_path
from tessella.errors import _ArgumentError

MODEL, HARNESS, DESCRIPTION = "model.py", "harness.py", "port.json"
KERNELS, WEIGHTS, EXAMPLE = "kernels.py", "weights.npz", "example.npz"
_FILES = (MODEL, HARNESS, KERNELS, WEIGHTS, EXAMPLE, DESCRIPTION)
_LEFT_BY_PROGRAMS = ("__pycache__", ".DS_Store")


def checked_folder(folder: PathLike) -> pathlib.Path:
    """Raises unless the folder is new, is empty, or holds a port that nobody has changed."""
    path = user_path(folder)
    if not _nearest(path).is_dir():
        raise _ArgumentError(
            f"{str(_nearest(path))!r} is a file or a broken link; name a new folder for the port"
        )
    names = {each.name for each in path.iterdir()} if path.is_dir() else set()
    if others := sorted(names - {*_LEFT_BY_PROGRAMS, *_unchanged(path)}):
        listed = ", ".join(map(repr, others[:3])) + ", ..." * (len(others) > 3)
        raise _ArgumentError(
            f"{str(path)!r} holds files that Tessella did not write, or that have been changed "
            f"since ({listed}); name a new or an empty folder"
        )
    return path


def write_description(folder: pathlib.Path, description: dict[str, Any]) -> None:
    """Adds to it what tells a later `port` that no file has been changed."""
    text = json.dumps(description | {"files": _digests(folder, description)}, indent=1)
    (folder / DESCRIPTION).write_text(text, encoding="utf-8")


def _digests(folder: pathlib.Path, description: dict[str, Any]) -> dict[str, str]:
    found = {DESCRIPTION: hashlib.sha256(json.dumps(description).encode()).hexdigest()}
    for path in (folder / name for name in _FILES[:-1] if (folder / name).is_file()):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _unchanged(folder: pathlib.Path) -> list[str]:
    try:
        description = dict(parsed_json((folder / DESCRIPTION).read_bytes()))
        written = dict(description.pop("files"))
    except (OSError, ValueError, TypeError, KeyError):
        return []
    return [name for name, own in _digests(folder, description).items() if written.get(name) == own]


@contextlib.contextmanager
def drafted(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a folder to write into. Its files move to the real one only if all goes well."""
    with tempfile.TemporaryDirectory(prefix=".port-", dir=_nearest(folder)) as draft:
        yield pathlib.Path(draft)
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            if (written := pathlib.Path(draft, name)).exists():
                os.replace(written, folder / name)
            else:  # the port that this one replaces may have had it
                (folder / name).unlink(missing_ok=True)


def _nearest(path: pathlib.Path) -> pathlib.Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
