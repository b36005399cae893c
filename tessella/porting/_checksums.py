"""What a port compares each launch's results with, to name the first that differs."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from tessella.compiler.plan._ir import Launch
from tessella.core._stored import Array
from tessella.porting._weights import rounded
from tessella.porting.harness import checksum as checksum_of


def checksum(launch: Launch, y: Array, value: Any) -> int | None:
    """Returns None for a launch that only moves values which a later one is yet to round."""
    value = jnp.asarray(value)
    value = value[tuple(map(slice, y.extent))] if y.is_broadcast else value
    has_recipe = launch.bound and launch.bound.has_recipe
    if "float" not in y.dtype or has_recipe:
        return checksum_of(np.asarray(value))
    stored = np.asarray(rounded(value, y.format))
    is_as_stored = np.array_equal(stored, value) and not any(x.is_weight for x in launch.inputs)
    return checksum_of(stored) if launch.op.rounds or is_as_stored else None
