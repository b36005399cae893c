"""A `ragged_dot`'s values: those of a batch of matmuls, each over some rows of one group."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.core._body import Body
from tessella.core._tags import MODELLED
from tessella.core.exact._chip import OnChip
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._values import blocking, product

_ROWS_BY_MATRICES = ((1,), (1,)), ((), ())


class Ragged(Frozen):
    """The recipe for rows [M, K], matrices [groups, K, N] and the size of each group."""

    bits = MODELLED

    @staticmethod
    def fits(body: Body) -> bool:
        """Returns whether the body is such a product of floats, and nothing else."""
        *others, eqn = body.closed.eqns
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        is_usual = numbers.dot_dimension_numbers == _ROWS_BY_MATRICES
        is_usual &= tuple(numbers.lhs_ragged_dimensions) == tuple(numbers.rhs_group_dimensions)
        are_floats = all("float" in x.aval.dtype.name for x in eqn.invars[:2])
        is_alone = not others and list(eqn.invars) == list(body.closed.jaxpr.invars)
        return is_usual and are_floats and is_alone and eqn.params["group_offset"] is None

    def __call__(self, chip: OnChip[Matmul], *operands: jax.Array) -> Sequence[jax.Array]:
        a, b, sizes = chip.loaded(0, operands[0]), chip.loaded(1, operands[1]), operands[2]
        # Each group is padded to whole blocks of rows, which at most doubles the work.
        rows, height = len(a), ceil_div(len(a), len(b))
        ends = jnp.minimum(sizes.astype(np.int32).cumsum(dtype=np.int32), rows)
        starts = jnp.concatenate([np.zeros(1, np.int32), ends[:-1]])
        counts = (ends - starts + height - 1) // height
        block_ends = counts.cumsum(dtype=np.int32)
        row, block = np.arange(rows, dtype=np.int32), np.arange(2 * len(b), dtype=np.int32)
        group = jnp.searchsorted(ends, row, "right").clip(max=len(b) - 1)
        place = (block_ends - counts)[group] * height + row - starts[group]
        place = jnp.where(row < ends[-1], place, block.size * height)  # no group has such a row
        padded = jnp.zeros((block.size * height, a.shape[1]), a.dtype).at[place].set(a, mode="drop")
        matrices = b[jnp.searchsorted(block_ends, block, "right").clip(max=len(b) - 1)]
        blocks = blocking(chip.op, is_batched=chip.op.takes_batched_kernel)
        y = product(chip, blocks, padded.reshape(block.size, height, -1), matrices)
        return [y.reshape(len(padded), -1).at[place].get(mode="fill", fill_value=0)]
