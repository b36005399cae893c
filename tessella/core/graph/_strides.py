"""Follows which element of a source array each element of a view or a statistic belongs to."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tessella._frozen import Frozen
from tessella.core.graph._graph import GraphNode

Run = tuple[int, int]
"""A number of steps, and how far each moves in the source. A broadcast moves by 0."""


class Strides(Frozen):
    """An array's elements in row-major order, as nested runs through a source array.

    The runs do not depend on the array's shape, so a reshape leaves them as they are. A method
    returns None where its result is no such runs.
    """

    runs: tuple[Run, ...]
    """The outermost comes first. Equal orders have equal runs."""

    @classmethod
    def of(cls, runs: Iterable[Run]) -> Strides:
        joined: list[Run] = []
        for size, stride in (run for run in runs if run[0] > 1):
            if joined and joined[-1][1] == size * stride:
                size *= joined.pop()[0]
            joined.append((size, stride))
        return cls(tuple(joined))

    @classmethod
    def whole(cls, size: int) -> Strides:
        """Returns the strides of the source itself."""
        return cls.of([(size, 1)])

    @property
    def repeats(self) -> bool:
        """Whether it is a broadcast along some axis."""
        return any(stride == 0 for _, stride in self.runs)

    def by_axis(self, shape: Sequence[int]) -> list[Strides] | None:
        """Returns the runs that make up each axis of an array of that shape."""
        pending, axes = list(self.runs[::-1]), []
        for length in shape:
            runs = []
            while length > 1:
                size, stride = pending.pop()
                if size > length and not size % length:
                    pending.append((size // length, stride))
                    size, stride = length, stride * (size // length)
                if length % size:
                    return None
                runs.append((size, stride))
                length //= size
            axes.append(Strides.of(runs))
        return axes

    def viewed(self, view: GraphNode) -> Strides | None:
        """Returns the strides of a reshape's, a transpose's or a broadcast's result."""
        before, after = view.inputs[0].shape, view.outputs[0].shape
        if view.name == "broadcast_in_dim":
            return self.broadcast(before, after, view.params["broadcast_dimensions"])
        if view.name != "transpose":
            return self
        axes = self.by_axis(before)
        return None if axes is None else _joined(axes[i] for i in view.params["permutation"])

    def broadcast(
        self, before: Sequence[int], after: Sequence[int], places: Sequence[int] | None = None
    ) -> Strides | None:
        """Returns the strides once its axes are at those places of a larger shape, or in order."""
        if math.prod(before) == math.prod(after):
            return self
        if (axes := self.by_axis(before)) is None:
            return None
        kept = dict(zip(places or range(len(before)), axes, strict=True))
        return Strides.of(
            run
            for place, size in enumerate(after)
            for run in (kept[place].runs if place in kept else ()) or [(size, 0)]
        )

    def reduced(self, shape: Sequence[int], axes: Sequence[int]) -> tuple[Strides, Strides] | None:
        """Returns the strides of a reduction's result, and those of the terms of one element."""
        if (parts := self.by_axis(shape)) is None:
            return None
        terms = (run for axis in axes for run in parts[axis].runs)
        return (
            _joined(part for axis, part in enumerate(parts) if axis not in axes),
            Strides.of(sorted(terms, key=lambda run: -run[1])),
        )

    def met_by(self, other: Strides) -> Strides | None:
        """Returns the strides of an elementwise op's result, if its two operands line up."""
        if self == other:
            return self
        runs = self._beside(other)
        if runs is None or any(a and b and a != b for _, a, b in runs):
            return None
        return Strides.of((size, a or b) for size, a, b in runs)

    def in_order_of(self, frame: Strides) -> Strides | None:
        """Returns its strides in the order of the source of `frame`, an array of the same shape."""
        if (runs := self._beside(frame)) is None:
            return None
        return Strides.of((size, own) for size, own, _ in sorted(runs, key=lambda run: -run[2]))

    def arranged(self, source: Any, shape: Sequence[int]) -> Any:
        """Returns the array that these strides make of the source, if they only permute it."""
        order = sorted(range(len(self.runs)), key=lambda run: -self.runs[run][1])
        apart = source.reshape([self.runs[run][0] for run in order])
        return apart.transpose([order.index(run) for run in range(len(order))]).reshape(shape)

    def _beside(self, other: Strides) -> list[tuple[int, int, int]] | None:
        """Cuts both into runs of the same sizes. Returns each size with its two strides."""
        sizes = ((size for size, _ in each.runs) for each in (self, other))
        ends = sorted({end for each in sizes for end in itertools.accumulate(each, operator.mul)})
        bounds = list(itertools.pairwise([1, *ends]))
        if any(end % start for start, end in bounds):
            return None
        shape = [end // start for start, end in bounds]
        pairs = zip(self.by_axis(shape) or (), other.by_axis(shape) or (), strict=True)
        return [(*a.runs[0], b.runs[0][1]) for a, b in pairs]


def _joined(axes: Iterable[Strides]) -> Strides:
    return Strides.of(run for axis in axes for run in axis.runs)
