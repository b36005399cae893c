"""Reads the jaxpr of one shard as passes over tile memory, and finds how much of that it needs."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import Literal

from tessella._jax_versions import REMAT_PRIMITIVES
from tessella.errors import ClockError
from tessella.kernels._map import Pass
from tessella.sim._stock_prices import SIMPLE

_SAME_NAME = (
    *("add", "sub", "mul", "div", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "erfc", "cbrt"),
    *("asin", "tan", *SIMPLE),
)
_ELEMENTWISE = {
    **{name: name for name in _SAME_NAME},
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"), "compare"),
    **dict.fromkeys(("population_count", "clz", "nextafter", "reduce_precision", "iota"), "simple"),
    **dict.fromkeys(("acos", "atan", "atan2", "asinh", "acosh", "atanh", "erf_inv"), "asin"),
    **dict.fromkeys(("square", "one_minus_square", "fma", "fmuladd", "mulhi"), "mul"),
    **dict.fromkeys(("exp2", "sinh", "cosh"), "exp"),
    "add_any": "add",
    "max": "maximum",
    "min": "minimum",
    "neg": "negate",
    "select_n": "select",
    "round": "round_nearest_afz",
    "logistic": "sigmoid",
    "pow": "power",
    "rem": "remainder",
    "sin": "sine",
    "cos": "cosine",
    "convert_element_type": "cast",
    "log2": "log",
    "log1p": "log_plus_one",
    "expm1": "exponential_minus_one",
}
_COPIES = (
    *("copy", "broadcast_in_dim", "slice", "dynamic_slice", "concatenate", "pad", "rev", "tile"),
    *("split", "stack", "unstack"),
)
_VIEWS = (
    *("reshape", "squeeze", "stop_gradient", "bitcast_convert_type", "pvary", "name"),
    *("random_wrap", "random_unwrap", "device_put", "stage"),
)
_CALLS = (
    *("jit", "closed_call", "eval_jaxpr", *REMAT_PRIMITIVES),
    *("custom_jvp_call", "custom_vjp_call"),
)
_BODIES = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"], "cond": ["branches"]}
_THREEFRY_OPERATIONS = 115
"""For two words: 20 rounds of an add, a rotation in three steps and an xor, and the key's adds."""
_STEPS = {"cumulative": 3, "argument": 4, "index": 8, "comparison": 8}
"""Assumed, for each element of work that is done in order."""


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    base: Value | None = None
    """Whose memory it is a view of."""

    @property
    def stored(self) -> Value:
        return self.base.stored if self.base else self

    @property
    def is_scalar(self) -> bool:
        return math.prod(self.stored.aval.shape) == 1


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]
    body: list[Op] = dataclasses.field(default_factory=list)


class Body:
    """A jaxpr's live ops, with the functions that it calls inlined."""

    def __init__(self, jaxpr: Any) -> None:
        self.arguments = [Value(var.aval) for var in jaxpr.invars]
        self.constants: list[Value] = []
        self.ops, self.results = self._live(jaxpr, self.arguments)

    def _live(self, jaxpr: Any, arguments: list[Value]) -> tuple[list[Op], list[Value]]:
        ops: list[Op] = []
        results = self._inline(jaxpr, arguments, ops)
        needed, live = set(results), []
        for op in reversed(ops):
            if needed.intersection(op.outputs):
                needed.update(op.inputs)
                live.append(op)
        return _simplified(live[::-1], results), results

    def _inline(self, jaxpr: Any, arguments: list[Value], ops: list[Op]) -> list[Value]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars[::-1], arguments[::-1], strict=False))

        def value(var: Any) -> Value:
            if isinstance(var, Literal):
                return Value(var.aval)
            if var not in values:
                self.constants.append(values.setdefault(var, Value(var.aval)))
            return values[var]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, [value(var) for var in eqn.invars]
            inner = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
            if name in _CALLS:
                outputs = self._inline(inner, inputs, ops)
            else:
                outputs = [Value(var.aval) for var in eqn.outvars]
                ops.append(Op(name, inputs, outputs, eqn.params))
                for key in _BODIES.get(name, ()):
                    bodies = eqn.params[key] if key == "branches" else [eqn.params[key]]
                    for body in (getattr(each, "jaxpr", each) for each in bodies):
                        ops[-1].body += self._live(body, [Value(v.aval) for v in body.invars])[0]
                if name == "reshape" and eqn.params["dimensions"] is not None:
                    ops[-1].name = "transpose"
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [value(var) for var in jaxpr.outvars]

    def passes(self) -> list[Pass]:
        """Raises `ClockError` if some op has no price."""
        return [each for each in _passes(self.ops) if math.prod(each.shape) * each.times]

    def temporaries(self, size: Callable[[Value], int]) -> list[Value]:
        """Those that exist when they take the most room."""
        return _fullest(self.ops, {each.stored for each in self.results}, size)


