"""The weights that go with a norm's kcat operand."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tessella.arrays._placement import common_device
from tessella.chips._catalog import DeviceLike
from tessella.chips._description import PAGE
from tessella.errors import _ArgumentError
from tessella.kernels import _kcat
from tessella.numerics._alu import XlaAlu
from tessella.ops._arrays import as_array
from tessella.ops._meshes import mesh_of
from tessella.ops._norm_arguments import checked_kcat_pages


def kcat_weights(
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    kcat_pages: int | None = None,
    device: DeviceLike = None,
) -> jax.Array:
    """[W_hi; W_lo; W_hi; bias; zeros], so that `kcat_operand @ result` is y @ weights + bias.

    The high parts are exact in the matrix unit's type, bfloat16 on Tensix and float16 on an IPU.
    With both operands in that type and a float32 accumulator, the product is nearly float32's.

    Args:
        weights: [width, outputs].
        bias: [outputs]. Its high and low parts take two of the rows that meet the page of ones.
        kcat_pages: as given to the norm; if None, the fewest that the width allows.

    Returns:
        float32 [32 * kcat_pages, outputs].
    """
    narrow = common_device([("weights", weights), ("bias", bias)], device)._matmul_dtype
    matrix = as_array("weights", weights).astype(jnp.float32)
    if matrix.ndim != 2:
        raise _ArgumentError(f"weights has shape {matrix.shape}; give it shape (width, outputs)")
    width, outputs = matrix.shape
    row = jnp.zeros(outputs, jnp.float32) if bias is None else as_array("bias", bias)
    if row.shape != (outputs,):
        raise _ArgumentError(
            f"bias has shape {row.shape} but weights has {matrix.shape}; give it shape ({outputs},)"
        )
    pages = (
        _kcat.fewest_pages(width) if kcat_pages is None else checked_kcat_pages(kcat_pages, width)
    )

    if (mesh := mesh_of(map(jax.typeof, (matrix, row)))).explicit_axes:
        columns = jax.typeof(matrix).sharding.spec[1]
        matrix = jax.sharding.reshard(matrix, jax.NamedSharding(mesh, jax.P(None, columns)))
        row = jax.sharding.reshard(row, jax.NamedSharding(mesh, jax.P(columns)))

    def high_and_low(values: jax.Array) -> list[jax.Array]:
        # Without the seal, XLA may skip the rounding.
        high = XlaAlu(on_cpu=True).seal(values.astype(narrow)).astype(jnp.float32)
        low = jax.lax.stop_gradient(values - high)
        return [values - low, low]

    def padded(part: jax.Array, rows: int) -> jax.Array:
        return jnp.pad(part, ((0, rows - len(part)), (0, 0)))

    high, low = (padded(part, _kcat.part_width(width)) for part in high_and_low(matrix))
    rows = [high, low, high, *high_and_low(row.astype(jnp.float32)[None])]
    return padded(jnp.concatenate(rows), pages * PAGE)
