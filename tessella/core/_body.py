"""The JAX ops that a primitive stands for."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    """A closed jaxpr, which JAX must not take for a function that the primitive calls.

    Those of a model's layers are equal, so each is lowered and compiled once.
    """

    closed: Any

    @classmethod
    def of(cls, fn: Callable[..., Sequence[Any]], *operands: Any) -> "Body":
        return cls(jax.make_jaxpr(fn)(*map(jax.typeof, operands)))

    def __call__(self, *operands: Any) -> list[Any]:
        return list(jaxpr_as_fun(self.closed)(*operands))

    def of_some(self, operands: Sequence[Any], chosen: Sequence[bool]) -> tuple[Any, Any]:
        """As a function of the chosen operands alone, and those."""

        def with_the_others(*changed: Any) -> Any:
            new = iter(changed)
            return self(*(next(new) if own else x for x, own in zip(operands, chosen, strict=True)))

        return with_the_others, tuple(itertools.compress(operands, chosen))

    @functools.cached_property
    def _key(self) -> tuple[int, Hashable]:
        key = _structure(self.closed)
        return hash(key), key

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._key == other._key

    def __repr__(self) -> str:
        return f"{len(self.closed.eqns)} ops"


def _structure(value: Any) -> Hashable:
    """Leaves out names and source lines. An array is known by its identity."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _of_jaxpr(getattr(value, "jaxpr", value)), *map(id, getattr(value, "consts", ()))
    if isinstance(value, tuple | list):
        return tuple(map(_structure, value))
    return value if isinstance(value, Hashable) else id(value)


def _of_jaxpr(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if not isinstance(var, Literal):
            return var.aval, numbers.setdefault(var, len(numbers))
        return var.aval, id(var.val) if np.ndim(var.val) else np.asarray(var.val).tobytes()

    def equation(eqn: Any) -> Hashable:
        params = tuple((name, _structure(value)) for name, value in eqn.params.items())
        return eqn.primitive, params, *map(atom, (*eqn.invars, *eqn.outvars))

    arguments = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return arguments, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))
