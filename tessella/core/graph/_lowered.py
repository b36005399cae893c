"""Computes the nodes that are read from StableHLO, with JAX's own ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tessella._textbook import ACTIVATIONS
from tessella.core.graph._graph import Graph, GraphNode, Value
from tessella.errors import UnsupportedError

Params = Mapping[str, Any]
Types = Sequence[jax.ShapeDtypeStruct]

_LAX_NAMES = {
    "maximum": "max",
    "minimum": "min",
    "negate": "neg",
    "sigmoid": "logistic",
    "power": "pow",
    "remainder": "rem",
    "sine": "sin",
    "cosine": "cos",
    "log_plus_one": "log1p",
    "exponential_minus_one": "expm1",
    "count_leading_zeros": "clz",
    "popcnt": "population_count",
    "next_after": "nextafter",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
}
_AS_IN_LAX = (
    *("add", "sub", "mul", "div", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "cbrt", "square"),
    *("tanh", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "erf_inv", "abs", "sign", "floor", "ceil", "is_finite", "clamp", "mulhi"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "complex", "real", "imag"),
    *("lgamma", "digamma", "one_minus_square"),
)
_SCATTERS = {
    "set": lax.scatter,
    "sum": lax.scatter_add,
    "sub": lax.scatter_sub,
    "prod": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}
_REDUCTIONS = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}


def types_of(values: Sequence[Value]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(_type(x.shape, x.dtype) for x in values)


@functools.lru_cache(maxsize=1024)
def _type(shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(max(size, 0) for size in shape), jnp.dtype(dtype))


def graph_values(
    graph: Graph, *operands: Any, around: Mapping[Value, Any] | None = None, is_exact: bool = False
) -> list[jax.Array]:
    """Runs a graph. `around` has the values outside it that its nodes read."""
    known = {**(around or {}), **dict(zip(graph.arguments, operands, strict=True))}
    for node in graph.nodes:
        known.update(zip(node.outputs, _values(node, known, is_exact), strict=True))
    return [known[each] for each in graph.results]


def _values(node: GraphNode, known: Mapping[Value, Any], is_exact: bool) -> Sequence[Any]:
    operands = [known[each] for each in node.inputs]
    run = functools.partial(graph_values, around=known, is_exact=is_exact)
    bodies = [functools.partial(run, body) for body in node.regions]
    if node.meaning:
        made = (node.meaning.exact if is_exact else node.meaning.values)(*operands)
        return [y.astype(x.dtype) for y, x in zip(made, node.outputs, strict=True)]
    if node.name == "while":
        return repeated(bodies[0], bodies[1], operands)
    if node.name == "cond":
        return chosen(bodies, operands[0])
    return node_values(node.name, node.params, operands, types_of(node.outputs))


def repeated(
    test: Callable[..., Any], body: Callable[..., Any], carried: Sequence[Any]
) -> list[jax.Array]:
    return list(lax.while_loop(lambda xs: test(*xs)[0], lambda xs: body(*xs), list(carried)))


def chosen(branches: Sequence[Callable[[], Any]], index: Any) -> list[jax.Array]:
    """Runs one branch. StableHLO takes the last for any index that is out of range."""
    return list(lax.switch(jnp.where(index < 0, len(branches), index), branches))


def node_values(
    name: str, params: Params, operands: Sequence[Any], results: Types
) -> list[jax.Array]:
    """Returns the results of a node that has no bodies."""
    if name in _WITH_PARAMETERS:
        made = _WITH_PARAMETERS[name](params, results[0], *operands)
    elif name in _LAX_NAMES or name in _AS_IN_LAX:
        made = getattr(lax, _LAX_NAMES.get(name, name))(*operands)
    elif name in ("sharding_constraint", "optimization_barrier", "copy"):
        made = operands
    else:
        raise UnsupportedError(
            f"a plan that has a {name} cannot be evaluated, since no JAX op is listed for it"
        )
    made = list(made) if isinstance(made, list | tuple) else [made]
    if params.get("scale") is not None:
        made = [made[0] * jnp.asarray(params["scale"], made[0].dtype)]
    if params.get("activation"):
        made = [ACTIVATIONS[params["activation"]](made[0])]
    return [
        y if y.dtype == wanted.dtype else y.astype(wanted.dtype)
        for y, wanted in zip(made, results, strict=True)
    ]


def _constant(params: Params, result: Any) -> Any:
    data = np.asarray(params["data"](), result.dtype)
    return data[()] if not result.shape else jnp.broadcast_to(data, result.shape)


def _compare(params: Params, _: Any, a: Any, b: Any) -> Any:
    if params["is_total_order"]:
        a, b = _ranked(a), _ranked(b)
    return getattr(lax, params["direction"].lower())(a, b)


def _ranked(x: Any) -> Any:
    """Returns integers that are in the total order of the floats."""
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _combining(params: Params) -> Callable[..., Any]:
    """Returns the function with which a reduction combines two terms, or two tuples of them."""
    if params["by"] in _REDUCTIONS:
        return _REDUCTIONS[params["by"]]

    def combined(a: Any, b: Any) -> Any:
        results = graph_values(params["combiner"](), *jax.tree.leaves((a, b)))
        return results if isinstance(a, list) else results[0]

    return combined


def _reduce(params: Params, result: Any, *operands: Any) -> Any:
    arrays, starts = list(operands[: len(operands) // 2]), list(operands[len(operands) // 2 :])
    if len(arrays) > 1:
        return lax.reduce(arrays, starts, _combining(params), params["axes"])
    return lax.reduce(arrays[0], starts[0], _combining(params), params["axes"])


def _reduce_window(params: Params, _: Any, x: Any, start: Any) -> Any:
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilations")
    return lax.reduce_window(x, start, _combining(params), *(params[name] for name in names))


def _select_and_scatter(params: Params, _: Any, x: Any, gradient: Any, __: Any) -> Any:
    start, extreme = (-np.inf, lax.max) if params["selects"] == "GE" else (np.inf, lax.min)
    window = {name: params[name] for name in ("window_dimensions", "window_strides", "padding")}
    return jax.vjp(lambda x: lax.reduce_window(x, start, extreme, **window), x)[1](gradient)


def _scatter(params: Params, _: Any, x: Any, indices: Any, updates: Any) -> Any:
    if params["by"] not in _SCATTERS:
        raise UnsupportedError(
            "a plan that scatters with a function of its own cannot be evaluated"
        )
    numbers = lax.ScatterDimensionNumbers(*params["dimension_numbers"])
    return _SCATTERS[params["by"]](x, indices, updates, numbers, mode="drop")


def _gather(params: Params, _: Any, x: Any, indices: Any) -> Any:
    numbers = lax.GatherDimensionNumbers(*params["dimension_numbers"])
    return lax.gather(x, indices, numbers, params["slice_sizes"], mode="clip")


def _pad(params: Params, _: Any, x: Any, fill: Any) -> Any:
    return lax.pad(x, fill, params["padding_config"])


def _dot(params: Params, result: Any, a: Any, b: Any) -> Any:
    numbers, common = params["dimension_numbers"], jnp.promote_types(a.dtype, b.dtype)
    return lax.dot_general(
        a.astype(common), b.astype(common), numbers, "highest", _summed_in(result.dtype)
    )


def _matmul(_: Params, result: Any, a: Any, b: Any, bias: Any = None) -> Any:
    y = _dot({"dimension_numbers": (((2,), (1,)), ((0,), (0,)))}, result, a, b)
    return y if bias is None else y + bias.reshape(1, 1, -1).astype(y.dtype)


def _convolved(params: Params, result: Any, x: Any, w: Any, axes: Any) -> Any:
    names = (
        *("window_strides", "padding", "lhs_dilation", "rhs_dilation"),
        *("feature_group_count", "batch_group_count"),
    )
    return lax.conv_general_dilated(
        x.astype(common := jnp.promote_types(x.dtype, w.dtype)),
        w.astype(common),
        dimension_numbers=lax.ConvDimensionNumbers(*axes),
        precision="highest",
        preferred_element_type=_summed_in(result.dtype),
        **{name: params[name] for name in names},
    )


def _conv2d(params: Params, result: Any, x: Any, w: Any, bias: Any = None) -> Any:
    last, plane = x.ndim - 1, range(1, x.ndim - 1)
    image = (0, last, *plane)
    y = _convolved(params, result, x, w, (image, (last, last - 1, *range(last - 1)), image))
    return y if bias is None else y + jnp.broadcast_to(bias.ravel(), y.shape).astype(y.dtype)


def _upsample(_: Params, result: Any, x: Any) -> Any:
    """Repeats each pixel down and across. The channels are last."""
    for axis in (-3, -2):
        x = x.repeat(result.shape[axis] // x.shape[axis], axis)
    return x


def _heads(params: Params, result: Any, x: Any) -> Any:
    """Swaps the tokens with the heads."""
    return x.reshape(params["from"]).swapaxes(-2, -3).reshape(result.shape)


def _summed_in(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


_WITH_PARAMETERS: dict[str, Callable[..., Any]] = {
    "constant": _constant,
    "compare": _compare,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "select_and_scatter": _select_and_scatter,
    "scatter": _scatter,
    "gather": _gather,
    "pad": _pad,
    "dot_general": _dot,
    "matmul": _matmul,
    "conv2d": _conv2d,
    "upsample": _upsample,
    "flip": lambda p, _, x: lax.rev(x, p["dimensions"]),
    "argmax": lambda p, y, x: (jnp.argmin if p["is_least"] else jnp.argmax)(x, -1),
    "convolution": lambda p, y, x, w: _convolved(p, y, x, w, p["dimension_numbers"]),
    "iota": lambda p, y: lax.broadcasted_iota(y.dtype, y.shape, p["dimension"]),
    "cast": lambda _, y, x: lax.convert_element_type(x, y.dtype),
    "bitcast_convert_type": lambda _, y, x: lax.bitcast_convert_type(x, y.dtype),
    "reshape": lambda _, y, x: lax.reshape(x, y.shape),
    **dict.fromkeys(("create_heads", "concat_heads"), _heads),
    "transpose": lambda p, _, x: lax.transpose(x, p["permutation"]),
    "broadcast_in_dim": lambda p, y, x: lax.broadcast_in_dim(x, y.shape, p["broadcast_dimensions"]),
    "rev": lambda p, _, x: lax.rev(x, p["dimensions"]),
    "slice": lambda p, _, x: lax.slice(x, p["start_indices"], p["limit_indices"], p["strides"]),
    "dynamic_slice": lambda _, y, x, *starts: lax.dynamic_slice(
        x, starts, y.shape, allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda _, __, x, update, *starts: lax.dynamic_update_slice(
        x, update, starts, allow_negative_indices=False
    ),
    "concatenate": lambda p, _, *xs: lax.concatenate(xs, p["dimension"]),
    "select": lambda _, __, chooses, a, b: lax.select(chooses, a, b),
    "sort": lambda p, _, *xs: lax.sort(xs, p["dimension"], num_keys=p["keys"]),
    "top_k": lambda _, y, x: lax.top_k(x, y.shape[-1]),
    "fma": lambda _, __, a, b, c: getattr(lax, "fma", lambda a, b, c: a * b + c)(a, b, c),
    "fmuladd": lambda _, __, a, b, c: a * b + c,
    "scaled_add": lambda _, __, a, b, scale: a + scale * b,
    "reduce_precision": lambda p, _, x: lax.reduce_precision(x, *p["bits"]),
    "round_nearest_afz": lambda _, __, x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_nearest_even": lambda _, __, x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
}
