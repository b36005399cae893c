"""The recipe that takes a Tensix matmul's values from the program that is timed."""

from typing import Any

import jax

from tessella.core._interpreting import check_size, result_of_program
from tessella.core._timing import timing
from tessella.core.exact._chip import OnChip
from tessella.ops.matmul._dataflow import Dataflow
from tessella.ops.matmul._op import Matmul
from tessella.ops.matmul._tensix import shares_of
from tessella.ops.matmul._values import Broadcasting


class InterpretedMatmul(Broadcasting):
    member: Matmul
    """As it was called, before any `vmap`."""

    def product(self, chip: OnChip[Matmul], *matrices: jax.Array) -> jax.Array:
        (a, b, *bias), (batch, m, k), n = matrices, matrices[0].shape, matrices[1].shape[2]
        check_size(op := chip.op.for_member(self.member), batch * m * k * n, "products")
        variant: Any = timing(op).op
        flow, arrays = Dataflow(variant, shares_of(variant)), [a, b, *(x[None, None] for x in bias)]
        inputs = dict(zip(flow.inputs.values(), arrays, strict=True))
        return result_of_program(variant, inputs, flow.result, (batch, m, n))
