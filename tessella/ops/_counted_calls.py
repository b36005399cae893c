"""Calling a user's function so that its cycles can be counted."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.errors import _ArgumentError
from tessella.kernels._request import Request
from tessella.ops._arrays import ARRAY_TYPES, as_array
from tessella.ops._clock._hlo import MEASURE_SCOPE
from tessella.ops._counter_primitive import PROFILE_SCOPE, Total, cycle_count_p


def check_callable(fn: object, caller: str) -> None:
    if not callable(fn):
        raise _ArgumentError(
            f"{caller} takes a function, not {type(fn).__name__}; write {caller}(fn)(*args)"
        )


@jax.tree_util.register_pytree_node_class
class Arguments:
    """A call's arguments, as a pytree in which all that is not an array is static."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        leaves, self._structure = jax.tree.flatten((tuple(args), kwargs))
        self._arrays = [leaf if isinstance(leaf, ARRAY_TYPES) else None for leaf in leaves]
        # With its text, because 1, 1.0 and True are equal, as are 0.0 and -0.0.
        self._static = tuple(
            (leaf, repr(leaf) if isinstance(leaf, numbers.Number) else "")
            for leaf in leaves
            if not isinstance(leaf, ARRAY_TYPES)
        )

    def apply(self, fn: Callable[..., Any]) -> Any:
        static = (leaf for leaf, _ in self._static)
        leaves = [next(static) if array is None else array for array in self._arrays]
        args, kwargs = jax.tree.unflatten(self._structure, leaves)
        return fn(*args, **kwargs)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._arrays, (self._structure, self._static)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Sequence[Any]) -> "Arguments":
        arguments = object.__new__(cls)
        arguments._arrays, (arguments._structure, arguments._static) = list(arrays), static
        return arguments


def counting(
    fn: Callable[..., Any], tallied: tuple[Request, ...] = ()
) -> Callable[[Arguments, Device], tuple[Any, jax.Array]]:
    """Runs `fn` in a jit of its own, and returns its result with the words of a `Total`."""

    def scope(arguments: Arguments, device: Device) -> tuple[Any, jax.Array]:
        with _catalog.default_device(device):
            leaves, structure = jax.tree.flatten(arguments.apply(fn))
        arrays = [as_array("the function's result", leaf) for leaf in leaves]
        *passed, words = cycle_count_p.bind(*arrays, counter=Total(device, tallied))
        return jax.tree.unflatten(structure, passed), words

    scope.__name__ = scope.__qualname__ = PROFILE_SCOPE if tallied else MEASURE_SCOPE
    jitted = jax.jit(scope, static_argnums=1)

    def count(arguments: Arguments, device: Device) -> tuple[Any, jax.Array]:
        with jax.disable_jit(False):
            result, words = jitted(arguments, device)
        return result, words

    return count
