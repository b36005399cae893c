"""Rules for arithmetic, comparisons and activations, with torch's promotion of types."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from tessella.frontends.torch.ops._table import Known, Type, cast, is_half, rule, staged, widened

_AS_IN_NUMPY = """acos acosh asin asinh atan atan2 atanh bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor copysign cos cosh exp exp2 expm1 fmax fmin fmod gcd
    hypot lcm log log10 log1p log2 logaddexp maximum minimum nextafter reciprocal remainder sin sinh
    sqrt tan tanh"""
_IN_THE_RESULTS_TYPE: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "_conj": jnp.conj,
    "complex": lambda real, imaginary: real + 1j * imaginary,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "i0": special.i0,
    "lgamma": lax.lgamma,
    "mish": jax.nn.mish,
    "neg": jnp.negative,
    "polar": lambda length, angle: length * jnp.exp(1j * angle),
    "relu": jax.nn.relu,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}
_IN_THE_OPERANDS_TYPES = """abs angle ceil floor imag isinf isnan logical_and logical_not logical_or
    logical_xor real signbit trunc"""
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_LARGEST_INTEGER_POWER = 16


def _in_the_results_type(function: Callable[..., Any], y: Type, *operands: Any) -> Any:
    return function(*(cast(x, y.dtype) for x in operands))


def _in_their_own_types(function: Callable[..., Any], y: Type, *operands: Any) -> Any:
    return function(*operands)


def _compared(function: Callable[..., Any], y: Type, *operands: Any) -> Any:
    return function(*(cast(x, _common_type(*operands)) for x in operands))


for _name, _function in _IN_THE_RESULTS_TYPE.items():
    rule(_name)(functools.partial(_in_the_results_type, _function))
for _name in _IN_THE_OPERANDS_TYPES.split():
    rule(_name)(functools.partial(_in_their_own_types, getattr(jnp, _name)))
for _name, _function in _COMPARISONS.items():
    rule(_name)(functools.partial(_compared, _function))


def _common_type(*operands: Any) -> Any:
    """Arrays with axes decide, then those without and then numbers, unless one's kind is higher."""

    def kind(dtype: Any) -> int:
        return [jnp.issubdtype(dtype, each) for each in _KINDS].index(True)

    arrays = [x for x in operands if isinstance(x, jax.Array)]
    numbers = [x for x in operands if not isinstance(x, jax.Array)]
    ranks = (
        [x.dtype for x in arrays if x.ndim],
        [x.dtype for x in arrays if not x.ndim],
        [np.float32 if isinstance(x, float) else jnp.result_type(x) for x in numbers],
    )
    return max((jnp.result_type(*each) for each in ranks if each), key=kind)


def _for_arithmetic(y: Type, *operands: Any) -> list[Any]:
    """A 16-bit op is done in float32 if a number or a single element would not survive the cast."""

    def is_lost(x: Any) -> Any:
        if isinstance(x, jax.Array):
            return jnp.issubdtype(x.dtype, jnp.floating) and not is_half(x.dtype)
        limits = jnp.finfo(y.dtype)
        return 0 < abs(x) < float(limits.tiny) or float(limits.max) < abs(x) < math.inf

    dtype = jnp.float32 if is_half(y.dtype) and any(map(is_lost, operands)) else y.dtype
    return [cast(x, dtype) for x in operands]


