"""tt-lang's functions of a block's elements, and its reductions.

Each line names the library's operations that price a function. Where the vendor has published no
timing for one, those of a similar function stand in.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella.errors import _ArgumentError
from tessella.ttl import _arithmetic
from tessella.ttl._blocks import (
    Block,
    checked_axes,
    compute_thread,
    evaluated,
    mapped,
    priced,
    unpacked_by_matrix_unit,
)

_Function = Callable[..., Block]


def _unary(prices: str, function: Callable[[Any], Any], table: str = "") -> _Function:
    def apply(block: Block) -> Block:
        """Applies the function to each element."""
        return mapped(prices, function, [block], table=table)

    return apply


def _binary(prices: str, function: Callable[[Any, Any], Any]) -> _Function:
    def apply(a: Block, b: Block) -> Block:
        """Applies the function to each pair of elements. A comparison gives 1 or 0."""
        return mapped(prices, function, [a, b])

    return apply


def _with_numbers(prices: str) -> Callable[[Callable[..., Any]], _Function]:
    """Makes a function of a block, from one of an array and some numbers."""

    def decorate(function: Callable[..., Any]) -> _Function:
        @functools.wraps(function)
        def apply(*args: Any, **kwargs: Any) -> Block:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            return mapped(prices, function, bound.args[:1], *bound.args[1:])

        return apply

    return decorate


abs = _unary("abs", jnp.abs)
acos = _unary("asin", jnp.arccos, "acos")
acosh = _unary("binary sqrt binary log", jnp.arccosh)
asin = _unary("asin", jnp.arcsin, "asin")
asinh = _unary("binary sqrt binary log", jnp.arcsinh)
atan = _unary("asin", jnp.arctan, "atan")
atanh = _unary("reciprocal binary log", jnp.arctanh)
ceil = _unary("ceil", jnp.ceil)
cos = _unary("cosine", jnp.cos, "cos")
exp = _unary("exp", jnp.exp, "exp")
exp2 = _unary("exp", jnp.exp2, "exp2")
expm1 = _unary("exponential_minus_one", jnp.expm1, "expm1")
floor = _unary("floor", jnp.floor)
frac = _unary("floor binary", lambda x: x - jnp.trunc(x))
gelu = _unary("gelu", lambda x: jax.nn.gelu(x, approximate=False), "gelu")
hardsigmoid = _unary("hardsigmoid", jax.nn.hard_sigmoid, "hardsigmoid")
log = _unary("log", jnp.log, "log")
logp1 = _unary("log_plus_one", jnp.log1p, "log1p")
neg = _unary("negate", jnp.negative)
recip = _unary("reciprocal", jnp.reciprocal, "reciprocal")
relu = _unary("relu", jax.nn.relu)
rsqrt = _unary("rsqrt", jax.lax.rsqrt, "rsqrt")
selu = _unary("elu", jax.nn.selu)
sigmoid = _unary("sigmoid", jax.nn.sigmoid, "sigmoid")
sign = _unary("sign", jnp.sign)
signbit = _unary("sign", jnp.signbit)
silu = _unary("silu", jax.nn.silu, "silu")
sin = _unary("sine", jnp.sin, "sin")
softsign = _unary("abs reciprocal binary", jax.nn.soft_sign)
sqrt = _unary("sqrt", jnp.sqrt, "sqrt")
square = _unary("binary", jnp.square)
tan = _unary("tan", jnp.tan, "tan")
tanh = _unary("tanh", jnp.tanh, "tanh")
trunc = _unary("floor", jnp.trunc)

max = _binary("maximum", jnp.maximum)
min = _binary("minimum", jnp.minimum)
eq = _binary("compare", jnp.equal)
gt = _binary("compare", jnp.greater)
lt = _binary("compare", jnp.less)
ne = _binary("compare", jnp.not_equal)


@_with_numbers("binary")
def rsub(a: Any, b: float) -> Any:
    """Returns b - a."""
    return b - a


@_with_numbers("clamp")
def relu_max(expr: Any, upper_limit: float) -> Any:
    """Returns the ReLU, but at most the limit."""
    return jnp.minimum(jax.nn.relu(expr), upper_limit)


@_with_numbers("clamp")
def relu_min(expr: Any, lower_limit: float) -> Any:
    """Returns the ReLU, but at least the limit."""
    return jax.nn.relu(jnp.maximum(expr, lower_limit))


@_with_numbers("binary")
def leaky_relu(expr: Any, slope: float) -> Any:
    """Multiplies what is negative by the slope."""
    return jax.nn.leaky_relu(expr, slope)


@_with_numbers("binary")
def prelu(expr: Any, alpha: float) -> Any:
    """Multiplies what is negative by alpha."""
    return jax.nn.leaky_relu(expr, alpha)


@_with_numbers("elu")
def elu(expr: Any, alpha: float) -> Any:
    """Returns alpha * (exp(x) - 1) where x is negative."""
    return jax.nn.elu(expr, alpha)


@_with_numbers("elu")
def celu(expr: Any, alpha: float, alpha_recip: float) -> Any:
    """Returns alpha * (exp(x / alpha) - 1) where x is negative."""
    return jax.nn.celu(expr, alpha)


@_with_numbers("softplus")
def softplus(expr: Any, beta: float, beta_reciprocal: float, threshold: float) -> Any:
    """Returns log(1 + exp(beta * x)) / beta, or x where beta * x is past the threshold."""
    return jnp.where(expr * beta > threshold, expr, jax.nn.softplus(expr * beta) / beta)


@_with_numbers("clamp")
def hardtanh(expr: Any, min_val: float, max_val: float) -> Any:
    """Brings each element within the limits."""
    return jnp.clip(expr, min_val, max_val)


@_with_numbers("clamp")
def clamp(expr: Any, min: float, max: float) -> Any:
    """Brings each element within the limits."""
    return jnp.clip(expr, min, max)


@_with_numbers("select")
def threshold(expr: Any, threshold: float, value: float) -> Any:
    """Puts the value in place of each element that is greater than the threshold."""
    return jnp.where(expr > threshold, value, expr)


@_with_numbers("binary round_nearest_even binary")
def round(expr: Any, decimals: int = 0) -> Any:
    """Rounds to so many decimal places, with ties to even."""
    return jnp.round(expr, int(decimals))


def matmul(a: Block, b: Block) -> Block:
    """Returns a @ b."""
    return a @ b


def reduce_sum(block: Block, dims: Sequence[int], shape: Sequence[int]) -> Block:
    """Adds up along those axes, which have one tile in the result's `shape`.

    A sum along the last axis is in each tile's first column, and one along the axis before in its
    first row. The other elements are zero.
    """
    return _reduced("sum", block, dims, tuple(shape))


def reduce_max(block: Block, dims: Sequence[int], shape: Sequence[int]) -> Block:
    """Takes the largest along those axes, and places it as `reduce_sum` does."""
    return _reduced("max", block, dims, tuple(shape))


def _reduced(name: str, block: Block, dims: Sequence[int], shape: tuple[int, ...]) -> Block:
    thread = compute_thread(block)
    axes = checked_axes(thread, dims, len(block.shape))
    wanted = tuple(1 if axis in axes else size for axis, size in enumerate(block.shape))
    if shape != wanted or len(shape) < 2:
        raise thread.fault(
            _ArgumentError,
            f"reduces {block.shape} tiles along {list(dims)} to {shape}; that gives {wanted}, and "
            "needs two axes or more",
        )
    formats = unpacked_by_matrix_unit(thread, block)
    made = evaluated(thread, shape, _arithmetic.reduced, [block], name, axes)
    return priced(made, "reduce", len(block), formats, depth=len(block) // len(made))


__all__ = [
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "celu", "clamp", "cos"),
    *("elu", "eq", "exp", "exp2", "expm1", "floor", "frac", "gelu", "gt", "hardsigmoid"),
    *("hardtanh", "leaky_relu", "log", "logp1", "lt", "matmul", "max", "min", "ne", "neg"),
    *("prelu", "recip", "reduce_max", "reduce_sum", "relu", "relu_max", "relu_min", "round"),
    *("rsqrt", "rsub", "selu", "sigmoid", "sign", "signbit", "silu", "sin", "softplus"),
    *("softsign", "sqrt", "square", "tan", "tanh", "threshold", "trunc"),
]
