"""An identity that tells the clock where an offloaded function's argument or result is."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from tessella.ops._register import define_primitive, is_zero
from tessella.ops._tags import Located, lower_tagged


def located(x: Any, where: Located) -> Any:
    return x if is_zero(x) or where == Located() else _located_p.bind(x, where=where)[0]


def _lowering(ctx: mlir.LoweringRuleContext, x: Any, *, where: Located) -> Any:
    return lower_tagged(ctx, [x], where, lambda x: [x])


def _batch(args: Sequence[jax.Array], dims: Sequence[int], *, where: Located) -> Any:
    """The clock looks for the tiles along axis 0, so a batch goes behind them."""
    axis = 1 if where.tiles else 0
    x = jnp.moveaxis(args[0], dims[0], axis)
    home = where.home and where.home.batched(x.shape[axis])
    return [located(x, dataclasses.replace(where, home=home))], [axis]


_located_p = define_primitive(
    "located",
    abstract_eval=lambda x, *, where: [x],
    lowering=_lowering,
    batch=_batch,
    jvp=lambda xs, changes, *, where: ([located(xs[0], where)], [located(changes[0], where)]),
    transpose=lambda cotangents, x, *, where: [located(cotangents[0], where)],
)
