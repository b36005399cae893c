"""The matrix unit's products as a primitive, so that each lowering picks their compiler."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from tessella.chips._description import Device
from tessella.core._backend import calls_native
from tessella.core._primitive import Batched, Pair, Rules
from tessella.numerics._alu import XlaAlu
from tessella.numerics.native._products import native_products
from tessella.numerics.tensix._compute import ComputeUnits, plain_products
from tessella.numerics.tensix._matrix_unit import MatrixUnit

ALU = XlaAlu(on_cpu=False)


def compute_of(device: Device, phases: int, fp32_accumulate: bool) -> ComputeUnits:
    unit = MatrixUnit(phases, fp32_accumulate, device.architecture == "Wormhole")
    return ComputeUnits(ALU, unit, _products)


def _products(unit: MatrixUnit, *operands: jax.Array) -> jax.Array:
    return _Products(unit).bind(*operands)[0]


class _Products(Rules):
    primitive_name = "matrix_unit"
    unit: MatrixUnit

    def result_types(self, *avals: Any) -> Sequence[Any]:
        return avals[:1]

    def lower(self, ctx: mlir.LoweringRuleContext, *args: Any) -> Any:
        def values(*operands: jax.Array) -> list[jax.Array]:
            made = native_products(self.unit, *operands) if calls_native(ctx) else None
            return [plain_products(ALU, self.unit, *operands) if made is None else made]

        return mlir.lower_fun(values)(ctx, *args)

    def batched(self, operands: Sequence[Any], dims: Sequence[Any]) -> Batched:
        """Members that share b are more rows."""
        axis = int(dims[2] is None)
        out_axes = axis, axis, None if axis else 0
        dst, *others = jax.vmap(lambda *xs: xs, tuple(dims), out_axes)(*operands)
        merged = (jax.lax.collapse(x, axis, axis + x.ndim - 2) for x in (dst, *others))
        return [jnp.reshape(_products(self.unit, *merged), dst.shape)], [axis]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
        raise NotImplementedError("a kernel's derivative is that of the ops that it stands for")
