"""Storage formats by name: JAX's dtypes, and Tensix's block floats, which JAX lacks."""

import dataclasses
from typing import Any

import jax.numpy as jnp

BLOCK = 16
"""Neighbours in a row that share an exponent."""


@dataclasses.dataclass(frozen=True, repr=False)
class BlockFloat:
    """A sign and a magnitude for each element, and one 8-bit exponent for each 16."""

    name: str
    magnitude_bits: int

    def __repr__(self) -> str:
        return self.name


bfloat8_b = BlockFloat("bfloat8_b", 7)
bfloat4_b = BlockFloat("bfloat4_b", 3)
BLOCK_FLOATS = {each.name: each for each in (bfloat8_b, bfloat4_b)}


def format_name(data_format: Any) -> str:
    """Empty if it is no format."""
    if isinstance(data_format, str | BlockFloat) and str(data_format) in BLOCK_FLOATS:
        return str(data_format)
    try:
        return str(jnp.dtype(data_format).name)
    except TypeError:
        return ""


def size_in_bytes(elements: int, name: str) -> int:
    if name in BLOCK_FLOATS:
        return elements * (1 + BLOCK_FLOATS[name].magnitude_bits) // 8 + elements // BLOCK
    return elements * int(jnp.dtype(name).itemsize)


def value_dtype(name: str) -> Any:
    """A dtype that holds the format's values exactly."""
    return jnp.dtype("float32" if name in BLOCK_FLOATS else name)
