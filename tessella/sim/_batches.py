"""Orders a run's evaluations into steps, each of which applies one function to a batch of blocks.

All values lie in one pool of pages, whose slots are used again. The steps are data, so the code
that takes them grows with the distinct functions, and not with the program.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.sim._provenance import Evaluation, Provenance

_MOST_PAGES = 1024
"""Of a step's result, unless one block has more."""


class Batches(Frozen, eq=False):
    """The steps of one function. Each array's first axes are the step and the member."""

    function: Callable[..., Any]
    numbers: np.ndarray
    sources: Sequence[np.ndarray]
    targets: np.ndarray
    """They are past the pool for members that only fill a batch up."""


class Steps(Frozen, eq=False):
    slots: int
    """Of the pool, which starts with the inputs' pages."""
    kinds: Sequence[Batches]
    order: np.ndarray
    """For each step, its place in `kinds` and its place there."""
    results: Sequence[np.ndarray]
    """The slot of each page of each result."""


def steps_of(run: Provenance, results: Sequence[Sequence[int]]) -> Steps:
    wanted = [page for each in results for page in each]
    levels = _levels(_needed(run.evaluations, wanted), run.count)
    sizes = collections.defaultdict(list)
    for (_, kind), members in levels.items():
        sizes[kind].append((len(members), len(members[0].made)))
    # Each step takes as long to write as the largest, so none may be far above the mean.
    pages = sum(members * each for own in sizes.values() for members, each in own)
    most = min(4 * pages // max(len(levels), 1), _MOST_PAGES)
    widths = {kind: _width(own, most) for kind, own in sizes.items()}
    steps = [
        (kind, members[first : first + widths[kind]])
        for (_, kind), members in sorted(levels.items(), key=lambda each: each[0][0])
        for first in range(0, len(members), widths[kind])
    ]
    slots, size = _slots([members for _, members in steps], wanted, run)
    by_kind: dict[Hashable, list[list[Evaluation]]] = {kind: [] for kind in widths}
    places, order = {kind: place for place, kind in enumerate(widths)}, []
    for kind, members in steps:
        order.append((places[kind], len(by_kind[kind])))
        by_kind[kind].append(members)
    kinds = [_batches(by_kind[kind], width, slots, size) for kind, width in widths.items()]
    return Steps(size, kinds, np.array(order, np.int32), [slots[list(each)] for each in results])


def _needed(evaluations: Sequence[Evaluation], wanted: Sequence[int]) -> list[Evaluation]:
    alive, kept = set(wanted), []
    for each in reversed(evaluations):
        if not alive.isdisjoint(each.made):
            alive.update(*each.sources)
            kept.append(each)
    return kept[::-1]


def _levels(
    evaluations: Sequence[Evaluation], count: int
) -> dict[tuple[int, Hashable], list[Evaluation]]:
    """Groups those of a kind that have as many others before them."""
    depth = [0] * count
    levels: dict[tuple[int, Hashable], list[Evaluation]] = collections.defaultdict(list)
    for each in evaluations:
        level = 1 + max((depth[page] for source in each.sources for page in source), default=0)
        depth[each.made.start : each.made.stop] = [level] * len(each.made)
        levels[level, (each.function, len(each.made), *map(len, each.sources))].append(each)
    return levels


def _width(levels: Sequence[tuple[int, int]], most_pages: int) -> int:
    """Takes each level's members and their pages. At most half of all members then only fill up."""
    mean = ceil_div(sum(members for members, _ in levels), len(levels))
    return ceil_div(mean, ceil_div(mean, max(most_pages // levels[0][1], 1)))


def _slots(
    steps: Sequence[Sequence[Evaluation]], wanted: Sequence[int], run: Provenance
) -> tuple[np.ndarray, int]:
    """Returns each value's slot, and how many there are."""
    made = [[page for each in members for page in each.made] for members in steps]
    last_read = np.zeros(run.count, np.int64)
    for place, members in enumerate(steps):
        last_read[made[place]] = place
        last_read[[page for each in members for source in each.sources for page in source]] = place
    last_read[list(wanted)] = len(steps)
    slots, size = np.arange(run.count, dtype=np.int32), run.given
    free: list[int] = []
    freed_by: dict[int, list[int]] = collections.defaultdict(list)
    for place, pages in enumerate(made):
        more = max(len(pages) - len(free), 0)
        free, size = [*range(size, size + more), *free] if more else free, size + more
        taken = [free.pop() for _ in pages]
        slots[pages] = taken
        for slot, last in zip(taken, last_read[pages].tolist(), strict=True):
            freed_by[last].append(slot)
        free += freed_by.pop(place, ())
    return slots, size


def _batches(
    steps: Sequence[Sequence[Evaluation]], width: int, slots: np.ndarray, size: int
) -> Batches:
    full = [[*members, *[members[0]] * (width - len(members))] for members in steps]
    sources = [
        slots[np.array([[each.sources[place] for each in members] for members in full])]
        for place in range(len(full[0][0].sources))
    ]
    starts = np.array([[each.made.start for each in members] for members in full])
    targets = slots[starts[..., None] + np.arange(len(full[0][0].made))]
    targets[np.arange(width) >= np.array([[len(members)] for members in steps])] = size
    numbers = np.array([[each.number for each in members] for members in full], np.int32)
    return Batches(full[0][0].function, numbers, sources, targets)
