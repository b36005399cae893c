"""Pipes, which carry blocks from one node to another or to a rectangle of them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tessella.errors import PlacementError, _ArgumentError
from tessella.ttl._threads import current_thread, users_line

Grid = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Pipe:
    """Leads from the node `src` to the node `dst`. A slice among `dst`'s coordinates multicasts.

    A node is (column, row), or its number as `ttl.node(dims=1)` gives it.
    """

    src: Any
    dst: Any
    _line: str = dataclasses.field(
        default_factory=users_line, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for part in _parts(self.dst):
            if isinstance(part, slice) and not _is_a_run(part):
                raise _ArgumentError(
                    f"{self._line}: a pipe leads to {part}; give a slice a start, a greater stop "
                    "and no step"
                )
        single = (part for part in _parts(self.dst) if not isinstance(part, slice))
        if not all(isinstance(part, int | np.integer) for part in (*_parts(self.src), *single)):
            raise _ArgumentError(
                f"{self._line}: {self!r} needs a node at each end, as a tuple (column, row) or a "
                "number; only dst may have slices"
            )

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return f"the pipe from {_shown(self.src)} to {_shown(self.dst)}"

    def _ends(self, grid: Grid) -> tuple[Grid, Sequence[Grid]]:
        """Returns its source, and its destinations row by row."""
        sources, targets = _nodes(_bounds(self.src), grid), _nodes(_bounds(self.dst), grid)
        if not sources or not targets:
            raise PlacementError(f"{self._line}: {self} has an end that is off the grid {grid}")
        return sources[0], targets


class PipeNet:
    """Pipes that are used together. If the threads name nets, only the nodes on them run."""

    def __init__(self, pipes: Sequence[Pipe]) -> None:
        self._pipes = list(pipes)
        if not self._pipes or not all(isinstance(each, Pipe) for each in self._pipes):
            raise _ArgumentError(f"{users_line()}: a PipeNet takes a list of one or more Pipes")

    def if_src(self, cond_fun: Callable[[Pipe], Any]) -> None:
        """Calls the function with each pipe that starts at this node."""
        for pipe in self._own(is_source=True):
            cond_fun(pipe)

    def if_dst(self, cond_fun: Callable[[Pipe], Any]) -> None:
        """Calls the function with each pipe that leads to this node."""
        for pipe in self._own(is_source=False):
            cond_fun(pipe)

    def is_src(self) -> bool:
        return bool(self._own(is_source=True))

    def is_dst(self) -> bool:
        return bool(self._own(is_source=False))

    def is_active(self) -> bool:
        return self.is_src() or self.is_dst()

    def _own(self, *, is_source: bool) -> list[Pipe]:
        node = current_thread("a PipeNet's test of the node").node
        ends = zip(self._pipes, self._all_ends(node.launch.grid), strict=True)
        return [p for p, (src, dst) in ends if node.place in ([src] if is_source else dst)]

    @functools.cached_property
    def _all_ends(self) -> Callable[[Grid], list[tuple[Grid, Sequence[Grid]]]]:
        return functools.cache(lambda grid: [pipe._ends(grid) for pipe in self._pipes])

    def _nodes(self, grid: Grid) -> set[Grid]:
        return {node for src, dst in self._all_ends(grid) for node in (src, *dst)}


def _is_a_run(part: slice) -> bool:
    has_ends = part.start is not None and part.stop is not None
    return has_ends and part.start < part.stop and part.step in (None, 1)


def _parts(end: Any) -> tuple[Any, ...]:
    return end if isinstance(end, tuple) else (end,)


def _shown(end: Any) -> str:
    shown = ", ".join(
        f"{p.start}:{p.stop}" if isinstance(p, slice) else str(p) for p in _parts(end)
    )
    return f"({shown})" if isinstance(end, tuple) else shown


def _bounds(end: Any) -> tuple[range, ...]:
    return tuple(
        range(p.start, p.stop) if isinstance(p, slice) else range(p, p + 1) for p in _parts(end)
    )


@functools.lru_cache(maxsize=4096)
def _nodes(bounds: tuple[range, ...], grid: Grid) -> list[Grid]:
    """Returns none if any is off the grid."""
    sizes = grid if len(bounds) == 2 else (grid[0] * grid[1],)
    pairs = zip(bounds, sizes, strict=False)
    if len(bounds) > 2 or any(own.start < 0 or own.stop > size for own, size in pairs):
        return []
    if len(bounds) == 2:
        return [(x, y) for y, x in itertools.product(*bounds[::-1])]
    return sorted((divmod(number, grid[1]) for number in bounds[0]), key=lambda node: node[::-1])
