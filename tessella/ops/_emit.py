"""Emitting the few kinds of StableHLO that JAX has no public helper for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir


def integers(values: np.ndarray) -> Any:
    """A constant. StableHLO has 64-bit integers whatever JAX's x64 flag says."""
    array: Any = np.array(values, order="C")
    return hlo.constant(ir.DenseElementsAttr.get(array, signless=array.dtype.kind == "i"))


def composite(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    body: Callable[..., Any],
    *,
    name: str,
    version: int,
    attributes: dict[str, str],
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
    strings: dict[str, Any] = {key: ir.StringAttr.get(text) for key, text in attributes.items()}
    fields: dict[str, Any] = {
        "name": ir.StringAttr.get(name),
        "version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), version),
        "decomposition": ir.FlatSymbolRefAttr.get(symbol),
        "composite_attributes": ir.DictAttr.get(strings),
    }
    return list(ir.Operation.create("stablehlo.composite", result_types, operands, fields).results)
