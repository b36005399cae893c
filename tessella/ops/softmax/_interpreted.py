"""The recipe that takes a Tensix softmax's values from the program that is timed."""

import jax

from tessella.core._interpreting import check_size, result_of_program
from tessella.core._timing import timing
from tessella.core.exact._chip import OnChip
from tessella.core.programs._row_passes import paged
from tessella.ops.softmax._op import Softmax
from tessella.ops.softmax._values import LastAxis


class InterpretedSoftmax(LastAxis):
    """x has been masked before."""

    member: Softmax
    """As it was called, before any `vmap`."""

    def probabilities(self, chip: OnChip[Softmax], x: jax.Array) -> jax.Array:
        check_size(op := chip.op.for_member(self.member), x.size)
        rows, result = x.reshape(1, -1, x.shape[-1]), paged("result", op.result)
        y = result_of_program(timing(op).op, {paged("x", op.result): rows}, result, rows.shape)
        return y.reshape(x.shape)
