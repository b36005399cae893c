"""Pipes, which carry blocks from one node to another or to a rectangle of them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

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

    def __post_init__(self) -> None:
        for part in self.dst if isinstance(self.dst, tuple) else ():
            if isinstance(part, slice) and not _is_a_run(part):
                raise _ArgumentError(
                    f"{users_line()}: a pipe leads to {part}; give a slice a start, a greater stop "
                    "and no step"
                )

    def __hash__(self) -> int:
        return hash(repr(self))

    def __str__(self) -> str:
        parts = self.dst if isinstance(self.dst, tuple) else (self.dst,)
        shown = (f"{p.start}:{p.stop}" if isinstance(p, slice) else str(p) for p in parts)
        return f"the pipe from {self.src} to ({', '.join(shown)})"

    def _ends(self, grid: Grid) -> tuple[Grid, Sequence[Grid]]:
        """Returns its source, and its destinations row by row."""
        return _nodes(_bounds(self.src), grid)[0], _nodes(_bounds(self.dst), grid)


class PipeNet:
    """Pipes that are used together. If an operation has nets, only the nodes on them run."""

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


def _bounds(end: Any) -> tuple[range, ...]:
    parts = end if isinstance(end, tuple) else (end,)
    return tuple(range(p.start, p.stop) if isinstance(p, slice) else range(p, p + 1) for p in parts)


@functools.lru_cache(maxsize=4096)
def _nodes(bounds: tuple[range, ...], grid: Grid) -> list[Grid]:
    sizes = grid if len(bounds) == 2 else (grid[0] * grid[1],)
    pairs = zip(bounds, sizes, strict=False)
    if len(bounds) > 2 or any(own.start < 0 or own.stop > size for own, size in pairs):
        shown = ", ".join(f"{own.start}:{own.stop}" for own in bounds)
        raise PlacementError(f"a pipe has an end at ({shown}), which is off the grid {grid}")
    if len(bounds) == 2:
        return [(x, y) for y, x in itertools.product(*bounds[::-1])]
    return sorted((divmod(number, grid[1]) for number in bounds[0]), key=lambda node: node[::-1])
