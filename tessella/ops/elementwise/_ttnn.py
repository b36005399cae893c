"""The ttnn call of each elementwise op."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tessella.core._meaning import Ordinary
from tessella.core._stored import Array
from tessella.core._ttnn_calls import (
    ANY_SHAPE,
    IN_DRAM,
    Argument,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    Shape,
    any_rows,
    merged_axes,
    number_text,
    ttnn_call,
)
from tessella.core._ttnn_text import activation_text, dtype_text
from tessella.core.programs._products import activation_of
from tessella.ops.elementwise._op import Elementwise
from tessella.ops.elementwise._values import NARROW, TTNN_NAMES

_FUNCTIONS = {
    **{
        name: name
        for name in (
            *("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "cbrt", "reciprocal", "erf", "erfc"),
            *("tan", "asin", "acos", "atan", "tanh", "sinh", "cosh", "asinh", "acosh", "atanh"),
            *("relu", "relu6", "sigmoid", "silu", "gelu", "softplus", "mish", "elu"),
            *("hardswish", "hardsigmoid"),
            *("abs", "sign", "floor", "ceil", "add", "maximum", "minimum", "atan2", "clamp"),
        )
    },
    **{name: f"logical_{name}" for name in ("and", "or", "xor", "not")},
    **TTNN_NAMES,
    "negate": "neg",
    "erf_inv": "erfinv",
    "is_finite": "isfinite",
    "round_nearest_even": "round",
    "sub": "subtract",
    "mul": "multiply",
    "square": "multiply",
    "dot_general": "multiply",
    "div": "divide",
    "power": "pow",
    "remainder": "fmod",
    "select": "where",
    "cast": "typecast",
}
_OF_INTEGERS = (
    *("add", "sub", "mul", "square", "maximum", "minimum", "negate", "abs"),
    *("compare", "select", "cast"),
)
_WITH_NUMBER_FIRST = {
    **{name: name for name in ("add", "multiply", "maximum", "minimum", "eq", "ne")},
    **{f"logical_{name}": f"logical_{name}" for name in ("and", "or", "xor")},
    "subtract": "rsub",
    "divide": "rdiv",
    "lt": "gt",
    "le": "ge",
    "gt": "lt",
    "ge": "le",
}
"""The function that gives the same for the operands the other way round."""
_ROUNDS_UP = {"lt": True, "ge": True, "le": False, "gt": False}
"""To which side a comparison's number goes, so that each bfloat16 compares with it as before."""
MULTIPLY_FAST = '''
def multiply_fast(a, b, **options):
    """Multiplies on the matrix unit. Older ttnn has no keyword for that."""
    try:
        return ttnn.multiply(a, b, fast_and_approximate_mode=True, **options)
    except TypeError:
        return ttnn.multiply(a, b, **options)
'''


