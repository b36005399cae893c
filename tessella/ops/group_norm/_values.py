"""The bits of ttnn's GroupNorm."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.core._body import Body
from tessella.core.exact._chip import OnChip, on_host, widened
from tessella.numerics.tensix._group_norm import GroupNormSteps
from tessella.ops.group_norm._op import GroupNorm


class MatchedGroupNorm(Frozen):
    """The recipe for a GroupNorm that `offload` has found."""

    body: Body

    def __call__(self, chip: OnChip[GroupNorm], *operands: jax.Array) -> Sequence[jax.Array]:
        op, (x, *given) = chip.op, (chip.loaded(*each) for each in enumerate(operands))
        if op.is_float32:
            return [chip.stored(widened(y)) for y in self.body(*operands)]
        moved = jnp.moveaxis(x, op.channel_axis, -1)
        rows = (on_host(each.reshape(1, 1, -1), "bfloat16") for each in given)
        team, blocks = op.sharing
        steps = GroupNormSteps(
            compute=chip.compute,
            groups=op.groups,
            eps=op.eps,
            approximate=op.approximate,
            team=team,
            blocks=blocks,
        )
        parameters = dict(zip(op.parameters, rows, strict=False))
        y = steps.normalised(moved.reshape(-1, *op.shape[1:]), parameters)
        y = jnp.moveaxis(y.reshape(moved.shape), -1, op.channel_axis)
        return [y.reshape(self.body.closed.out_avals[0].shape)]
