"""The JAX ops that a primitive stands for."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun
from jax.lax import DotAlgorithm, DotAlgorithmPreset

_MOST_COMPARED = 2**16
"""The elements of an array that is known by its contents. A table of a bfloat16 function fits."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    """A closed jaxpr, which JAX must not take for a function that the primitive calls.

    Those of a model's layers are equal, so each is lowered and compiled once.
    """

    closed: Any
    ignored: tuple[str, ...] = ()
    """The parameters of its equations that may differ between equal bodies."""

    @classmethod
    def of(cls, fn: Callable[..., Sequence[Any]], *operands: Any) -> "Body":
        return cls(jax.make_jaxpr(fn)(*map(jax.typeof, operands)))

    def __call__(self, *operands: Any) -> list[Any]:
        return list(jaxpr_as_fun(self.closed)(*operands))

    def for_values(self) -> "Body":
        """Each call of a function with a custom derivative has a rule that equals no other."""
        return Body(self.closed, ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"))

    def without_algorithms(self) -> "Body":
        """Returns it without its products' algorithms, most of which JAX 0.10's CPU refuses."""

        def plain(eqn: Any) -> Any:
            is_named = isinstance(eqn.params.get("precision"), DotAlgorithm | DotAlgorithmPreset)
            return eqn.replace(params=eqn.params | {"precision": None}) if is_named else eqn

        jaxpr = self.closed.jaxpr.replace(eqns=[plain(eqn) for eqn in self.closed.eqns])
        return Body(ClosedJaxpr(jaxpr, self.closed.consts), self.ignored)

    def of_some(self, operands: Sequence[Any], chosen: Sequence[bool]) -> tuple[Any, Any]:
        """As a function of the chosen operands alone, and those."""

        def with_the_others(*changed: Any) -> Any:
            new = iter(changed)
            return self(*(next(new) if own else x for x, own in zip(operands, chosen, strict=True)))

        return with_the_others, tuple(itertools.compress(operands, chosen))

    @functools.cached_property
    def _key(self) -> tuple[int, Hashable]:
        key = _structure(self.ignored, self.closed)
        return hash(key), key

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._key == other._key

    def __repr__(self) -> str:
        return f"{len(self.closed.eqns)} ops"


def _structure(ignored: tuple[str, ...], value: Any) -> Hashable:
    """Leaves out names and source lines."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        consts = map(_of_array, getattr(value, "consts", ()))
        return _of_jaxpr(ignored, getattr(value, "jaxpr", value)), *consts
    if isinstance(value, tuple | list):
        return tuple(_structure(ignored, each) for each in value)
    try:
        hash(value)
    except TypeError:  # an array, or on JAX 0.10 a custom derivative's rule
        return id(value)
    key: Hashable = value
    return key


def _of_array(value: Any) -> Hashable:
    """A small one is known by its contents, and any other by its identity."""
    aval = jax.typeof(value)
    is_numbers = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    if not is_numbers or isinstance(value, jax.core.Tracer) or aval.size > _MOST_COMPARED:
        return id(value)
    return aval, np.asarray(value).tobytes()


def _of_jaxpr(ignored: tuple[str, ...], jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if not isinstance(var, Literal):
            return var.aval, numbers.setdefault(var, len(numbers))
        return var.aval, _of_array(var.val)

    def equation(eqn: Any) -> Hashable:
        params = _structure(
            ignored, [each for each in eqn.params.items() if each[0] not in ignored]
        )
        return eqn.primitive, params, *map(atom, (*eqn.invars, *eqn.outvars))

    arguments = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return arguments, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))
