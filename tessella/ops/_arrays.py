"""Turning a user's argument into a JAX array, and asking about its shape."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.arrays._placement import is_placed
from tessella.errors import _ArgumentError

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def as_array(name: str, value: Any) -> jax.Array:
    array = value.array if is_placed(value) else value
    if isinstance(array, jax.Array):
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        raise _ArgumentError(
            f"{name} is only a shape, {array.shape}; pass it through profile or jax.eval_shape"
        )
    try:
        return jnp.asarray(array)
    except (TypeError, ValueError):
        what = f"NumPy {array.dtype}" if isinstance(array, np.ndarray) else type(array).__name__
        raise _ArgumentError(
            f"{name} is a {what}; pass a JAX or NumPy array of numbers, or a placed array"
        ) from None


def is_symbolic(shape: Sequence[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))
