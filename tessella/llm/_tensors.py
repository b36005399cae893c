"""Reads safetensors files by Hugging Face's names. Nothing is unpickled, and no code is run."""

import re
import warnings
from typing import Any

import numpy as np

from tessella.errors import UnsupportedError, _ArgumentError
from tessella.frontends._extras import extra
from tessella.frontends.hub._checkpoint import Checkpoint, damaged
from tessella.frontends.hub._weight_files import weight_files

_WRAPPERS = re.compile(r"^((transformer|model|language_model)\.)+")
_NO_PART_OF_THE_LOGITS = re.compile(
    r"^(vision_tower|multi_modal_projector)\.|\.attn\.(masked_)?bias$|rotary_emb\.|cross_?att"
)
HEAD = "lm_head.weight"


class Tensors:
    """Those of one checkpoint, which may be in shards. Each is read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source = checkpoint.name
        self._places: dict[str, tuple[Any, str]] = {}
        self._used: set[str] = set()
        safetensors = extra("safetensors")
        for path in weight_files(checkpoint):
            try:
                file = safetensors.safe_open(path, "numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise damaged(path, error) from None
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                usual = _WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")
                self._places[usual] = file, name

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *shape: int) -> np.ndarray:
        together = "check that its config.json and its weights belong together"
        if name not in self._places:
            raise _ArgumentError(f"{self._source} lacks weights, such as {name}; {together}")
        file, own_name = self._places[name]
        header = file.get_slice(own_name)
        if (dtype := header.get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UnsupportedError(f"{name} of {self._source} is {dtype}; use unquantised weights")
        if shape and (found := tuple(header.get_shape())) != shape:
            raise _ArgumentError(f"{name} of {self._source} is {found}, not {shape}; {together}")
        self._used.add(name)
        return np.asarray(file.get_tensor(own_name)).astype(np.float32)

    def ends(self, words: str, *, is_tied: bool) -> tuple[str, str]:
        """The embedding's name and the head's. As in Transformers, both count if stored."""
        if not is_tied or (words in self and HEAD in self):
            return words, HEAD
        return (HEAD, HEAD) if HEAD in self else (words, words)

    def check_all_used(self, layers: str) -> None:
        """Refuses what is left in a part that was read, and warns of any other."""

        def owner(name: str) -> tuple[str, ...]:
            return tuple(name.split(".")[: 2 if name.startswith(f"{layers}.") else 1])

        left = sorted(n for n in self._places.keys() - self._used if not _is_harmless(n))
        owners = set(map(owner, self._used))
        if within := [self._places[name][1] for name in left if owner(name) in owners]:
            raise UnsupportedError(
                f"{self._source} has {_some(within)}, which its config.json has no place for; "
                "correct the config, or remove what is not needed"
            )
        if left:
            names = _some([self._places[name][1] for name in left])
            warnings.warn(
                f"{self._source} has {names}, which its decoder does not use", stacklevel=5
            )


def _is_harmless(name: str) -> bool:
    return bool(_NO_PART_OF_THE_LOGITS.search(name))


def _some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more tensors" * (len(names) > 1)