def _simplified(ops: list[Op], results: list[Value]) -> list[Op]:
    """Marks the views, and joins each a + s * b into one op."""
    readers: dict[Value, list[Op | None]] = collections.defaultdict(list)
    for reader, values in (*((op, op.inputs) for op in ops), (None, results)):
        for value in values:
            readers[value].append(reader)
    kept = []
    for op in ops:
        result, users = op.outputs[0], readers[op.outputs[0]]
        stays_narrow = all(u and u.name in (*_ELEMENTWISE, "broadcast_in_dim") for u in users)
        same_type = (
            op.name == "convert_element_type" and op.inputs[0].aval.dtype == result.aval.dtype
        )
        if op.name in _VIEWS or same_type or (op.name == "broadcast_in_dim" and stays_narrow):
            result.base = op.inputs[0]
            continue
        arrays = [each for each in op.inputs if not each.is_scalar]
        add = users[0] if op.name == "mul" and len(arrays) == len(users) == 1 else None
        if add and add.name in ("add", "sub") and not any(each.is_scalar for each in add.inputs):
            add.name, add.inputs = (
                "scaled_add",
                [*(v for v in add.inputs if v is not result), *arrays],
            )
            continue
        kept.append(op)
    return kept


def _fullest(ops: Sequence[Op], results: set[Value], size: Callable[[Value], int]) -> list[Value]:
    last_read = {value.stored: i for i, op in enumerate(ops) for value in op.inputs}
    live: list[Value] = []
    fullest: list[Value] = []
    for i, op in enumerate(ops):
        live += [value for value in op.outputs if value not in results]
        now = live + _fullest(op.body, set(), size)
        fullest = max(fullest, now, key=lambda values: sum(map(size, values)))
        live = [value for value in live if last_read.get(value, i) > i]
    return fullest


def dtype_name(aval: Any) -> str:
    return "uint64" if "key" in aval.dtype.name else str(aval.dtype.name)


def _passes(ops: Sequence[Op]) -> Iterator[Pass]:
    for op in ops:
        if op.name == "scan":
            yield from (p._replace(times=p.times * op.params["length"]) for p in _passes(op.body))
        elif op.name in ("while", "cond"):
            raise ClockError(
                f"data decides a {op.name} inside tile_map, so each tile could take its own time; "
                "use jnp.where or a loop of fixed length, or put the tile_map inside the loop"
            )
        elif op.name != "optimization_barrier":
            yield from _passes_of(op)


def _passes_of(op: Op) -> Iterator[Pass]:
    name, params, result = op.name, op.params, op.outputs[0].aval
    source = op.inputs[0].aval if op.inputs else result
    arrays = [each for each in op.inputs if not each.is_scalar] or op.inputs[-1:]
    inputs = tuple(dtype_name(each.aval) for each in arrays[::-1])
    each = Pass(name, tuple(result.shape), inputs, dtype_name(result))

    def in_order(kind: str, count: int) -> Pass:
        return each._replace(operation="sequential", shape=(_STEPS[kind] * count,))

    if name in _ELEMENTWISE or name == "scaled_add":
        yield each._replace(operation=_ELEMENTWISE.get(name, name))
    elif name == "integer_pow":
        power = abs(params["y"])
        yield each._replace(
            operation="mul", times=max(power.bit_length() + power.bit_count() - 2, 0)
        )
        yield each._replace(operation="reciprocal", times=int(params["y"] < 0))
    elif name in _COPIES or name == "transpose":
        operation = "transpose" if name == "transpose" else "copy"
        yield from (each._replace(operation=operation, shape=v.aval.shape) for v in op.outputs)
    elif name == "dynamic_update_slice":
        yield each._replace(operation="copy", shape=op.inputs[1].aval.shape)
    elif name.startswith("reduce_") and "axes" in params:
        yield each._replace(operation="reduce", shape=source.shape, axes=tuple(params["axes"]))
    elif name == "dot_general":
        yield each._replace(operation="matmul", shape=_matrices(op))
    elif name in ("cumsum", "cumprod", "cummax", "cummin", "argmax", "argmin"):
        yield in_order("cumulative" if name.startswith("cum") else "argument", source.size)
    elif name == "gather" or name.startswith("scatter"):
        moved = result if name == "gather" else op.inputs[2].aval
        yield in_order("index", math.prod(op.inputs[1].aval.shape[:-1]))
        yield each._replace(operation="copy", shape=moved.shape, inputs=(dtype_name(moved),))
    elif name in ("sort", "top_k"):
        length = params["k"] if name == "top_k" else source.shape[params["dimension"]]
        yield in_order("comparison", source.size * max(length - 1, 1).bit_length())
    elif name in ("random_bits", "random_split", "random_fold_in", "random_seed"):
        yield Pass("xor", result.shape, ("uint32",), "uint32", times=_THREEFRY_OPERATIONS)
    else:
        raise ClockError(
            f"tile_map has no price for {name}; call it outside tile_map, where a kernel of "
            "Tessella's is counted and any other op is host work"
        )


def _matrices(dot: Op) -> tuple[int, int, int, int]:
    (contracted, _), (batched, _) = dot.params["dimension_numbers"]
    left, right = (each.aval.shape for each in dot.inputs)
    k, batch = (math.prod(left[axis] for axis in axes) for axes in (contracted, batched))
    m, n = (math.prod(shape) // max(batch * k, 1) for shape in (left, right))
    return batch, m, k, n
