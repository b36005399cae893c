"""Addresses that depend on loop counters and on a tile's own arguments."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tessella._frozen import Frozen

Address = int | np.ndarray
"""An array has one for each of the tiles that run together."""
Variables = Mapping[str, Address]


class Symbol(Frozen, abc.ABC):
    @abc.abstractmethod
    def value(self, variables: Variables) -> Address: ...

    def __add__(self, other: Index) -> Symbol:
        return _Combined(operator.add, self, other)

    __radd__ = __add__

    def __mul__(self, other: int) -> Symbol:
        return _Combined(operator.mul, self, other)

    def __floordiv__(self, other: int) -> Symbol:
        return _Combined(operator.floordiv, self, other)

    def __mod__(self, other: int) -> Symbol:
        return _Combined(operator.mod, self, other)


Index = Symbol | int


class Variable(Symbol):
    name: str

    def value(self, variables: Variables) -> Address:
        return variables[self.name]


class _Combined(Symbol):
    combine: Callable[[Any, Any], Any]
    left: Index
    right: Index

    def value(self, variables: Variables) -> Address:
        left, right = resolve(self.left, variables), resolve(self.right, variables)
        combined: Address = self.combine(left, right)
        return combined


def at_most(index: Index, limit: int) -> Index:
    return _Combined(np.minimum, index, limit)


def resolve(index: Index, variables: Variables) -> Address:
    return index.value(variables) if isinstance(index, Symbol) else index


def text_of(index: Index, fixed: Mapping[str, int]) -> str:
    """Returns it as an expression of C, in which these variables have been given their values."""
    return _text(_simplified(index, fixed), is_factor=False)


def _simplified(index: Index, fixed: Mapping[str, int]) -> Index:
    if isinstance(index, Variable):
        return fixed.get(index.name, index)
    if not isinstance(index, _Combined):
        return index
    combine, left, right = (
        index.combine,
        *(_simplified(i, fixed) for i in (index.left, index.right)),
    )
    if isinstance(left, int) and isinstance(right, int):
        return int(combine(left, right))
    if combine is operator.add and 0 in (left, right):
        return right if left == 0 else left
    if right == 1 and combine in (operator.mul, operator.floordiv, operator.mod):
        return 0 if combine is operator.mod else left
    return _Combined(combine, left, right)


def _text(index: Index, *, is_factor: bool) -> str:
    if not isinstance(index, _Combined):
        return index.name if isinstance(index, Variable) else str(index)
    is_sum = index.combine is operator.add
    left, right = (_text(each, is_factor=not is_sum) for each in (index.left, index.right))
    text = f"{left} {_SIGNS[index.combine]} {right}"
    return f"({text})" if is_sum and is_factor else text


_SIGNS: Mapping[Any, str] = {
    operator.add: "+",
    operator.mul: "*",
    operator.floordiv: "/",
    operator.mod: "%",
}
