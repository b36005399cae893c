"""Calls a `lax` primitive through its function, whose parameters change less than `bind`'s."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

_SPELLED_OTHERWISE: dict[str, Callable[..., Any]] = {
    "copy": jnp.copy,
    "iota": lax.broadcasted_iota,
    "concatenate": lambda *operands, dimension: lax.concatenate(operands, dimension),
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
}
_IMPLIED = ("weak_type", "update_jaxpr", "update_consts")
"""The function works these out for itself."""


def applied(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """A Python number, traced or not, takes the dtype of the last array."""
    is_number = [jax.typeof(each).weak_type for each in operands]
    dtypes = [x.dtype for x, weak in zip(operands, is_number, strict=True) if not weak]
    if dtypes and dtypes[-1] != jnp.bool:
        operands = tuple(
            jnp.asarray(x, jnp.result_type(dtypes[-1], x)) if weak else x
            for x, weak in zip(operands, is_number, strict=True)
        )
    name = primitive.name.replace("-", "_")
    function = _SPELLED_OTHERWISE.get(name, getattr(lax, name, None))
    if function and getattr(lax, f"{name}_p", None) is primitive:
        given = {k: v for k, v in params.items() if v is not None and k not in _IMPLIED}
        if given.keys() <= inspect.signature(function).parameters.keys():
            return function(*operands, **given)
    results = primitive.bind(*operands, **params)
    return tuple(results) if primitive.multiple_results else results
