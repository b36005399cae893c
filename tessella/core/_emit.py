"""Emitting StableHLO: tagged composites, and the little else that JAX has no helper for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir

from tessella._jax_versions import device_count
from tessella.core._meshes import is_symbolic
from tessella.core._tags import ATTRIBUTE, COMPOSITE, DEVICES, VERSION, Replaced, Tag, encode

OUTLINE = "tessella_outline"
"""The function of a program that is lowered only to be read, whose kernels need no arithmetic."""


def integers(values: np.ndarray) -> Any:
    """A constant. StableHLO has 64-bit integers whatever JAX's x64 flag says."""
    array: Any = np.array(values, order="C")
    return hlo.constant(ir.DenseElementsAttr.get(array, signless=array.dtype.kind == "i"))


def lower_tagged(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    tag: Tag,
    compute: Callable[..., Any],
    more: Mapping[str, str] | None = None,
) -> Any:
    """Lowers the JAX function `compute` inside a tagged composite, with `more` attributes."""
    lower = mlir.lower_fun(compute, multiple_results=True)
    avals: Any = ctx.avals_in
    if any(is_symbolic(aval.shape) for aval in avals):
        return _marked(ctx, lower(ctx, *args), tag)
    # Under jax.export a function also takes the platform's index and the symbolic sizes.
    extra = len(ctx.dim_var_values)

    def body(*values: Any) -> Any:
        return lower(ctx.replace(dim_var_values=values[:extra]), *values[extra:])

    return emit_tagged(ctx, [*ctx.dim_var_values, *args], tag, body, more)


def lower_in_place_of(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    tag: Tag,
    replaced: Callable[..., Any],
    compute: Callable[..., Any],
    more: Mapping[str, str] | None = None,
) -> Any:
    """Works as `lower_tagged` does, and keeps the function that a plan is made from beside it."""
    if is_outline(ctx):
        return lower_tagged(ctx, args, tag, replaced, more)
    extra = len(ctx.dim_var_values)

    def body(*values: Any) -> Any:
        inner = ctx.replace(dim_var_values=values[:extra])
        lower_tagged(inner, values[extra:], Replaced(), replaced)
        return mlir.lower_fun(compute, multiple_results=True)(inner, *values[extra:])

    return emit_tagged(ctx, [*ctx.dim_var_values, *args], tag, body, more)


def _marked(ctx: mlir.LoweringRuleContext, results: Sequence[Any], tag: Tag) -> Any:
    """A composite cannot have symbolic shapes, so a scalar carries the tag beside the results."""
    scalar = integers(np.zeros((), np.int32))
    (mark,) = emit_tagged(ctx, [scalar], tag, lambda value: [value])
    return list(hlo.OptimizationBarrierOp([*results, mark]).results)[:-1]


def emit_tagged(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    tag: Tag,
    body: Callable[..., Any],
    more: Mapping[str, str] | None = None,
) -> list[Any]:
    """`body` works on StableHLO values. `lax.composite` fails in a multi-platform export."""
    types, context = [operand.type for operand in operands], ctx.module_context
    make_function: Any = func.FuncOp
    with ir.InsertionPoint(context.module.body):
        function = make_function("tessella", (types, []), visibility="private")
    symbol = context.symbol_table.insert(function).value
    with ir.InsertionPoint(function.add_entry_block()):
        results = list(body(*function.arguments))
        func.return_(results)
    result_types = [result.type for result in results]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, result_types))
    attributes = {ATTRIBUTE: encode(tag), DEVICES: str(device_count(ctx)), **(more or {})}
    strings: dict[str, Any] = {key: ir.StringAttr.get(text) for key, text in attributes.items()}
    fields: dict[str, Any] = {
        "name": ir.StringAttr.get(COMPOSITE),
        "version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), VERSION),
        "decomposition": ir.FlatSymbolRefAttr.get(symbol),
        "composite_attributes": ir.DictAttr.get(strings),
    }
    return list(ir.Operation.create("stablehlo.composite", result_types, operands, fields).results)


def is_outline(ctx: mlir.LoweringRuleContext) -> bool:
    attributes: Any = ctx.module_context.module.operation.attributes
    return "sym_name" in attributes and attributes["sym_name"].value == f"jit_{OUTLINE}"


def placeholders(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """Results of the right types, from a call that no backend can compile."""
    avals: Any = ctx.avals_out
    types = [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in avals]
    target: dict[str, Any] = {"call_target_name": ir.StringAttr.get(OUTLINE)}
    return list(ir.Operation.create("stablehlo.custom_call", types, [], target).results)
