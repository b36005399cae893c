"""ttnn's allocator of L1, as the planner follows it.

A tensor has the same address on every core, and takes the highest gap that holds it. A kernel's
buffers start at the bottom, and must end below the lowest tensor. So freed gaps can make a call
fail although the bytes add up.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

Blocks = tuple[tuple[int, int, Hashable], ...]
"""The start, the end and the owner of each tensor, in bytes from the top and in that order."""


class Allocation(NamedTuple):
    """What one call does to L1, in this order."""

    made: tuple[tuple[Hashable, int], ...]
    """Each tensor that it allocates, with its bytes on a core."""
    buffers: int
    freed: tuple[Hashable, ...]


def after(blocks: Blocks, calls: Collection[Allocation], room: int) -> Blocks | None:
    """Returns the tensors that are left after those calls, or None if one does not fit."""
    for call in calls:
        for owner, size in call.made:
            blocks = _with(blocks, owner, size) if size else blocks
        if (blocks[-1][1] if blocks else 0) + call.buffers > room:
            return None
        blocks = tuple(block for block in blocks if block[2] not in call.freed)
    return blocks


def _with(blocks: Blocks, owner: Hashable, size: int) -> Blocks:
    start = place = 0
    while place < len(blocks) and blocks[place][0] - start < size:
        start, place = blocks[place][1], place + 1
    return *blocks[:place], (start, start + size, owner), *blocks[place:]
