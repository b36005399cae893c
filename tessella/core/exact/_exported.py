"""Refuses the values of an exported function under `values="chip"`. Its cycles can still be had."""

from typing import Any

from jax.extend.core import Var

from tessella.core._emit import is_outline
from tessella.core._primitive import Linear, equation_of
from tessella.errors import UnsupportedError


class _OnlyPriced(Linear):
    """Hands an array on in a program that is only read, and stops one that would be run."""

    primitive_name = "only_priced"

    def values(self, *operands: Any) -> Any:
        raise UnsupportedError(
            "an exported function has no jaxpr, so offload cannot give it the chip's values; "
            "offload the function itself, export the offloaded function, or pass values='xla' to "
            "keep its own values and only price it"
        )

    def in_float32(self, *operands: Any) -> Any:
        return operands

    def lower(self, ctx: Any, *args: Any) -> Any:
        return args if is_outline(ctx) else self.values(*args)


def only_priced(eqn: Any) -> list[Any]:
    """Returns a call of an exported function, and the equations that guard its results."""
    own = [Var(each.aval) for each in eqn.outvars]
    guard = equation_of(_OnlyPriced(), eqn).replace(effects=frozenset())
    guards = (guard.replace(invars=[x], outvars=[y]) for x, y in zip(own, eqn.outvars, strict=True))
    return [eqn.replace(outvars=own), *guards]
