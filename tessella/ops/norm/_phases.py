"""A norm whose rows several chips share, as two kernels with an all-gather between."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp

from tessella.ops.collective._op import Collective
from tessella.ops.norm._math import shared_statistics

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm

_Norm = TypeVar("_Norm", bound="Norm")


def phases(op: _Norm) -> list[_Norm]:
    """This chip's statistics, then the rest."""
    merge = dataclasses.replace(op, phase="merge", chip_axes=())
    if not (names := shared_statistics(merge)):
        return [dataclasses.replace(op, chips=1, chip_axes=())]
    own = tuple((name, "float32") for name in names)
    gathered = ((f"{name} {chip}", "float32") for name in names for chip in range(op.chips))
    return [
        dataclasses.replace(op, phase="statistics", outputs=own, chip_axes=()),
        dataclasses.replace(merge, inputs=(*op.inputs, *gathered)),
    ]


def in_phases(op: Norm, *operands: jax.Array) -> list[jax.Array]:
    *first, last = phases(op)
    if not first:
        return last.bind(*operands)
    own = first[0].bind(*operands)
    gather = Collective("all_gather", 0, op.device, op.chip_axes, is_stack=True)
    everyones = gather(jnp.stack(own))
    gathered = (everyones[chip * len(own) + i] for i in range(len(own)) for chip in range(op.chips))
    return last.bind(*operands, *gathered)
