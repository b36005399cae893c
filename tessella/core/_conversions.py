"""Converting values to a storage format, on the host or on a Tensix chip."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tessella.chips._formats import BLOCK_FLOATS
from tessella.numerics._alu import XlaAlu
from tessella.numerics._block_float import round_on_device, round_on_host


def converted(x: Any, name: str, *, on_device: bool) -> Any:
    """A block float's values keep x's dtype, if that is float32 or bfloat16."""
    keeps_dtype = name in BLOCK_FLOATS and x.dtype.name in ("float32", "bfloat16")
    dtype = x.dtype if keeps_dtype else jnp.dtype("float32" if name in BLOCK_FLOATS else name)
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=dtype)
    if name not in BLOCK_FLOATS and not on_device:
        return x.astype(dtype)
    return _rounded(x.astype(jnp.float32), name, on_device).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
@functools.partial(jax.jit, static_argnums=(1, 2))
def _rounded(x: jax.Array, name: str, on_device: bool) -> Any:
    alu = XlaAlu(on_cpu=False)
    if name in BLOCK_FLOATS:
        return (round_on_device if on_device else round_on_host)(alu, x, name)
    if name == "float32":
        return x
    # The chip's typecast flushes denormals, and drops the sign of zero.
    flushed = jnp.where(abs(x) < jnp.finfo(jnp.float32).tiny, 0, x)
    return alu.seal(flushed.astype(name)).astype(jnp.float32)


@_rounded.defjvp
def _straight_through(name: str, on_device: bool, primals: Any, tangents: Any) -> Any:
    return _rounded(primals[0], name, on_device), tangents[0]
