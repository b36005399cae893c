"""How ttnn's GroupNorm shares interleaved arrays among its cores.

The rules are those of tt-metal's groupnorm_mcast_program_factory.cpp.
"""

import functools
import itertools
import math
from typing import NamedTuple

from tessella.chips._description import PAGE
from tessella.numerics.tensix._group_norm import group_columns

_MOST_BLOCK_PAGES = 64
"""Each of the kernel's seven large buffers holds a block, and all must fit in L1."""
_USUAL_BLOCK_PAGES = 32
LEAST_SHARED_BANDS = 9
"""Assumed: for an example of fewer page rows, sharing its statistics costs what it saves."""
_USUAL_TEAM = 16
"""A team's first core waits for each member in turn, twice for each group. Each wait is about a
page's time, so a larger team gains only while it is under the root of twice a group's pages."""


class Grid(NamedTuple):
    columns: int
    rows: int
    across: int
    """The cores that share the channels, in whole groups and whole pages."""
    team: int
    """The cores that share the positions of one example."""
    blocks: int
    """The parts in which a core takes its positions of one example."""


def group_pages(channels: int, groups: int) -> int:
    """Returns the most pages of a row that one group has a part of."""
    return int(group_columns(channels, groups)[0].shape[1]) // PAGE


def suits_kernel(shape: tuple[int, ...], groups: int) -> bool:
    """Returns whether the positions and the channels are whole pages, and a group's row fits."""
    _, positions, channels = shape
    is_ragged = positions % PAGE or channels % PAGE
    return not is_ragged and group_pages(channels, groups) <= _MOST_BLOCK_PAGES


@functools.lru_cache(maxsize=256)
def grid_for(shape: tuple[int, ...], groups: int, card: tuple[int, int], cores: int) -> Grid:
    """Returns the grid with the most cores that all get equal shares, and then the least team."""
    examples, positions, channels = shape
    bands, found = positions // PAGE, list[Grid]()
    largest_team = max(_USUAL_TEAM, math.isqrt(2 * bands * group_pages(channels, groups)))
    for columns, rows in itertools.product(range(1, card[0] + 1), range(1, card[1] + 1)):
        across = next(n for n in range(columns, 0, -1) if not (groups % n or channels // n % PAGE))
        down = columns // across * rows
        team = max(down // examples, 1)
        is_even = not (
            columns % across or max(down, examples) % min(down, examples) or bands % team
        )
        is_rectangle = not max(team, rows) % min(team, rows)
        is_worth_it = team == 1 or (bands >= LEAST_SHARED_BANDS and team <= largest_team)
        if columns * rows <= cores and is_even and is_rectangle and is_worth_it:
            found.append(Grid(columns, rows, across, team, 1))
    best = max(found, key=lambda each: (each.columns * each.rows, -each.team))
    height, most = bands // best.team, _USUAL_BLOCK_PAGES // group_pages(channels, groups)
    counts = (n for n in range(1, height) if not height % n and height // n <= most)
    return best._replace(blocks=next(counts, height))
