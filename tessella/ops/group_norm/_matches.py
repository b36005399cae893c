"""Proves that a value standardises an array over several axes, with a scale and a bias.

Each value is read as a polynomial in x, the means of its powers, and other arrays. However the
variance is spelled, it then comes to the mean of the squares less the squared mean.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.core.graph._algebra import IN_ORDER, cone
from tessella.core.graph._casts import behind_exactly
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._spread import Other, is_whole, spread
from tessella.core.graph._strides import Run, Strides
from tessella.ops.norm._algebra import EXPONENTS

_MOST_TERMS = 16
_DIGITS = 6
"""Coefficients are equal if they agree in so many, since a mean may multiply by a rounded 1 / n."""

_Monomial = frozenset[tuple[Hashable, int]]
"""Symbols with their powers. A `Value` among them is another array."""
_Polynomial = frozenset[tuple[_Monomial, float]]
_CONSTANT: _Monomial = frozenset()


class _Moment(Frozen):
    """The mean of a power of x."""

    power: int


class _Deviation(Frozen):
    """The square root of the variance plus eps."""

    eps: float


class FoundGroupNorm(NamedTuple):
    x: Value
    last: GraphNode
    inner: list[GraphNode]
    examples: int
    groups: int
    eps: float
    runs: tuple[Run, ...]
    """The elements of x that make up one group."""
    parameters: dict[str, Value] | None
    """Its `gamma` and its `beta`, if it has them. None if either is more than one array."""


def group_norms(found: Subject) -> Iterator[FoundGroupNorm]:
    """Yields each with more or less of its scale and bias, which may be as long as one axis."""
    sums = (node for node in found.named("reduce") if len(node.params.get("axes", ())) > 1)
    for x in dict.fromkeys(behind_exactly(node.inputs[0], [], IN_ORDER) for node in sums):
        known = spread(x, found, _Polynomials())
        for y, function in known.items():
            if not (y.producer and function.row and is_whole(y, function, x)):
                continue
            are_small = all(behind_exactly(v, []).size <= max(x.shape) for v in function.others)
            is_in_order = function.strides == Strides.whole(x.size)
            if are_small and is_in_order and (affine := _scale_and_bias(function.form)):
                runs = function.row.runs
                mixes_examples = any(size * step > x.size // x.shape[0] for size, step in runs)
                examples = 1 if mixes_examples else x.shape[0]
                statistics = x.size // math.prod(size for size, _ in runs)
                inner = cone(y.producer, [x], known)
                symbols = (symbol for monomial, _ in function.form for symbol, _ in monomial)
                eps = next(each.eps for each in symbols if isinstance(each, _Deviation))
                groups, parameters = max(statistics // examples, 1), _parameters(*affine, x.dtype)
                yield FoundGroupNorm(x, y.producer, inner, examples, groups, eps, runs, parameters)


def _parameters(scale: _Polynomial, bias: _Polynomial, dtype: str) -> dict[str, Value] | None:
    """A factor may differ from 1 by as much as the dtype rounds, as a root of the count does."""
    found: dict[str, Value] = {}
    for name, given in (("gamma", scale), ("beta", bias)) if bias else [("gamma", scale)]:
        (monomial, factor), *others = given
        if others or abs(factor - 1) > max(float(jnp.finfo(dtype).eps), 10.0**-_DIGITS):
            return None
        match [*monomial]:
            case [(Value() as array, 1)]:
                found[name] = array
            case [] if name == "gamma":
                pass
            case _:
                return None
    return found


def _sum(terms: Iterable[tuple[_Monomial, float]]) -> _Polynomial:
    sums = collections.defaultdict[_Monomial, float](float)
    for monomial, coefficient in terms:
        sums[monomial] += coefficient
    return frozenset(term for term in sums.items() if term[1])


def _of(symbol: Hashable, power: int = 1) -> _Polynomial:
    return frozenset([(frozenset([(symbol, power)]), 1.0)])


def _number(number: float) -> _Polynomial:
    return _sum([(_CONSTANT, number)])


def _product(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    def times(first: _Monomial, second: _Monomial) -> _Monomial:
        powers = collections.Counter(dict(first))
        powers.update(dict(second))
        return frozenset(each for each in powers.items() if each[1])

    return _sum((times(m, n), c * d) for (m, c), (n, d) in itertools.product(a, b))


def _difference(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    return _sum([*a, *_product(b, _number(-1))])


def _rounded(polynomial: _Polynomial) -> _Polynomial:
    return frozenset((monomial, float(f"{c:.{_DIGITS}g}")) for monomial, c in polynomial)


_X, _MEAN = _of("x"), _of(_Moment(1))
_VARIANCE = _difference(_of(_Moment(2)), _product(_MEAN, _MEAN))


class _Polynomials:
    """The `Algebra` of a norm."""

    root = _X

    def reduced(self, node: GraphNode, form: _Polynomial, terms: int) -> _Polynomial | None:
        if node.params["by"] != "sum" or any(isinstance(s, Value) for m, _ in form for s, _ in m):
            return None
        means: list[tuple[_Monomial, float]] = []
        for monomial, coefficient in form:
            powers = dict(monomial)
            moment = _of(_Moment(powers.pop("x"))) if "x" in powers else _number(1)
            means += _product(moment, _sum([(frozenset(powers.items()), coefficient * terms)]))
        return _sum(means)

    def applied(self, node: GraphNode, operands: Sequence[Any]) -> _Polynomial | None:
        if any(isinstance(x, float) and not math.isfinite(x) for x in operands):
            return None
        result = _applied(node, list(map(_as_polynomial, operands)))
        return result if result and len(result) <= _MOST_TERMS else None


def _as_polynomial(x: Other | float | _Polynomial) -> _Polynomial:
    return _of(x.source) if isinstance(x, Other) else x if isinstance(x, frozenset) else _number(x)


def _applied(node: GraphNode, operands: Sequence[_Polynomial]) -> _Polynomial | None:
    applied: list[Any] = [node.name, *operands]
    match applied:
        case "add", a, b:
            return _sum([*a, *b])
        case "sub", a, b:
            return _difference(a, b)
        case "negate", a:
            return _product(a, _number(-1))
        case "mul", a, b:
            return _product(a, b)
        case "div", a, b if inverse := _power(b, -1):
            return _product(a, inverse)
        case "square" | "sqrt" | "rsqrt", a:
            return _power(a, EXPONENTS[node.name])
        case "integer_pow", a:
            return _power(a, node.params["y"])
        case "power", a, b if dict(b).keys() == {_CONSTANT}:
            return _power(a, dict(b)[_CONSTANT])
        case "maximum", a, b if not a or not b:  # rounding may have made the variance negative
            return a | b if _as_variance(a | b) else None
    return None


def _power(base: _Polynomial, exponent: float) -> _Polynomial | None:
    if exponent == 2:
        return _product(base, base)
    if exponent == -1 and len(base) == 1:
        ((monomial, coefficient),) = base
        return _sum([(frozenset((symbol, -power) for symbol, power in monomial), 1 / coefficient)])
    if abs(exponent) == 0.5 and (variance := _as_variance(base)):
        scale, eps = variance
        return _product(_number(scale**exponent), _of(_Deviation(eps), 1 if exponent > 0 else -1))
    return None


def _as_variance(polynomial: _Polynomial) -> tuple[float, float] | None:
    """Returns the scale and the eps with which it is scale * (variance + eps), if there are any."""
    ((squares, _),) = _of(_Moment(2))
    if (scale := dict(polynomial).get(squares, 0.0)) <= 0:
        return None
    unscaled = _product(polynomial, _number(1 / scale))
    eps = dict(unscaled).get(_CONSTANT, 0.0)
    is_variance = _rounded(_difference(unscaled, _number(eps))) == _VARIANCE
    return (scale, eps) if is_variance and eps >= 0 else None


def _scale_and_bias(polynomial: _Polynomial) -> tuple[_Polynomial, _Polynomial] | None:
    """Returns those two if it is (x - mean) / deviation * scale + bias, and they are arrays."""
    deviations = {s for monomial, _ in polynomial for s, _ in monomial if isinstance(s, _Deviation)}
    if len(deviations) != 1:
        return None
    inverse = _of(deviations.pop(), -1)
    ((leading, _),) = _product(_X, inverse)
    scale = _sum((monomial - leading, c) for monomial, c in polynomial if leading <= monomial)
    bias = frozenset(term for term in polynomial if _is_of_arrays(term[0]))
    wanted = _sum([*_product(_product(_difference(_X, _MEAN), inverse), scale), *bias])
    is_one = all(_is_of_arrays(m) for m, _ in scale) and _rounded(wanted) == _rounded(polynomial)
    return (scale, bias) if is_one else None


def _is_of_arrays(monomial: _Monomial) -> bool:
    return all(isinstance(symbol, Value) and power > 0 for symbol, power in monomial)
