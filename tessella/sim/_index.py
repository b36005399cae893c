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
