"""The bits of a rotary embedding on Tensix: two products and their sum, each packed on the way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella._frozen import Frozen
from tessella.core._body import Body
from tessella.core.exact._chip import OnChip, narrowed, on_host
from tessella.core.exact._products import ALU
from tessella.numerics.tensix._rounding import TF32, packed, truncated
from tessella.ops.rope._op import Rope
from tessella.ops.rope._tables import regrouping, tables_of, turning


class MatchedRope(Frozen):
    """The recipe for a rotation that `offload` has found."""

    body: Body

    def __call__(self, chip: OnChip[Rope], *operands: jax.Array) -> Sequence[jax.Array]:
        op, width = chip.op, chip.op.shape[-1]
        given = [
            narrowed(chip.loaded(place, x), x.dtype) if "float" in x.dtype.name else x
            for place, x in enumerate(operands)
        ]
        cosines, sines = ttnns_tables(op, lambda x: self.body(x, *given[1:])[0], given[0])
        x = chip.loaded(0, operands[0]).reshape(cosines.shape)
        if op.regroups:
            x = _selected(x, regrouping(width, op.pairs_neighbours))
        matrix = turning(width, op.pairs_neighbours)
        if op.kernel == "elementwise" and op.table_format == "float32":
            y = ALU.add(ALU.mul(x, cosines), ALU.mul(_selected(x, matrix), sines))
        else:
            factors = (x, cosines), (_turned(chip, x, matrix), sines)
            terms = (packed(ALU, chip.compute.multiply(*each), op.table_format) for each in factors)
            y = packed(ALU, chip.compute.add(*terms), chip.result_format)
        return [y.reshape(self.body.closed.out_avals[0].shape)]


def ttnns_tables(
    op: Rope, rotate: Callable[[jax.Array], jax.Array], x: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns the cosines and the sines with the values of their format."""
    reads = op.pairs_neighbours != op.regroups
    pairs = {"reads_neighbours": reads, "writes_neighbours": op.pairs_neighbours}
    cosines, sines = tables_of(rotate, x, op.shape[-1], **pairs)
    return on_host(cosines, op.table_format), on_host(sines, op.table_format)


def _moved(x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """Returns the element that each column of the matrix picks, without its sign."""
    return x[..., abs(matrix).argmax(0)]


def _selected(x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """Returns the product with such a matrix at the highest fidelity."""
    moved: jax.Array = truncated(ALU, _moved(x, matrix), TF32)
    return jnp.where(matrix.sum(0) < 0, -moved, moved)


def _turned(chip: OnChip[Rope], x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """The kernel for halves multiplies one half by -1, and the other has a matmul for both."""
    moved, signs, compute = _moved(x, matrix), matrix.sum(0), chip.compute
    if chip.op.kernel != "halves":
        turned: jax.Array = compute.multiply(signs, moved)
        return turned
    return jnp.where(
        signs < 0, packed(ALU, compute.multiply(moved, signs), chip.result_format), moved
    )
