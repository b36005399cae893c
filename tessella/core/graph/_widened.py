"""Runs a jaxpr's equations with every narrower float taken as float32."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun, jaxprs_in_params

from tessella.core._body import Body
from tessella.core.graph._graph import Value
from tessella.core.graph._jaxprs import callee

_DTYPE_PARAMETERS = ("new_dtype", "dtype", "preferred_element_type")
_PRODUCTS = ("dot_general", "conv_general_dilated")
_NEED_THEIR_DTYPES = (
    "bitcast_convert_type",
    "nextafter",
    "pure_callback",
    "io_callback",
    "ffi_call",
)


def is_narrow(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def wide(x: Any) -> Any:
    return jnp.asarray(x, jnp.float32) if is_narrow(getattr(x, "dtype", None)) else x


def as_declared(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    own = zip(values, (getattr(var.aval, "dtype", None) for var in variables), strict=True)
    return [jnp.asarray(x, dtype) if is_narrow(dtype) else x for x, dtype in own]


def bound(eqn: Any, *operands: Any) -> list[Any]:
    """Runs the equation as it is written, in its own dtypes."""
    invars = [Var(each.aval) for each in eqn.invars]
    alone = Jaxpr([], invars, eqn.outvars, [eqn.replace(invars=invars)], eqn.effects, _ABOUT)
    return list(jaxpr_as_fun(ClosedJaxpr(alone, []))(*operands))


_ABOUT = jax.make_jaxpr(lambda: ())().jaxpr.debug_info._replace(arg_names=None, result_paths=None)


def bound_wide(eqn: Any, *operands: Any) -> list[Any]:
    """One that has a body of its own kind, or reads bits, keeps its dtypes inside."""
    name, params = eqn.primitive.name, dict(eqn.params)
    if body := callee(eqn):
        return run(body, operands, bound_wide)
    if name == "reduce_precision":
        return list(operands)
    if "op" in params and (own := params["op"].in_float32(*map(wide, operands))) is not None:
        return list(own)
    has_body = any(jaxprs_in_params(params)) or "op" in params
    if name in _NEED_THEIR_DTYPES or (has_body and "update_jaxpr" not in params):
        return list(map(wide, bound(eqn, *as_declared(operands, eqn.invars))))
    if params.get("update_jaxpr") and is_narrow(eqn.outvars[0].aval.dtype):  # a scatter's
        params["update_jaxpr"] = _widened_jaxpr(params["update_jaxpr"])
    params |= {key: jnp.dtype("float32") for key in _DTYPE_PARAMETERS if is_narrow(params.get(key))}
    if name in _PRODUCTS:
        params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*map(wide, operands), **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def _widened_jaxpr(combiner: Any) -> Any:
    """Returns a function of scalars, with float32 in place of their narrower type."""
    scalars = [jax.ShapeDtypeStruct((), jnp.float32)] * len(combiner.invars)
    closed = ClosedJaxpr(combiner, [])
    return jax.make_jaxpr(lambda *operands: run(closed, operands, bound_wide))(*scalars).jaxpr


@functools.partial(jax.jit, static_argnums=0)
def in_float32(body: Body, *operands: Any) -> list[Any]:
    return run(body.closed, operands, bound_wide)


def run(closed: Any, operands: Sequence[Any], bind: Any) -> list[Any]:
    """`bind` takes an equation and its operands. What is no longer needed is let go."""
    jaxpr = closed.jaxpr
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *operands), strict=True))
    last_read = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.invars}
    last_read |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(var: Any) -> Any:
        return _literal(var) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, bind(eqn, *map(read, eqn.invars)), strict=True))
        for var in eqn.invars:
            if not isinstance(var, Literal) and last_read[id(var)] is eqn:
                known.pop(var, None)
    return list(map(read, jaxpr.outvars))


def value_of(value: Value, data: Mapping[Value, Any], others: Mapping[Value, Any]) -> Any:
    """Works out a value of a jaxpr's graph, in float32 wherever it depends on a kernel's `data`.

    What is made of the `others` and of constants alone, such as a mask, is rounded as written.
    """
    found, from_data = {**others, **data}, set(data)

    def visit(x: Value) -> Any:
        if x not in found and (node := x.producer):
            given = {id(each.origin): visit(each) for each in node.inputs}
            operands = [given[id(var)] for var in node.origin.invars]
            if from_data.isdisjoint(node.inputs):
                made = bound(node.origin, *as_declared(operands, node.origin.invars))
            else:
                made = bound_wide(node.origin, *map(_single, operands))
                from_data.update(node.outputs)
            found.update(zip(node.outputs, made, strict=True))
        return wide(found[x] if x in found else _literal(x.origin))

    return _single(visit(value))


def _single(x: Any) -> Any:
    """A chip has no wider float than float32."""
    return jnp.asarray(x, jnp.float32) if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating) else x


def _literal(var: Any) -> Any:
    return jnp.asarray(var.val, var.aval.dtype) if is_narrow(var.aval.dtype) else var.val
