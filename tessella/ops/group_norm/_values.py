"""The bits of ttnn's GroupNorm."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.core._body import Body
from tessella.core._tensor import Tensor
from tessella.core.exact._chip import OnChip, on_host, widened
from tessella.numerics.tensix._group_norm import GroupNormSteps
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.elementwise._values import Tabulated, elementwise
from tessella.ops.group_norm._op import GroupNorm
from tessella.ops.group_norm._steps import averaging, averaging_matrix
from tessella.ops.matmul._values import MatrixProduct
from tessella.ops.reduce._op import Reduce
from tessella.ops.reduce._values import Sum

_Rows = Mapping[str, jax.Array]


class MatchedGroupNorm(Frozen):
    """The recipe for a GroupNorm that `offload` has found."""

    body: Body

    def __call__(self, chip: OnChip[GroupNorm], *operands: jax.Array) -> Sequence[jax.Array]:
        op, (x, *given) = chip.op, (chip.loaded(*each) for each in enumerate(operands))
        if op.is_float32:
            return [chip.stored(widened(y)) for y in self.body(*operands)]
        moved = jnp.moveaxis(x, op.channel_axis, -1)
        rows = (on_host(each.reshape(1, 1, -1), "bfloat16") for each in given)
        parameters = dict(zip(op.parameters, rows, strict=False))
        normalised = _by_kernel if op.takes_kernel else _in_steps
        y = normalised(chip, moved.reshape(-1, *op.shape[1:]), parameters)
        y = jnp.moveaxis(y.reshape(moved.shape), -1, op.channel_axis)
        return [y.reshape(self.body.closed.out_avals[0].shape)]


def _by_kernel(chip: OnChip[GroupNorm], x: jax.Array, parameters: _Rows) -> jax.Array:
    op, (team, blocks) = chip.op, chip.op.sharing
    steps = GroupNormSteps(
        compute=chip.compute,
        groups=op.groups,
        eps=op.eps,
        approximate=op.approximate,
        team=team,
        blocks=blocks,
    )
    y: jax.Array = steps.normalised(x, parameters)
    return y


def _in_steps(chip: OnChip[GroupNorm], x: jax.Array, parameters: _Rows) -> jax.Array:
    """Follows the calls of its port, which leave all options but the matmul's to ttnn."""
    array = Tensor(chip.op.shape, "bfloat16")  # the plan casts a block float first
    op = chip.op.relocated([array], [array])
    arrays: dict[str, Any] = {"operands": (array,), "result": array, "device": op.device}
    reduce = Reduce(name="reduce", axes=(1,), **arrays)
    reduce = dataclasses.replace(reduce, **reduce.defaults())

    def step(name: str, *operands: jax.Array) -> jax.Array:
        recipe = Tabulated(name) if name == "rsqrt" else elementwise
        return recipe(OnChip(Elementwise(name=name, **arrays)), *operands)[0]

    def mean(terms: jax.Array) -> jax.Array:
        (by_channel,) = Sum((1,), 1 / op.shape[1])(OnChip(reduce), terms)
        matrix = jnp.asarray(averaging_matrix(op))
        (by_group,) = MatrixProduct()(OnChip(averaging(op)), by_channel[None], matrix[None])
        return by_group.swapaxes(0, 1)

    centred = step("sub", x, mean(x))
    variance = mean(step("mul", centred, centred))
    scale = step("rsqrt", step("add", variance, on_host(jnp.float32(op.eps), "bfloat16")))
    scale = step("mul", scale, parameters["gamma"]) if "gamma" in parameters else scale
    y = step("mul", centred, scale)
    return step("add", y, parameters["beta"]) if "beta" in parameters else y
