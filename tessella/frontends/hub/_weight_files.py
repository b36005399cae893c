"""Finds a checkpoint's weights. Only safetensors files count, so nothing is ever unpickled."""

import pathlib

from tessella.errors import UnsupportedError
from tessella.frontends.hub._checkpoint import (
    Checkpoint,
    MissingFileError,
    UnreachableError,
    damaged,
    read_json,
)

_WEIGHTS, _INDEX = ".safetensors", ".safetensors.index.json"


def weight_files(checkpoint: Checkpoint) -> list[pathlib.Path]:
    """Returns the paths of its safetensors files, which are downloaded if need be."""
    if (named := checkpoint.config.get("transformers_weights")) is None:
        path = _usual_file(checkpoint)
    else:
        _check_suffix(f"transformers_weights of {checkpoint.name}", named, _WEIGHTS, _INDEX)
        path = checkpoint.fetch(named)
    if not path.name.endswith(_INDEX):
        return [path]
    shards = read_json(path).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise damaged(path, "it has no weight_map")
    for name in shards.values():
        _check_suffix(f"a shard in {path}", name, _WEIGHTS)
    # As in Transformers, their names start at the checkpoint's folder, wherever the index is.
    return [checkpoint.fetch(name) for name in sorted(set(shards.values()))]


def _usual_file(checkpoint: Checkpoint) -> pathlib.Path:
    """Returns the one file of weights, or else the index of shards."""
    errors = []
    for suffix in (_WEIGHTS, _INDEX):
        try:
            return checkpoint.fetch(f"model{suffix}")
        except MissingFileError as error:
            errors.append(error)
    refusals = [error for error in errors if isinstance(error, UnreachableError)]
    if len(refusals) > 1:
        raise UnreachableError(f"{refusals[0]}. Nor did it give model{_INDEX}") from refusals[1]
    raise (refusals or errors)[0]


def _check_suffix(subject: str, name: object, *suffixes: str) -> None:
    if not isinstance(name, str) or not name.endswith(suffixes):
        raise UnsupportedError(
            f"{subject} is {name!r:.80}, and nothing is unpickled; name a file that ends in "
            f"{' or '.join(suffixes)}"
        )
