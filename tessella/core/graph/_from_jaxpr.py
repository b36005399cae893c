"""Reads a jaxpr into a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.core import Tracer
from jax.dtypes import float0
from jax.extend.core import Literal, jaxprs_in_params

from tessella._jax_versions import REMAT_PRIMITIVES
from tessella.core.graph._graph import Graph, GraphNode, Value

_CALLS = ("jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to")
_NAMES = {
    **dict.fromkeys((*_CALLS, *REMAT_PRIMITIVES), "call"),
    "max": "maximum",
    "min": "minimum",
    "neg": "negate",
    "round": "round_nearest_afz",
    "logistic": "sigmoid",
    "pow": "power",
    "rem": "remainder",
    "sin": "sine",
    "cos": "cosine",
    "convert_element_type": "cast",
    "log1p": "log_plus_one",
    "expm1": "exponential_minus_one",
}


def from_jaxpr(jaxpr: Any, consts: Sequence[Any] = ()) -> Graph:
    data = {
        v: c for v, c in zip(jaxpr.constvars, consts, strict=False) if not isinstance(c, Tracer)
    }
    values = {var: _value(var) for var in jaxpr.invars}
    graph = Graph(list(values.values()), [], [], origin=jaxpr)

    def read(var: Any) -> Value:
        if isinstance(var, Literal):
            is_real = np.asarray(var.val).dtype != float0 and not np.iscomplexobj(var.val)
            is_number = is_real and np.ndim(var.val) == 0
            known = {"scalar": float(var.val)} if is_number else {"data": var.val}
            return _value(var, is_constant=True, **known)
        if var not in values:
            graph.constants.append(values.setdefault(var, _value(var, data=data.get(var))))
        return values[var]

    for eqn in jaxpr.eqns:
        name, params = _named(eqn.primitive.name, eqn.params)
        inputs, outputs = list(map(read, eqn.invars)), list(map(_value, eqn.outvars))
        if name == "select":
            inputs[1:] = inputs[:0:-1]
        regions = list(map(from_jaxpr, jaxprs_in_params(eqn.params)))
        graph.nodes.append(GraphNode(name, inputs, outputs, params, regions, eqn))
        values.update(zip(eqn.outvars, outputs, strict=True))
    graph.results = list(map(read, jaxpr.outvars))
    return graph


def _named(name: str, params: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    if name in _COMPARISONS:
        return "compare", {"direction": name.upper()}
    if name.startswith("reduce_") and "axes" in params:
        return "reduce", {"axes": tuple(params["axes"]), "by": name.removeprefix("reduce_")}
    if name.startswith("reduce_window_"):
        by, gaps = name.removeprefix("reduce_window_"), params["window_dilation"]
        return name, {**params, "by": by, "window_dilations": gaps}
    if name == "reshape" and params["dimensions"] is not None:
        return "transpose", {"permutation": params["dimensions"]}
    return "select" if name == "select_n" else _NAMES.get(name, name), params


def _value(var: Any, **known: Any) -> Value:
    return Value(tuple(getattr(var.aval, "shape", ())), dtype_name(var.aval), var, **known)


def dtype_name(aval: Any) -> str:
    name = str(aval.dtype.name) if hasattr(aval, "dtype") else "uint8"  # a token
    return "uint64" if "key" in name else name
