"""Addresses that depend on loop counters and on a tile's own arguments."""

from __future__ import annotations

import abc
import dataclasses
import operator
from collections.abc import Callable, Mapping


class Symbol(abc.ABC):
    @abc.abstractmethod
    def value(self, variables: Mapping[str, int]) -> int: ...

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


@dataclasses.dataclass(frozen=True)
class Variable(Symbol):
    name: str

    def value(self, variables: Mapping[str, int]) -> int:
        return variables[self.name]


@dataclasses.dataclass(frozen=True)
class _Combined(Symbol):
    combine: Callable[[int, int], int]
    left: Index
    right: Index

    def value(self, variables: Mapping[str, int]) -> int:
        return self.combine(resolve(self.left, variables), resolve(self.right, variables))


def at_most(index: Index, limit: int) -> Index:
    return _Combined(min, index, limit)


def resolve(index: Index, variables: Mapping[str, int]) -> int:
    return index.value(variables) if isinstance(index, Symbol) else index


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
