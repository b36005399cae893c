"""Recognises a norm by its algebra, whichever way a library spells it.

Each variable is read as a number times some factors. A factor is a variable, or one of the classes
below, all of which are about the last axis.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from tessella._frozen import Frozen
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import folded, holds, in_dtype

_Factors = frozenset[tuple[Hashable, int]]
_ON_NUMBERS = ("add", "sub", "compare", "power", "integer_pow", "sqrt", "rsqrt")
EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


class Product(Frozen):
    number: float
    factors: _Factors = frozenset()
    """With their powers."""

    def __mul__(self, other: Product) -> Product:
        powers = collections.Counter(dict(self.factors))
        powers.update(dict(other.factors))
        return Product(
            self.number * other.number, frozenset((f, p) for f, p in powers.items() if p)
        )

    def __pow__(self, power: int) -> Product:
        return Product(self.number**power, frozenset((f, p * power) for f, p in self.factors))

    @property
    def only(self) -> Any:
        """Its factor, if it is just that."""
        is_plain = math.isclose(self.number, 1, rel_tol=1e-6) and len(self.factors) == 1
        return next((factor for factor, power in self.factors if is_plain and power == 1), None)


def _of(factor: Hashable, power: int = 1) -> Product:
    return Product(1, frozenset([(factor, power)]))


class _Mean(Frozen):
    factors: _Factors


class _Centred(Frozen):
    x: Value


class _Variance(Frozen):
    """mean(row * row) + eps, or its root."""

    row: Value | _Centred
    eps: float
    is_root: bool = False


class FoundNorm(Frozen):
    x: Value
    subtracts_mean: bool
    eps: float
    gamma: Value | None = None
    beta: Value | None = None


Known = dict[Value, Product]


def read(nodes: Iterable[GraphNode]) -> Known:
    """Each value that is more than itself."""
    known: Known = {}
    for node in nodes:
        given = [_operand(node, each, known) for each in node.inputs]
        if len(node.outputs) == 1 and (result := _applied(node, given)):
            known[node.outputs[0]] = result
    return known


def _operand(node: GraphNode, value: Value, known: Known) -> Product:
    """A finished norm is a variable of its own, except to its gamma, its beta and its rounding."""
    product = product_of(value, known)
    if not norm_of(product, value.shape):
        return product
    others = [product_of(each, known).only for each in node.inputs if each is not value]
    is_affine = node.name in ("mul", "add") and others and _is_row(others[0], value.shape)
    return product if is_affine or (node.name == "cast" and _narrows(node)) else _of(value)


def _narrows(cast: GraphNode) -> bool:
    before, after = jnp.dtype(cast.inputs[0].dtype), jnp.dtype(cast.outputs[0].dtype)
    return bool(before != after and after.itemsize <= before.itemsize)


def _is_callers(rounding: GraphNode, product: Product) -> bool:
    """Returns whether a narrowing cast is part of the function, and so has to be kept.

    The kernel may round the finished norm to 16 bits, and work in any type that holds x.
    """
    (out,) = rounding.outputs
    if isinstance(product.only, Value) or jnp.dtype(out.dtype).itemsize < 2:
        return True
    made = [factor for factor, _ in product.factors if not isinstance(factor, Value)]
    rows = _rows(made or [factor for factor, _ in product.factors])  # beside those is a gamma
    return not norm_of(product, out.shape) and not all(holds(out.dtype, x.dtype) for x in rows)


def _rows(factors: Iterable[Any]) -> Iterator[Value]:
    """Yields the arrays that the factors are, or are made from."""
    for factor in factors:
        if isinstance(factor, _Mean):
            yield from _rows(each for each, _ in factor.factors)
        elif isinstance(factor, _Variance | _Centred):
            yield from _rows([factor.row if isinstance(factor, _Variance) else factor.x])
        elif isinstance(factor, Value):
            yield factor


def _is_plain(product: Product) -> bool:
    return all(isinstance(factor, Value) for factor, _ in product.factors)


def product_of(value: Value, known: Known) -> Product:
    return (known.get(value) or _of(value)) if value.scalar is None else Product(value.scalar)


def norm_of(product: Product, shape: tuple[int, ...]) -> FoundNorm | None:
    if isinstance(product.only, FoundNorm):
        return product.only
    powers = dict(product.factors)
    root = next(
        (f for f, p in powers.items() if isinstance(f, _Variance) and f.is_root and p == -1), None
    )
    if root is None:
        return None
    rest = product * _of(root) * _of(root.row, -1)
    x = root.row.x if isinstance(root.row, _Centred) else root.row
    is_one = not rest.factors and math.isclose(rest.number, 1, rel_tol=1e-6)
    if x.shape != shape or not (is_one or _is_row(rest.only, shape)):
        return None
    return FoundNorm(x, isinstance(root.row, _Centred), root.eps, rest.only)


def _is_row(factor: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(factor, Value) and factor.shape[-1:] == shape[-1:] == (
        math.prod(factor.shape),
    )


def _is_statistic(product: Product) -> bool:
    return all(isinstance(factor, _Mean | _Variance) for factor, _ in product.factors)


def _variance(product: Product) -> _Variance | None:
    factor = product.only
    if isinstance(factor, _Mean) and len(factor.factors) == 1:
        ((row, power),) = factor.factors
        return _Variance(row, 0) if power == 2 and isinstance(row, Value | _Centred) else None
    return factor if isinstance(factor, _Variance) and not factor.is_root else None


def _scaled_variance(product: Product) -> _Variance | None:
    """Returns the variance that it is a positive multiple of, as a sum of squares is."""
    return _variance(Product(1, product.factors)) if 0 < product.number < math.inf else None


def _power(base: Product, exponent: float) -> Product | None:
    if exponent == 2:
        return base**2
    if exponent == -1 and base.number and _is_statistic(base):
        return base**-1
    if abs(exponent) == 0.5 and (variance := _scaled_variance(base)):
        root = dataclasses.replace(variance, is_root=True)
        return Product(base.number**exponent) * _of(root, 1 if exponent > 0 else -1)
    return None


def _unrounded(factor: Product, other: Product, dtype: str) -> Product:
    """Reads a number as the root of the other's width, or its inverse, if that rounds to it."""
    rows = _rows(each for each, _ in other.factors if isinstance(each, _Mean | _Variance))
    if factor.factors or (row := next(rows, None)) is None or not row.shape[-1]:
        return factor
    given, roots = in_dtype(factor.number, dtype), (row.shape[-1] ** p for p in (0.5, -0.5))
    return next((Product(root) for root in roots if in_dtype(root, dtype) == given), factor)


