"""Ops that are priced as they are written, and have the values of their kernel.

A transformation is applied to the ops, and its result is bound to kernels again. So derivatives
run on the same kernels.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir

from tessella.chips._formats import BLOCK_FLOATS
from tessella.core import _meshes
from tessella.core._body import Body
from tessella.core._checkpoints import saveable_if_dots
from tessella.core._emit import lower_in_place_of
from tessella.core._priced import Priced
from tessella.core._primitive import Batched, Linear, Pair, Rules, is_zero, zero_like
from tessella.core._scope import Settings
from tessella.core._stock import LAYOUT
from tessella.core._tags import MODELLED, Computed
from tessella.core.exact._as_written import loaded_as
from tessella.core.exact._chip import BoundKernel
from tessella.core.exact._held import UNKNOWN, Held
from tessella.core.graph._widened import in_float32


class Exact(Rules):
    body: Body
    kernel: BoundKernel | None
    """If None, the body has a derivative rule of its own, and only that is left to be bound."""
    settings: Settings
    held: tuple[Held, ...]
    computed: Computed | None = None
    """What was settled for the kernel, which its tag takes to the second stage."""
    as_called: Priced | None = None
    """A public kernel with its options open, for an `offload` around it to settle."""

    @property
    def priced(self) -> Priced | None:
        """The fused kernel that the body is, if it is nothing else."""
        eqns = self.body.closed.eqns
        op = eqns[0].params.get("op") if len(eqns) == 1 else None
        return op if isinstance(op, Priced) and op.recipe else None

    @property
    def primitive_name(self) -> str:
        return self.priced.primitive_name if self.priced else "on_chip"

    def result_types(self, *avals: Any) -> Sequence[Any]:
        return list(self.body.closed.out_avals)

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        results: Sequence[jax.Array] = (self.kernel or self.body)(*operands)
        return results

    def run(self, *operands: Any) -> Sequence[Any]:
        avals = tuple(map(jax.typeof, operands))
        if self.kernel is None or any(each.sharding.mesh.explicit_axes for each in avals):
            return super().run(*operands)
        with jax.disable_jit(False):
            return self.kernel.run(avals, operands)

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return list(in_float32((self.priced or self).body.for_values(), *operands))

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        if self.computed is None:
            return super().lower(ctx, *args)
        values = _meshes.with_free_sharding(ctx, self.values)
        if self.priced:
            return self.priced.lower_bound(ctx, args, self.computed, values)
        return lower_in_place_of(ctx, args, self.computed, self.body.without_algorithms(), values)

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        operands = [jnp.moveaxis(x, d, 0) if d else x for x, d in zip(operands, dims, strict=True)]
        axes = tuple(None if dim is None else 0 for dim in dims)
        held = [
            own if dim is None else own.batched() for own, dim in zip(self.held, dims, strict=True)
        ]
        results = self._bound(jax.vmap(self.body, axes), operands, held)
        return results, [0] * len(results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        varied, count = [not is_zero(each) for each in tangents], len(primals)
        if not any(varied):
            results = self.bind(*primals)
            return results, list(map(zero_like, results))
        are_floats = [jnp.issubdtype(a.dtype, jnp.inexact) for a in self.result_types()]

        def pushed_forward(*given: Any) -> list[Any]:
            results, changes = jax.jvp(*self.body.of_some(given[:count], varied), given[count:])
            return [*results, *itertools.compress(changes, are_floats)]

        changes = list(itertools.compress(tangents, varied))
        held = [*self.held, *[UNKNOWN] * len(changes)]
        made = iter(self._bound(pushed_forward, [*primals, *changes], held))
        results = [next(made) for _ in are_floats]
        if self.kernel and not self.priced:  # whose own rule has done so
            results = saveable_if_dots(self.kernel.op, results)
        own = zip(results, are_floats, strict=True)
        return results, [next(made) if is_float else zero_like(y) for y, is_float in own]

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        is_linear = list(map(ad.is_undefined_primal, operands))
        known = [place for place, linear in enumerate(is_linear) if not linear]

        def pulled_back(*given: Any) -> Any:
            values = dict(enumerate(operands)) | dict(zip(known, given, strict=False))
            body, unknown = self.body.of_some(list(values.values()), is_linear)
            return jax.linear_transpose(body, *(x.aval for x in unknown))(list(given[len(known) :]))

        given = [*(operands[place] for place in known), *map(ad.instantiate_zeros, cotangents)]
        held = [*(self.held[place] for place in known), *[UNKNOWN] * len(cotangents)]
        found = iter(self._bound(pulled_back, given, held))
        return [next(found) if each else None for each in is_linear]

    def _bound(self, fn: Callable[..., Any], given: Sequence[Any], held: Sequence[Held]) -> Any:
        from tessella.core.exact._binding import on_chip  # it binds this class

        return on_chip(Body.of(fn, *given), held, self.settings)(*given)


class Rounded(Linear):
    """To a format, at no cost: the op that made the array has that format in its price."""

    primitive_name = "stored"
    format: str

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return list(map(loaded_as(self.format), operands))

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        values = _meshes.with_free_sharding(ctx, self.values)
        # Its blocks are along the model's last axis, however the array was made.
        order = () if self.format in BLOCK_FLOATS else None
        tag = Computed(MODELLED, stored_as=self.format, order=order)
        return lower_in_place_of(ctx, args, tag, lambda x: [x], values)


class RoundedCotangent(Linear):
    """Hands an array on as it is, and rounds its gradient to a format."""

    primitive_name = "stored"
    format: str

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        return args

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return operands

    def reverse(self, aval: Any) -> Linear:
        return Rounded(self.format)


def called(priced: Priced, *operands: jax.Array) -> list[jax.Array]:
    """A public kernel, with the chip's values."""
    from tessella.core.exact._binding import on_chip

    op: Any = priced.price
    held = [Held(each.dtype) for each in op.operands]
    pinned = op.leaving_open(LAYOUT)
    body = Body.of(dataclasses.replace(priced, price=pinned).bind, *operands)
    (eqn,) = on_chip(body, held, Settings(op.device, values="chip")).closed.eqns
    bound: Rules = eqn.params["op"]
    if isinstance(bound, Exact):
        bound = dataclasses.replace(bound, as_called=priced)
    return bound.bind(*operands)
