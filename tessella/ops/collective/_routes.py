"""The links that the pieces of a permutation cross."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tessella.chips._description import Device

_Link = tuple[tuple[int, ...], int, int]
"""The place of the chip that sends, the mesh's axis, and the direction along it."""


def hops_and_load(
    pairs: Iterable[tuple[int, int]], mesh: Sequence[int], device: Device
) -> tuple[int, int]:
    """Returns the links of the longest route, and the most routes that share one link."""
    routes = [list(_route(source, target, mesh, device)) for source, target in pairs]
    loads = collections.Counter(link for route in routes for link in route)
    return max(map(len, routes)), max(loads.values())


def _route(source: int, target: int, mesh: Sequence[int], device: Device) -> Iterator[_Link]:
    """It takes the shorter way round a ring. Where the two are equal, neighbours go apart."""
    here, there = (list(map(int, np.unravel_index(each, mesh))) for each in (source, target))
    for axis, size in enumerate(mesh):
        distance = there[axis] - here[axis]
        if device._is_ring(size):
            ahead = distance % size
            distance = ahead - size if 2 * ahead + here[axis] % 2 > size else ahead
        step = 1 if distance > 0 else -1
        for _ in range(abs(distance)):
            yield tuple(here), axis, step
            here[axis] = (here[axis] + step) % size
