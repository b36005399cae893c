"""An identity that tells the clock where an offloaded function's argument or result is."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from tessella.ops._conversions import converted
from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import Located, lower_tagged


def located(x: Any, where: Located, *, rounds: bool = False) -> Any:
    """With `rounds`, x is rounded to its block float, as the packer does while it stores."""
    if is_zero(x) or where == Located():
        return x
    return _located_p.bind(x, where=where, rounds=rounds)[0]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, *, where: Located, rounds: bool) -> Any:
    def stored(x: jax.Array) -> list[Any]:
        return [
            converted(x, where.block_float, on_device=True) if rounds and where.block_float else x
        ]

    return lower_tagged(ctx, [x], where, stored)


def _batch(args: Sequence[jax.Array], dims: Sequence[int], *, where: Located, rounds: bool) -> Any:
    """The clock looks for the tiles along axis 0, so a batch goes behind them."""
    axis = 1 if where.tiles else 0
    x = jnp.moveaxis(args[0], dims[0], axis)
    home = where.home and where.home.batched(x.shape[axis])
    return [located(x, dataclasses.replace(where, home=home), rounds=rounds)], [axis]


def _jvp(xs: Sequence[Any], changes: Sequence[Any], *, where: Located, rounds: bool) -> Any:
    return [located(xs[0], where, rounds=rounds)], [located(changes[0], where)]


def _transpose(cotangents: Sequence[Any], x: Any, *, where: Located, rounds: bool) -> list[Any]:
    return [located(cotangents[0], dataclasses.replace(where, is_result=not where.is_result))]


_located_p = define_primitive(
    "located",
    abstract_eval=lambda x, **_: [x],
    lowering=_lowering,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
