"""Reads the attributes of a StableHLO op, under the names that `lax` gives its parameters."""

import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from tessella.compiler import _hlo
from tessella.core.graph._graph import Graph

_DIALECT: Any = stablehlo
_LISTS = {
    "transpose": ("permutation",),
    "broadcast_in_dim": ("broadcast_dimensions",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "rev": ("dimensions",),
}
"""Each op's parameters that are lists, and have the same name as an attribute."""
_COMBINERS = {
    "add": "sum",
    "subtract": "sub",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "and": "and",
    "or": "or",
}
_GATHER = (
    *("offset_dims", "collapsed_slice_dims", "start_index_map"),
    *("operand_batching_dims", "start_indices_batching_dims"),
)
_SCATTER = (
    *("update_window_dims", "inserted_window_dims", "scattered_dims_to_operand_dims"),
    *("input_batching_dims", "scatter_indices_batching_dims"),
)


def parameters(name: str, op: _hlo.Operation, combiner: Callable[[], Graph]) -> dict[str, Any]:
    """Returns all that the op's meaning depends on. `combiner` reads the op's first region."""
    attributes = op.attributes
    match name:
        case "constant":
            return {"data": lambda: _constant(op)}
        case "compare":
            is_total = "compare_type" in attributes and "TOTAL" in str(attributes["compare_type"])
            return {"direction": _hlo.direction(op), "is_total_order": is_total}
        case "iota":
            return {"dimension": _hlo.attribute(op, "iota_dimension")}
        case "concatenate":
            return {"dimension": _hlo.attribute(op, "dimension")}
        case "sort":
            compared = [each for each in _hlo.blocks(op)[0].arguments if list(each.uses)]
            return {"dimension": _hlo.attribute(op, "dimension"), "keys": len(compared) // 2}
        case "pad":
            sides = ("edge_padding_low", "edge_padding_high", "interior_padding")
            return {"padding_config": tuple(zip(*(attributes[s] for s in sides), strict=True))}
        case "reduce_precision":
            return {
                "bits": tuple(_hlo.attribute(op, f"{n}_bits") for n in ("exponent", "mantissa"))
            }
        case "reduce":
            return {"by": _by(op), "axes": tuple(attributes["dimensions"]), "combiner": combiner}
        case "reduce_window":
            rank = len(attributes["window_dimensions"])
            dilations = {"base_dilation": "base_dilations", "window_dilations": "window_dilations"}
            own = {key: _steps(op, held, rank) for key, held in dilations.items()}
            return {"by": _by(op), **_window(op), **own, "combiner": combiner}
        case "select_and_scatter":
            selects = _hlo.direction(_hlo.operations(_hlo.blocks(op)[0])[0])
            return {"by": "max", "selects": selects, **_window(op)}
        case "gather":
            numbers = _DIALECT.GatherDimensionNumbers(attributes["dimension_numbers"])
            sizes = tuple(attributes["slice_sizes"])
            return {"dimension_numbers": _fields(numbers, _GATHER), "slice_sizes": sizes}
        case "scatter":
            numbers = _DIALECT.ScatterDimensionNumbers(attributes["scatter_dimension_numbers"])
            return {"by": _by(op), "dimension_numbers": _fields(numbers, _SCATTER)}
        case "dot_general":
            numbers = _DIALECT.DotDimensionNumbers(attributes["dot_dimension_numbers"])
            kinds = (
                [f"{s}_{k}_dimensions" for s in ("lhs", "rhs")] for k in ("contracting", "batching")
            )
            return {"dimension_numbers": tuple(_fields(numbers, names) for names in kinds)}
        case "convolution":
            return _convolution(op)
    return {key: tuple(attributes[key]) for key in _LISTS.get(name, ())}


def _fields(numbers: Any, names: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(getattr(numbers, name)) for name in names)


def _by(op: _hlo.Operation) -> str:
    """Returns the name of the function with which the op combines two elements."""
    block = _hlo.blocks(op)[0]
    *work, end = _hlo.operations(block)
    arguments = list(block.arguments)
    if not work:
        return "set" if list(end.operands) == arguments[1:] else "other"
    name = work[0].name.partition(".")[2]
    if len(work) == 1 and list(work[0].operands) == arguments:
        return _COMBINERS.get(name, name)
    is_search = len(arguments) == 4 and name == "compare"
    return (
        {"GT": "argmax", "LT": "argmin"}.get(_hlo.direction(work[0]), "other")
        if is_search
        else "other"
    )


def _window(op: _hlo.Operation) -> dict[str, Any]:
    rank = len(op.attributes["window_dimensions"])
    steps = {name: _steps(op, name, rank) for name in ("window_dimensions", "window_strides")}
    return {**steps, "padding": _padding(op, rank)}


def _steps(op: _hlo.Operation, name: str, rank: int) -> tuple[int, ...]:
    return tuple(op.attributes[name]) if name in op.attributes else (1,) * rank


def _padding(op: _hlo.Operation, rank: int) -> tuple[tuple[int, ...], ...]:
    sides = _data(op.attributes["padding"]) if rank and "padding" in op.attributes else 0
    return tuple(map(tuple, np.broadcast_to(sides, (rank, 2)).tolist()))


def _convolution(op: _hlo.Operation) -> dict[str, Any]:
    axes = _DIALECT.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    rank = len(axes.input_spatial_dimensions)
    orders = (
        (axes.input_batch_dimension, axes.input_feature_dimension, *axes.input_spatial_dimensions),
        (
            axes.kernel_output_feature_dimension,
            axes.kernel_input_feature_dimension,
            *axes.kernel_spatial_dimensions,
        ),
        (
            axes.output_batch_dimension,
            axes.output_feature_dimension,
            *axes.output_spatial_dimensions,
        ),
    )
    return {
        "dimension_numbers": orders,
        "padding": _padding(op, rank),
        **{n: _steps(op, n, rank) for n in ("window_strides", "lhs_dilation", "rhs_dilation")},
        **{n: _hlo.attribute(op, n) for n in ("feature_group_count", "batch_group_count")},
    }


def _constant(op: _hlo.Operation) -> np.ndarray:
    """jaxlib cannot read a complex attribute, so such a constant is read from its text."""
    shape, dtype = _hlo.shape_and_dtype(op.results[0].type)
    if "complex" not in dtype:
        return _data(op.attributes["value"])
    parts = _from_text(str(op).partition("dense<")[2], np.finfo(dtype).dtype).view(dtype)
    return parts.reshape(shape if parts.size > 1 else ())


def _data(dense: Any) -> np.ndarray:
    """Returns a constant's elements, or its one element if they are all alike."""
    shape, name = _hlo.shape_and_dtype(dense.type)
    dtype = jnp.dtype(name)
    if dense.is_splat and dtype.kind != "c":
        return np.asarray(dense.get_splat_value().value).astype(dtype)
    if dtype.kind != "V":
        return np.array(dense)
    return _from_text(str(dense), dtype).reshape(shape)  # MLIR has no buffers of bfloat16 or FP8


def _from_text(text: str, dtype: np.dtype) -> np.ndarray:
    """Reads a dense attribute's text. That has bytes, or numbers with hexadecimal for NaN."""
    text = text.partition(">")[0]
    if '"' in text:
        return np.frombuffer(bytes.fromhex(text.split('"')[1][2:]), dtype)
    bits = f"uint{8 * dtype.itemsize}"
    words = re.findall(r"[-\d][\w.+-]*", text)
    numbers = [np.array(int(w, 16), bits).view(dtype) if "x" in w else float(w) for w in words]
    return np.array(numbers, np.float64).astype(dtype)