def _applied(node: GraphNode, given: Sequence[Product]) -> Product | None:
    name, (out,), params = node.name, node.outputs, node.params
    if not given:
        return None
    first, numbers = given[0], [each.number for each in given if not each.factors]
    if len(numbers) == len(given) and name in _ON_NUMBERS:
        return None if (number := folded(name, numbers, params)) is None else Product(float(number))
    if name == "select" and not first.factors:
        return given[-1 - int(first.number)]
    if name == "pvary":
        return first
    if name in ("broadcast_in_dim", "reshape"):
        return first if _keeps_its_place(node, first) else None
    if "float" not in out.dtype:
        return None
    match name:
        case "cast" if not first.factors:
            return first
        case "cast" if "float" in node.inputs[0].dtype:
            return None if _narrows(node) and _is_callers(node, first) else first
        case "mul" | "div" if given[1].number and sum(len(each.factors) for each in given) <= 4:
            a, b = _unrounded(first, given[1], out.dtype), _unrounded(given[1], first, out.dtype)
            product = a * b ** (1 if name == "mul" else -1)
            is_square = [power for _, power in product.factors] == [2]
            return None if product.factors and _is_plain(product) and not is_square else product
        case "square" | "sqrt" | "rsqrt":
            return _power(first, EXPONENTS[name])
        case "integer_pow":
            return _power(first, params["y"])
        case "power" if not given[1].factors and out.shape == node.inputs[0].shape:
            return _power(first, given[1].number)
        case "reduce" if first.factors and params == {"axes": (len(out.shape),), "by": "sum"}:
            return _mean(first, node.inputs[0].shape)
        case "maximum" if numbers == [0]:  # guards against a variance that rounding made negative
            return next((each for each in given if _scaled_variance(each)), None)
        case "sub":
            return _difference(*given)
        case "add":
            return _sum(first, given[1], out.shape) or _sum(given[1], first, out.shape)
    return None


def _mean(terms: Product, shape: tuple[int, ...]) -> Product | None:
    rows = (f.x if isinstance(f, _Centred) else f for f, _ in terms.factors)
    if not all(isinstance(row, Value) and row.shape == shape for row in rows):
        return None
    return Product(terms.number * shape[-1]) * _of(_Mean(terms.factors))


def _keeps_its_place(node: GraphNode, product: Product) -> bool:
    """Whether a statistic stays along the rows, or a parameter along the last axis."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.name == "reshape":
        along_rows = after in (before, (*before, 1))
        along_last = before[-1:] == after[-1:] == (math.prod(after),)
    else:
        axes = tuple(node.params["broadcast_dimensions"])
        along_rows = axes == tuple(range(len(before))) and after[:-1] == before[: len(after) - 1]
        along_last = axes[-1:] == (len(after) - 1,)
    if not product.factors:
        return True
    return along_rows if _is_statistic(product) else along_last and _is_row(product.only, after)


def _difference(a: Product, b: Product) -> Product | None:
    if b == Product(0):  # Flax's RMSNorm subtracts a mean of zeros
        return a
    if isinstance(a.only, Value) and b.only == _Mean(a.factors):
        return _of(_Centred(a.only))
    squares = _variance(a)
    if squares and isinstance(x := squares.row, Value) and not squares.eps:
        is_squared_mean = (b * _of(_Mean(_of(x).factors), -2) * _of(x)).only is x
        return _of(_Variance(_Centred(x), 0)) if is_squared_mean else None
    return None


def _sum(a: Product, b: Product, shape: tuple[int, ...]) -> Product | None:
    if (variance := _scaled_variance(a)) and not b.factors and 0 <= b.number < math.inf:
        # A mean's own rounded 1 / n must not move eps, which is a part of the kernel's identity.
        scale = 1 if a.only else a.number
        eps = variance.eps + b.number / scale
        return Product(scale) * _of(dataclasses.replace(variance, eps=eps))
    if (norm := norm_of(a, shape)) and norm.beta is None and _is_row(b.only, shape):
        return _of(dataclasses.replace(norm, beta=b.only))
    return None
