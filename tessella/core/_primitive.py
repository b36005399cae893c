"""The one way in which Tessella defines a primitive."""

import abc
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from tessella._frozen import Frozen
from tessella._jax_versions import register_dce
from tessella.core._checks import CheckedPrimitive
from tessella.core._emit import lower_tagged
from tessella.core._tags import Tag

# Locations then start at the caller's line, even in a program that is exported before any profile.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)

Batched = tuple[Sequence[Any], Sequence[int | None]]
"""A batch's results, and the axis that it has in each."""
Pair = tuple[Sequence[Any], Sequence[Any]]
"""Results, and their tangents."""

_primitives: dict[str, Primitive] = {}


class Rules(Frozen, abc.ABC):
    """The one parameter of a pure primitive, whose rules are its methods."""

    @property
    @abc.abstractmethod
    def primitive_name(self) -> str: ...

    @property
    def hands_on(self) -> bool:
        """If so, a NaN among its results is not its doing."""
        return False

    def bind(self, *operands: Any) -> list[jax.Array]:
        return list(primitive(self.primitive_name).bind(*operands, op=self))

    def run(self, *operands: Any) -> Sequence[Any]:
        """Outside jit."""
        with jax.disable_jit(False):
            return list(_compiled(self)(*operands))

    def check(self, *avals: Any) -> None:
        """Raises, while a call is traced, if it cannot run."""

    def result_types(self, *avals: Any) -> Sequence[Any]:
        return list(jax.make_jaxpr(self.values)(*avals).out_avals)

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        raise NotImplementedError(f"{self.primitive_name} has cycles, and no values")

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array] | None:
        """Its values without the chip's roundings, if it has such. No operand is narrower."""
        return None

    def tag(self, ctx: mlir.LoweringRuleContext) -> Tag | None:
        """What the lowered program says that it is."""
        return None

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        if (tag := self.tag(ctx)) is None:
            return mlir.lower_fun(self.values)(ctx, *args)
        return lower_tagged(ctx, args, tag, self.values)

    @abc.abstractmethod
    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched: ...

    @abc.abstractmethod
    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair: ...

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        raise NotImplementedError(f"{self.primitive_name} is not linear, so it has no transpose")

    def pruned(self, used: Sequence[bool]) -> Self | None:
        """With only some of its results, if it can leave the others out."""
        return None

    def dce(self, used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
        with eqn.ctx.manager:
            if any(used) and not all(used) and (pruned := self.pruned(used)):
                outvars = list(itertools.compress(eqn.outvars, used))
                eqn = eqn.replace(outvars=outvars, params={"op": pruned})
        return [any(used)] * len(eqn.invars), eqn if any(used) else None


class Linear(Rules):
    """Of one array, which it hands on unless `values` says otherwise. Call it to bind it."""

    hands_on = True

    def __call__(self, x: Any) -> Any:
        return x if is_zero(x) or self.is_idle(x) else self.bind(x)[0]

    def is_idle(self, x: Any) -> bool:
        return False

    def for_batch(self, x: Any) -> "Linear":
        """For an x that has a batch along its first axis."""
        return self

    def reverse(self, aval: Any) -> "Linear":
        """Its transpose, for an operand of this type."""
        return self

    def result_types(self, *avals: Any) -> Sequence[Any]:
        return avals

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        x = jnp.moveaxis(operands[0], dims[0], 0)
        return [self.for_batch(x)(x)], [0]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        return [self(*primals)], [self(*tangents)]

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        return [
            None if is_zero(each) else self.reverse(operands[0].aval)(each) for each in cotangents
        ]


def primitive(name: str, *, lowers_in_place: bool = False) -> Primitive:
    """The one of that name. With `lowers_in_place`, it sees the block that it is emitted into."""
    if name in _primitives:
        return _primitives[name]
    made: Primitive = CheckedPrimitive(name)
    made.multiple_results = True
    made.def_impl(_eagerly)
    made.def_abstract_eval(lambda *avals, op: op.check(*avals) or op.result_types(*avals))
    mlir.register_lowering(made, _lowering, cacheable=not lowers_in_place)
    batching.primitive_batchers[made] = lambda operands, dims, op: op.batched(operands, dims)
    ad.primitive_jvps[made] = lambda primals, tangents, op: op.jvp(primals, tangents)
    ad.primitive_transposes[made] = lambda given, *operands, op: op.transpose(given, *operands)
    register_dce(made, lambda used, eqn: eqn.params["op"].dce(used, eqn))
    return _primitives.setdefault(name, made)


def equation_of(op: Rules, like: Any) -> Any:
    """Returns the equation with that op's primitive in place of its own."""
    return like.replace(primitive=primitive(op.primitive_name), params={"op": op})


def _eagerly(*operands: Any, op: Rules) -> Sequence[Any]:
    sought = {"nan": jax.debug_nans.value, "inf": jax.debug_infs.value}
    if not any(sought.values()):
        return op.run(*operands)
    # A jit that finds such a value runs its function again eagerly, which would never end.
    with jax.debug_nans(False), jax.debug_infs(False):
        results = op.run(*operands)
        # Widened, since JAX 0.10 takes FP4's largest number for an infinity.
        floats = [x.astype("f") for x in results if jnp.issubdtype(x.dtype, jnp.floating)]
        for name, test in (("nan", jnp.isnan), ("inf", jnp.isinf)):
            if sought[name] and any(test(each).any() for each in floats):
                where = op.primitive_name
                raise FloatingPointError(f"invalid value ({name}) encountered in {where}")
    return results


def _lowering(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    return params["op"].lower(ctx, *args)


@functools.lru_cache(maxsize=4096)
def _compiled(op: Rules) -> Any:
    return jax.jit(functools.partial(primitive(op.primitive_name).bind, op=op))


def is_zero(tangent: object) -> bool:
    return isinstance(tangent, ad.Zero)


def zero_like(value: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())
