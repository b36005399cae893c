"""Recognises a norm in a jaxpr by its algebra, whichever way a library spells it.

Each variable is read as a number times some factors. A factor is a variable, or one of the classes
below, all of which are about the last axis.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

_Factors = frozenset[tuple[Hashable, int]]


@dataclasses.dataclass(frozen=True)
class Product:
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


@dataclasses.dataclass(frozen=True)
class _Mean:
    factors: _Factors


@dataclasses.dataclass(frozen=True)
class _Centred:
    x: Var


@dataclasses.dataclass(frozen=True)
class _Variance:
    """mean(row * row) + eps, or its root."""

    row: Var | _Centred
    eps: float
    is_root: bool = False


@dataclasses.dataclass(frozen=True)
class Norm:
    x: Var
    subtracts_mean: bool
    eps: float
    gamma: Var | None = None
    beta: Var | None = None


def read(eqns: Iterable[JaxprEqn], known: dict[Any, Product]) -> dict[Any, Product]:
    """Adds each variable that is more than itself to `known`."""
    for eqn in eqns:
        given = [_operand(eqn, each, known) for each in eqn.invars]
        if eqn.primitive.name == "jit":
            inner = eqn.params["jaxpr"].jaxpr
            inside = read(inner.eqns, dict(zip(inner.invars, given, strict=True)))
            own = {var for each in inner.eqns for var in each.outvars} | set(inner.constvars)
            results = zip(
                eqn.outvars, (product_of(var, inside) for var in inner.outvars), strict=True
            )
            known |= {var: result for var, result in results if own.isdisjoint(_variables(result))}
        elif len(eqn.outvars) == 1 and (result := _applied(eqn, given)):
            known[eqn.outvars[0]] = result
    return known


def _operand(eqn: JaxprEqn, var: Any, known: dict[Any, Product]) -> Product:
    """A finished norm is a variable of its own, except to its gamma, its beta and its rounding."""
    product, shape = product_of(var, known), _shape(var)
    if not norm_of(product, shape):
        return product
    others = [product_of(each, known).only for each in eqn.invars if each is not var]
    is_affine = eqn.primitive.name in ("mul", "add") and others and _is_row(others[0], shape)
    is_rounding = eqn.primitive.name == "convert_element_type" and _narrows(eqn)
    return product if is_affine or is_rounding else _of(var)


def _narrows(convert: Any) -> bool:
    before, after = convert.invars[0].aval.dtype, convert.outvars[0].aval.dtype
    return bool(before != after and after.itemsize <= before.itemsize)


def _is_plain(product: Product) -> bool:
    return all(isinstance(factor, Var) for factor, _ in product.factors)


def product_of(var: Any, known: dict[Any, Product]) -> Product:
    if not isinstance(var, Literal):
        return known.get(var) or _of(var)
    is_number = np.ndim(var.val) == 0 and not np.iscomplexobj(var.val)
    return Product(float(var.val)) if is_number else _of(object())


def norm_of(product: Product, shape: tuple[int, ...]) -> Norm | None:
    if isinstance(product.only, Norm):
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
    if _shape(x) != shape or not (is_one or _is_row(rest.only, shape)):
        return None
    return Norm(x, isinstance(root.row, _Centred), root.eps, rest.only)


def _shape(var: Any) -> tuple[int, ...]:
    return tuple(getattr(var.aval, "shape", ()))


def _is_row(factor: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(factor, Var) and _shape(factor)[-1:] == shape[-1:] == (
        math.prod(_shape(factor)),
    )


def _variables(value: Any) -> set[Var]:
    if isinstance(value, Var):
        return {value}
    parts = vars(value).values() if dataclasses.is_dataclass(value) else value
    return set().union(*map(_variables, parts)) if isinstance(parts, Iterable) else set()


def _is_statistic(product: Product) -> bool:
    return all(isinstance(factor, _Mean | _Variance) for factor, _ in product.factors)


def _variance(product: Product) -> _Variance | None:
    factor = product.only
    if isinstance(factor, _Mean) and len(factor.factors) == 1:
        ((row, power),) = factor.factors
        return _Variance(row, 0) if power == 2 and isinstance(row, Var | _Centred) else None
    return factor if isinstance(factor, _Variance) and not factor.is_root else None


def _applied(eqn: Any, given: Sequence[Product]) -> Product | None:
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    if not given or not hasattr(out, "shape"):
        return None
    first, numbers = given[0], [each.number for each in given if not each.factors]
    if len(numbers) == len(given) == 2 and name in ("add", "sub", "gt"):
        return Product(float(getattr(operator, name)(*numbers)))
    if name == "select_n" and not first.factors:
        return given[1 + int(first.number)]
    if name == "pvary":
        return first
    if name in ("broadcast_in_dim", "reshape"):
        return first if _keeps_its_place(eqn, first) else None
    if not jnp.issubdtype(out.dtype, jnp.floating):
        return None
    match name:
        case "convert_element_type" if not first.factors:
            return first
        case "convert_element_type" if jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
            # Rounding a variable, or anything to fewer than 16 bits, is the caller's to keep.
            is_meant = _narrows(eqn) and (isinstance(first.only, Var) or out.dtype.itemsize < 2)
            return None if is_meant else first
        case "mul" | "div" if given[1].number and sum(len(each.factors) for each in given) <= 4:
            product = first * given[1] ** (1 if name == "mul" else -1)
            is_square = [power for _, power in product.factors] == [2]
            return None if product.factors and _is_plain(product) and not is_square else product
        case "square" | "integer_pow" if eqn.params.get("y", 2) == 2:
            return first**2
        case "reduce_sum" if first.factors and tuple(eqn.params["axes"]) == (len(out.shape),):
            return _mean(first, _shape(eqn.invars[0]))
        case "sqrt" | "rsqrt" if variance := _variance(first):
            return _of(dataclasses.replace(variance, is_root=True), 1 if name == "sqrt" else -1)
        case "max" if numbers == [0]:  # guards against a variance that rounding made negative
            return next((each for each in given if _variance(each)), None)
        case "sub":
            return _difference(*given)
        case "add":
            return _sum(first, given[1], out.shape) or _sum(given[1], first, out.shape)
    return None


def _mean(terms: Product, shape: tuple[int, ...]) -> Product | None:
    rows = (f.x if isinstance(f, _Centred) else f for f, _ in terms.factors)
    if not all(isinstance(row, Var) and _shape(row) == shape for row in rows):
        return None
    return Product(terms.number * shape[-1]) * _of(_Mean(terms.factors))


def _keeps_its_place(eqn: JaxprEqn, product: Product) -> bool:
    """Whether a statistic stays along the rows, or a parameter along the last axis."""
    before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    if eqn.primitive.name == "reshape":
        along_rows = after in (before, (*before, 1)) and eqn.params["dimensions"] is None
        along_last = before[-1:] == after[-1:] == (math.prod(after),)
    else:
        axes = tuple(eqn.params["broadcast_dimensions"])
        along_rows = axes == tuple(range(len(before))) and after[:-1] == before[: len(after) - 1]
        along_last = axes[-1:] == (len(after) - 1,)
    if not product.factors:
        return True
    return along_rows if _is_statistic(product) else along_last and _is_row(product.only, after)


def _difference(a: Product, b: Product) -> Product | None:
    if b == Product(0):  # Flax's RMSNorm subtracts a mean of zeros
        return a
    if isinstance(a.only, Var) and b.only == _Mean(a.factors):
        return _of(_Centred(a.only))
    squares = _variance(a)
    if squares and isinstance(x := squares.row, Var) and not squares.eps:
        is_squared_mean = (b * _of(_Mean(_of(x).factors), -2) * _of(x)).only is x
        return _of(_Variance(_Centred(x), 0)) if is_squared_mean else None
    return None


def _sum(a: Product, b: Product, shape: tuple[int, ...]) -> Product | None:
    if (variance := _variance(a)) and not b.factors and 0 <= b.number < math.inf:
        return _of(dataclasses.replace(variance, eps=variance.eps + b.number))
    if (norm := norm_of(a, shape)) and norm.beta is None and _is_row(b.only, shape):
        return _of(dataclasses.replace(norm, beta=b.only))
    return None