@ttnn_call(Elementwise.kind)
def _call(request: CallRequest[Elementwise]) -> Call:
    op, meaning, keywords = request.op, request.meaning.core, request.keywords()
    name, params = (
        (meaning.name, meaning.params) if isinstance(meaning, Ordinary) else (op.name, {})
    )
    arrays = [request.inputs[place] for place in request.operands]
    name = op.name if name == "copy" else name
    if op.in_place or op.more_results or not arrays:
        raise NoCallError("a port has no random numbers and changes no array; leave that out")
    if any("int" in x.dtype for x in arrays) and name not in _OF_INTEGERS:
        raise NoCallError("ttnn has that only for floats; cast the operands first")
    if any("complex" in x.dtype or "64" in x.dtype for x in (*arrays, *request.outputs)):
        raise NoCallError("ttnn has no complex numbers and none of 64 bits; cast the operands")
    is_outer = name == "dot_general"
    *shapes, made = _outer_shapes(op) if is_outer else _shapes(arrays, request.outputs[0])
    given: list[Argument] = [
        Operand(place, shape, name="operand", may_be_narrow=True)
        if x.scalar is None
        else number_text(x.scalar, x.dtype)
        for place, x, shape in zip(request.operands, arrays, shapes, strict=True)
    ]
    results = (Result(made),)
    if name == "select" and "int" in (dtype := request.outputs[0].dtype):
        # ttnn takes numbers as floats there, and needs the condition in the values' format.
        wanted = zip(request.operands, shapes, strict=True)
        given = [Operand(*each, name="operand", dtype=dtype, may_be_narrow=True) for each in wanted]
    if (activation := activation_of(op, name)) in ("gelu_tanh", "gelu_approx"):
        chain = f"[{activation_text(activation)}]"
        return Call("ttnn.unary_chain", [*given, chain], keywords, results)
    function = _function(name, params, arrays, request.outputs[0])
    if op.casts_its_answer:
        answer = Call(f"ttnn.{function}", given, IN_DRAM)
        return Call("ttnn.typecast", [answer, dtype_text("bool")], keywords, results)
    if function == "ne" and name == "cast":
        given = [*given, "0"]
    elif op.clears_padding:
        given = [Call("ttnn.fill_implicit_tile_padding", [*given, "0.0"], is_view=True)]
    elif name == "square":
        given = given * 2
    elif name == "clamp":
        given = [given[1], given[0], given[2]]
    if isinstance(given[0], str):
        if function not in _WITH_NUMBER_FIRST:
            raise NoCallError("ttnn needs an array as its first operand; write it the other way")
        function, given = _WITH_NUMBER_FIRST[function], given[::-1]
    if function in _ROUNDS_UP and (number := _compared_number(arrays)) is not None:
        given[1] = number_text(_neighbour(number, is_above=_ROUNDS_UP[function]), "float32")
    if function == "multiply" and op.approximate:
        return Call("multiply_fast", given, keywords, results, MULTIPLY_FAST)
    return Call(f"ttnn.{function}", given, keywords, results)


def _function(name: str, params: Mapping[str, Any], arrays: Sequence[Array], result: Array) -> str:
    if name == "compare" and not params["is_total_order"]:
        return str(params["direction"]).lower()
    if name == "cast" and result.dtype == "bool" != arrays[0].dtype:
        return "ne"
    if name not in _FUNCTIONS:
        raise NoCallError("write it with other ops, or call it outside the offloaded function")
    return _FUNCTIONS[name]


def _compared_number(arrays: Sequence[Array]) -> float | None:
    """Returns the number that an array of 16 bits or fewer is compared with, if there is one."""
    is_narrow = any(x.scalar is None and x.format in NARROW for x in arrays)
    return next((x.scalar for x in arrays if x.scalar is not None and is_narrow), None)


def _neighbour(number: float, *, is_above: bool) -> float:
    """Returns the nearest bfloat16 on that side. ttnn would round the number itself."""
    bits = int(np.float32(number).view(np.uint32))
    is_outward = is_above == (number > 0)
    return float(np.uint32((bits + 0xFFFF * is_outward) & 0xFFFF0000).view(np.float32))


def _shapes(arrays: Sequence[Array], result: Array) -> Sequence[Shape]:
    """Returns a shape for each operand and then for the result, in which ttnn broadcasts alike."""
    shapes = merged_axes([x.extent for x in (*arrays, result)])
    if all(math.prod(shape) == 1 or shape == shapes[-1] for shape in shapes):
        return [ANY_SHAPE if shape == shapes[-1] else shape for shape in shapes]
    if math.prod(shapes[-1][:-2]) == 1:
        return [any_rows(shape[-1]) if shape[-2] > 1 else shape for shape in shapes]
    return shapes


def _outer_shapes(op: Elementwise) -> Sequence[Shape]:
    """An outer product's operands are [batch, M, 1] and [batch, 1, N], or as large as it is."""
    a, b = op.operands
    if a.size == b.size == op.result.size:
        return [ANY_SHAPE] * 3
    batch = a.size * b.size // op.result.size
    m, n = a.size // batch, b.size // batch
    return (1, batch, m, 1), (1, batch, 1, n), (1, batch, m, n)
