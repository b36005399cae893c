"""A program that is lowered only to be read needs no arithmetic in its kernels."""

from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

OUTLINE = "tessella_outline"
"""The name of such a program's function."""


def is_outline(ctx: mlir.LoweringRuleContext) -> bool:
    attributes: Any = ctx.module_context.module.operation.attributes
    return "sym_name" in attributes and attributes["sym_name"].value == f"jit_{OUTLINE}"


def placeholders(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """Results of the right types, from a call that no backend can compile."""
    avals: Any = ctx.avals_out
    types = [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in avals]
    target: dict[str, Any] = {"call_target_name": ir.StringAttr.get(OUTLINE)}
    return list(ir.Operation.create("stablehlo.custom_call", types, [], target).results)