@rule("add")
def _add(y: Type, a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b, factor = _for_arithmetic(y, a, b, alpha)
    return jnp.add(a, b if alpha == 1 else b * factor)


@rule("sub")
def _sub(y: Type, a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b, factor = _for_arithmetic(y, a, b, alpha)
    return jnp.subtract(a, b if alpha == 1 else b * factor)


@rule("mul")
def _mul(y: Type, a: Any, b: Any) -> Any:
    return jnp.multiply(*_for_arithmetic(y, a, b))


@rule("div")
def _div(y: Type, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b = _for_arithmetic(y, a, b)
    if rounding_mode is None:
        return jnp.divide(a, b)
    is_integer = jnp.issubdtype(y.dtype, jnp.integer)
    if rounding_mode == "trunc":
        return lax.div(*jnp.broadcast_arrays(a, b)) if is_integer else jnp.trunc(jnp.divide(a, b))
    if is_integer:
        return jnp.floor_divide(a, b)
    a, b = (widened(jnp.asarray(x)) for x in (a, b))
    return jnp.where(b == 0, a / b, jnp.floor_divide(a, b))


@rule("pow")
def _pow(y: Type, base: Any, exponent: Any) -> Any:
    base = jnp.asarray(cast(base, y.dtype))
    if isinstance(exponent, int | float) and y.dtype != bool:
        if abs(exponent) <= _LARGEST_INTEGER_POWER and exponent == int(exponent):
            return lax.integer_pow(base, int(exponent))
        if abs(exponent) == 0.5:
            return jnp.sqrt(base) if exponent > 0 else lax.rsqrt(base)
    base = widened(base)
    exponent = cast(exponent, base.dtype)
    if not jnp.issubdtype(y.dtype, jnp.signedinteger):
        return jnp.power(base, exponent)
    power = jnp.power(base, jnp.abs(exponent))
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, power)


@rule("bitwise_and", reads_constants=True)
def _and(y: Type, *operands: Any) -> Any:
    """Transformers starts each mask from True, which would take a launch."""
    for constant, other in (operands, operands[::-1]):
        if y.dtype == bool and isinstance(constant, Known) and constant.elements.all():
            return jnp.broadcast_to(staged(other), y.shape)
    return _in_the_results_type(jnp.bitwise_and, y, *map(staged, operands))


@rule("sign")
def _sign(y: Type, x: jax.Array) -> Any:
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


@rule("round")
def _round(y: Type, x: jax.Array, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return jnp.round(widened(x) * scale) / scale
    return jnp.round(widened(x) / scale) * scale if decimals else jnp.round(x)


@rule("where.self")
def _where(y: Type, condition: jax.Array, a: Any, b: Any) -> Any:
    return jnp.where(condition, cast(a, y.dtype), cast(b, y.dtype))


@rule("masked_fill")
def _masked_fill(y: Type, x: jax.Array, mask: jax.Array, value: Any) -> Any:
    return _where(y, mask, value, x)


@rule("clamp")
def _clamp(y: Type, x: Any, min: Any = None, max: Any = None) -> Any:
    x = cast(x, y.dtype)
    x = x if min is None else jnp.maximum(x, _bound(min, y.dtype))
    return x if max is None else jnp.minimum(x, _bound(max, y.dtype))


def _bound(limit: Any, dtype: Any) -> Any:
    if isinstance(limit, int) and jnp.issubdtype(dtype, jnp.integer):
        limit = sorted([jnp.iinfo(dtype).min, limit, jnp.iinfo(dtype).max])[1]
    return cast(limit, dtype)


@rule("hardtanh")
def _hardtanh(y: Type, x: jax.Array, low: float = -1, high: float = 1) -> Any:
    return _clamp(y, x, low, high)


@rule("gelu")
def _gelu(y: Type, x: jax.Array, approximate: str = "none") -> Any:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@rule("leaky_relu")
def _leaky_relu(y: Type, x: jax.Array, slope: float = 0.01) -> Any:
    return jnp.where(x > 0, x, x * slope)


@rule("elu")
def _elu(y: Type, x: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if scale == input_scale == 1:
        return jax.nn.elu(x, alpha)
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.minimum(x, 0) * input_scale))


@rule("softplus")
def _softplus(y: Type, x: jax.Array, beta: float = 1, threshold: float = 20) -> Any:
    if beta == 1 and threshold >= 20:  # from there on, softplus is x in float32
        return jax.nn.softplus(x)
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@rule("view_as_complex")
def _view_as_complex(y: Type, x: jax.Array) -> Any:
    return lax.complex(x[..., 0], x[..., 1])


@rule("view_as_real")
def _view_as_real(y: Type, x: jax.Array) -> Any:
    return jnp.stack([x.real, x.imag], -1)
