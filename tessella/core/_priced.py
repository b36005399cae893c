"""Ordinary JAX ops that are priced as one kernel. Unless `Exact` holds them, values stay XLA's.

`Priced` binds a stock op to the JAX ops that give its values, for fusions and the public kernels.
Its derivative is JAX's own, priced as the op's `backward`, so that a count does not depend on how a
release of JAX spells that.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir

from tessella.core import _meshes
from tessella.core._body import Body
from tessella.core._checkpoints import saveable_if_dots
from tessella.core._emit import is_outline, lower_in_place_of, lower_tagged
from tessella.core._op import Op
from tessella.core._primitive import Batched, Pair, Rules, is_zero, zero_like
from tessella.core._scope import Settings, scoped
from tessella.core._tags import COMPUTED, STANDS_FOR, Computed, Tag, encode
from tessella.core.exact._chip import Mapped, Recipe
from tessella.core.graph._widened import in_float32


class Priced(Rules):
    price: Tag
    """An op's operands are the first of the body's."""
    body: Body
    settings: Settings | None = None
    """For a derivative that has no kernel, unless an `offload` is around it."""
    apart: Body | None = None
    """The same as several kernels, where a derivative needs what is between them."""
    recipe: Recipe | None = None
    """Gives the chip's values. With one, it is bound to those wherever it is."""

    @property
    def primitive_name(self) -> str:
        return self.price.primitive_name if isinstance(self.price, Op) else self.price.kind

    def result_types(self, *avals: Any) -> Sequence[Any]:
        return list(self.body.closed.out_avals)

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.body(*operands)

    def in_float32(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return list(in_float32(self.body.for_values(), *operands))

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        unpriced = _meshes.why_any_unpriced(ctx) if isinstance(self.price, Op) else None
        body = self.body.without_algorithms() if is_outline(ctx) else self.values
        return lower_tagged(ctx, args, unpriced or self.price, body, {STANDS_FOR: "ops"})

    def lower_bound(
        self,
        ctx: mlir.LoweringRuleContext,
        args: Sequence[Any],
        computed: Computed,
        values: Callable[..., Any],
    ) -> Any:
        """Lowers it with a kernel's values, and with all that was settled for those."""
        if unpriced := _meshes.why_any_unpriced(ctx):
            return lower_tagged(ctx, args, unpriced, values)
        more = {STANDS_FOR: "ops", COMPUTED: encode(computed)}
        replaced = self.body.without_algorithms()
        return lower_in_place_of(ctx, args, self.price, replaced, values, more)

    def settled(self, op: Op, recipe: Recipe, scope: Settings) -> "Priced":
        """With that op's options, which its derivatives then have too."""
        own = self.settings and dataclasses.replace(
            scope,
            activations=scope.activations or self.settings.activations,
            **{name: getattr(op, name) for name in ("math_fidelity", "fp32_accumulate")},
        )
        return Priced(op, self.body, own, self.apart, recipe)

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        price, mapped = self.price, [dim is not None for dim in dims]
        operands = [jnp.moveaxis(x, d, 0) if d else x for x, d in zip(operands, dims, strict=True)]
        if isinstance(price, Op):
            price = price.for_members(operands[mapped.index(True)].shape[0], mapped)
        axes = tuple(0 if each else None for each in mapped)
        body = Body.of(jax.vmap(self.body, axes), *operands)
        apart = self.apart and Body.of(jax.vmap(self.apart, axes), *operands)
        recipe = self.recipe and Mapped(self.recipe, axes)
        results = Priced(price, body, self.settings, apart, recipe).bind(*operands)
        return results, [0] * len(results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        varied = tuple(not is_zero(each) for each in tangents)
        changes = tuple(itertools.compress(tangents, varied))
        if self.apart and changes:
            pair: Pair = jax.jvp(*self.apart.of_some(primals, varied), changes)
            return pair
        results = self.bind(*primals)
        if not any(varied) or not any(jnp.issubdtype(r.dtype, jnp.inexact) for r in results):
            return results, list(map(zero_like, results))
        results = saveable_if_dots(self.price, results)
        tangent, given = _Tangent(self, varied), [*primals, *changes]
        has_kernel = isinstance(self.price, Op) and self.price.backward(varied)
        return results, tangent.bind(*given) if has_kernel else tangent.values(*given)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        is_linear = list(map(ad.is_undefined_primal, operands))
        body, unknown = self.body.of_some(operands, is_linear)
        pulled_back = jax.linear_transpose(body, *(each.aval for each in unknown))
        found = iter(self.on_chip(pulled_back)(list(map(ad.instantiate_zeros, cotangents))))
        return [next(found) if each else None for each in is_linear]

    def on_chip(self, fn: Callable[..., Any]) -> Any:
        return scoped(fn, self.settings) if self.settings else fn


class _Tangent(Rules):
    """Takes the operands, and the tangents of those that are `varied`. Its transpose is a kernel.

    Under anything else it is ordinary ops.
    """

    primitive_name = "priced_tangent"
    of: Priced
    varied: tuple[bool, ...]

    def result_types(self, *avals: Any) -> Sequence[Any]:
        return [aval.to_tangent_aval() for aval in self.of.result_types()]

    def values(self, *operands: jax.Array) -> Sequence[jax.Array]:
        def pushed_forward(*given: Any) -> Any:
            primals, tangents = given[: len(self.varied)], given[len(self.varied) :]
            return jax.jvp(*self.of.body.of_some(primals, self.varied), tangents)[1]

        return list(self.of.on_chip(pushed_forward)(*operands))

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        results = jax.vmap(self.values, tuple(dims))(*operands)
        return results, [0] * len(results)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        changes = list(map(ad.instantiate_zeros, tangents))
        results: Pair = jax.jvp(self.values, list(primals), changes)
        return results

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        count, forward = len(cotangents), self.of.price
        if all(map(is_zero, cotangents)):
            return [None] * len(operands)

        def pulled_back(*given: Any) -> Any:
            body, varied = self.of.body.of_some(given[count:], self.varied)
            return jax.vjp(body, *varied)[1](list(given[:count]))

        given = [*map(ad.instantiate_zeros, cotangents), *operands[: len(self.varied)]]
        price = forward.backward(self.varied) if isinstance(forward, Op) else None
        body = Body.of(pulled_back, *given)
        gradients = Priced(price or forward, body, self.of.settings).bind(*given)
        tangents = zip(gradients, operands[len(self.varied) :], strict=True)
        found = (each if ad.is_undefined_primal(of) else None for each, of in tangents)
        return [*[None] * len(self.varied), *found]
