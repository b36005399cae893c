"""The registry of rules, and what all of them share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tessella.frontends.torch._arrays import narrowed

Type = jax.ShapeDtypeStruct
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    reads_constants: bool
    reads_strides: bool


_RULES: dict[str, Rule] = {}


def rule(
    *names: str, reads_constants: bool = False, reads_strides: bool = False
) -> Callable[[Function], Function]:
    """Registers a rule for ops such as `add`, `max.dim` or `prims.iota`.

    Args:
        names: one without an overload stands for all of that op's.
        reads_constants: the rule gets a `Known` for each constant tensor, and not an array.
        reads_strides: it also gets `stored`, the strides and the offset of its first operand.
    """

    def register(function: Function) -> Function:
        _RULES.update(dict.fromkeys(names, Rule(function, reads_constants, reads_strides)))
        return function

    return register


def rule_for(op: Any) -> Rule | None:
    namespace = getattr(op, "namespace", None)
    if namespace is None or (hasattr(op, "_schema") and op._schema.is_mutable):
        return None
    name = op.__name__ if namespace == "aten" else f"{namespace}.{op.__name__}"
    return _RULES.get(name) or _RULES.get(name.rpartition(".")[0])


class Known:
    """A constant tensor, during one call of a program."""

    def __init__(self, elements: np.ndarray, shape: tuple[int, ...]) -> None:
        self.elements, self.shape, self.dtype = elements, shape, elements.dtype
        self.ndim = len(shape)

    @property
    def value(self) -> np.ndarray:
        return np.broadcast_to(self.elements, self.shape)

    @functools.cached_property
    def array(self) -> jax.Array:
        return jnp.broadcast_to(self.elements, self.shape)


def staged(x: Any) -> Any:
    return x.array if isinstance(x, Known) else x


def cast(x: Any, dtype: Any) -> Any:
    """Returns an array or a Python number in that dtype. As in torch, a narrow integer wraps."""
    if isinstance(x, jax.Array):
        return x.astype(dtype)
    number = narrowed(x, "a number") if np.dtype(dtype) == np.int32 else np.asarray(x)
    with np.errstate(over="ignore", invalid="ignore"):
        return number.astype(dtype)


def is_half(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and np.dtype(dtype).itemsize < 4


def widened(x: jax.Array) -> jax.Array:
    """Torch's kernels compute on 16-bit floats in float32, and round once."""
    return x.astype(jnp.float32) if is_half(x.dtype) else x


def along(x: jax.Array, axis: int, ndim: int) -> jax.Array:
    """Returns a vector shaped so that it broadcasts along that axis."""
    return x.reshape([-1 if each == axis % ndim else 1 for each in range(ndim)])
