"""Writes a port's weights, one at a time, in the formats that the card holds them in."""

import functools
import zipfile
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.core._ttnn_text import dtype_text
from tessella.core.exact._chip import on_host, widened
from tessella.porting._statements import Path


class Weights:
    """Each is stored under its place in `listed`, since a name may be any text."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.listed: list[dict[str, Any]] = []
        self._paths: dict[Hashable, Path] = {}
        self._tensors: set[Path] = set()
        self._modules: set[Path] = set()

    def add(
        self, key: Hashable, wanted: Path, make: Callable[[], Any], dtype: str, layout: str
    ) -> Path:
        """Returns the weight's keys. It is made and written only the first time that it is met.

        Args:
            layout: `tiled`, `row_major` or `host`.
        """
        if (key, dtype, layout) not in self._paths:
            self._paths[key, dtype, layout] = path = self._unused(wanted)
            with self._archive.open(f"{len(self.listed)}.npy", "w", force_zip64=True) as file:
                np.save(file, _stored(make(), dtype))
            name = dtype_text(dtype).removeprefix("ttnn.")
            self.listed.append({"keys": path, "dtype": name, "layout": layout})
        return self._paths[key, dtype, layout]

    def _unused(self, wanted: Path) -> Path:
        """A tensor's keys can be neither another's nor the start of another's."""
        path: Path = ()
        for key in wanted[:-1]:
            while (*path, key) in self._tensors:
                key += "_"
            self._modules.add(path := (*path, key))
        name, count = wanted[-1], 1
        while (*path, name) in self._tensors or (*path, name) in self._modules:
            name = f"{wanted[-1]}_{(count := count + 1)}"
        self._tensors.add((*path, name))
        return *path, name


@functools.partial(jax.jit, static_argnums=1)
def rounded(x: jax.Array, dtype: str) -> jax.Array:
    """Returns the float32 values that the host makes of floats in that format."""
    return on_host(widened(x), dtype)


def _stored(x: Any, dtype: str) -> np.ndarray:
    """NumPy has no bfloat16, so its bits are uint16. A block float's values are bfloat16's."""
    if "int" in dtype:
        return np.asarray(x, np.int32)
    values = np.asarray(rounded(jnp.asarray(x), "bfloat16" if dtype == "bool" else dtype))
    return values if dtype == "float32" else np.ascontiguousarray(values).view(np.uint16)[..., 1::2]
