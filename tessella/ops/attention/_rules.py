"""What ttnn's attention takes, and how its kernels go through their work.

The limits are those of ttnn 0.66.0 and 0.76.0 together, and the order of work is 0.76.0's. Both are
as in tt-metal's sdpa_program_factory.cpp and sdpa_decode_program_factory.cpp.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes

if TYPE_CHECKING:
    from tessella.ops.attention._op import Attention

LARGEST_TEAM = 16
"""This is the default `max_cores_per_head_batch` of tt-metal's SDPAProgramConfig."""
_DST_PAGES = 8
_SUBBLOCKS = (
    *((2, 4), (4, 2), (1, 8), (8, 1), (1, 7), (7, 1), (2, 3), (3, 2), (1, 6), (6, 1)),
    *((1, 5), (5, 1), (2, 2), (1, 4), (4, 1), (1, 3), (3, 1), (1, 2), (2, 1), (1, 1)),
)
"""Heights and widths, in the order in which ttnn tries them."""
_EDGE_PAGES = 6
"""The most pages that 0.76.0 keeps for the edges of a band and of the padding."""


def takes_chunk(op: Attention, pages: int, tokens: int) -> bool:
    """0.66.0 works in powers of two up to all of Dst, and with a mask it takes no short chunk."""
    is_whole = not ceil_div(tokens, PAGE) % pages
    if op.is_decode:
        return is_whole and pages.bit_count() == 1
    is_even = pages.bit_count() == 1 or not pages % (_DST_PAGES >> op.fp32_accumulate)
    return is_even and (is_whole or not op.needs_mask)


def chunk_for(op: Attention, most: int, tokens: int) -> int:
    """Returns the smallest chunk that ttnn takes, of those that need the fewest steps."""
    taken = (n for n in range(1, most // PAGE + 1) if takes_chunk(op, n, tokens))
    return min(taken, key=lambda pages: ceil_div(tokens, pages * PAGE)) * PAGE


def walk(op: Attention, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Prefill.attend`'s `takes` and `runs`, for queries at those positions."""
    m, n = op.q_chunk_size // PAGE, op.k_chunk_size // PAGE
    takes, active, run = _steps(op, positions // (m * PAGE) * m)
    # The streaming kernel multiplies a chunk's first rows as each subblock of scores is ready.
    is_early = positions // PAGE % m < _weighted_subblock(op)[0]
    is_cut = is_early & (run < active) & (not op.fp32_accumulate)
    return takes[:, None], np.where(is_cut, run, n)


def hangs(op: Attention) -> bool:
    """Returns whether 0.76.0's streaming kernel would never end, as it does not on ttsim.

    At LoFi it records once which operand of a product is kept in place, for both of its products.
    That depends on whether a subblock is taller than it is wide.
    """
    if op.phases > 1 or op.fp32_accumulate or op.is_decode:
        return False
    m, n = op.q_chunk_size // PAGE, op.k_chunk_size // PAGE
    takes, _, run = _steps(op, np.arange(0, ceil_div(op.q.shape[1], PAGE), m))
    height, width = _weighted_subblock(op)
    are_wide = {width >= height, width >= (m % height or height)}
    return len(are_wide.union(np.unique(run[takes] >= _subblock(m, n)[0]).tolist())) > 1


def _steps(op: Attention, first: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Says how chunks of queries that start at those pages meet each chunk of keys.

    Returns whether they take it, how many of its pages they use, and how wide a subblock is.
    """
    m, n, pages = op.q_chunk_size // PAGE, op.k_chunk_size // PAGE, ceil_div(op.k.shape[1], PAGE)
    starts, low = np.arange(0, pages, n)[:, None], 0 * first
    is_banded = op.is_causal and not (op.needs_mask or op.offset)
    high = (
        first + m if is_banded else np.full_like(first, starts.size * n if op.needs_mask else pages)
    )
    if is_banded and op.window and not op.fp32_accumulate:
        low = first - ceil_div(op.window - 1, PAGE)
    active, widths = np.clip(high - starts, 1, n), range(1, _subblock(m, n)[1] + 1)
    run = np.max([np.where(active % each, 1, each) for each in widths], 0)
    return (starts < high) & (starts + n > low), active, run


def _weighted_subblock(op: Attention) -> tuple[int, int]:
    """Returns the pages that the streaming kernel makes of the weighted values at a time."""
    m = op.q_chunk_size // PAGE
    height, width = _subblock(m, op.taken()[2].columns, tallest=2)
    return 2 if 2 * width <= _DST_PAGES and m > 1 else height, width


def _subblock(rows: int, columns: int, tallest: int = _DST_PAGES) -> tuple[int, int]:
    return next((h, w) for h, w in _SUBBLOCKS if h <= tallest and not (rows % h or columns % w))


def buffer_bytes(op: Attention) -> int:
    """Returns the room that the circular buffers take, each as large as in either version."""
    m, n = op.q_chunk_size // PAGE, op.k_chunk_size // PAGE
    width, value_width = op.q.columns, op.v.columns

    def size(pages: int, dtype: str = "bfloat16") -> int:
        return size_in_bytes(pages * PAGE * PAGE, dtype)

    keys = size(2 * n * width, op.k.dtype) + size(2 * n * value_width, op.v.dtype)
    if op.is_decode:
        scores, merged = (3 if op.window else 2) * n, (value_width + 2) * (op.team - 1)
        ends = size(2 * width, op.q.dtype) + size(value_width, op.result.dtype)
        return keys + ends + size(scores + 4 * value_width + 14 + merged)
    masks = size(2 * m * n) if op.mask else max(size(2 * m * n, "bfloat4_b"), size(_EDGE_PAGES))
    ends = size(2 * m * width, op.q.dtype)
    ends += size(max(m, 2 * min(m, 2)) * value_width, op.result.dtype)
    sums = size(m * (n + 2), op.intermediate) + size(m * (2 * value_width + 3) + 3)
    return keys + ends + masks + sums


def decode_batch(op: Attention) -> int | None:
    """Returns into how many users decode can cut the heads, so that one user's are in a page."""
    heads, key_heads = op.q.shape[0], op.k.shape[0]
    fitting = (n for n in range(1, key_heads + 1) if not key_heads % n and heads <= n * PAGE)
    return op.users or next(fitting, None)


def grid(op: Attention) -> tuple[int, int] | None:
    """Returns the largest grid on which ttnn deals the work as the op does, if there is one."""
    width, height = op.device.grid or (1, 1)
    grids = [(x, y) for x in range(width, 0, -1) for y in range(1, height + 1) if x * y <= op.cores]
    if op.is_decode:
        grids = [each for each in grids if _deals_teams(op, each[0] * each[1])]
    return max(grids, key=lambda each: each[0] * each[1], default=None)


def _deals_teams(op: Attention, cores: int) -> bool:
    users = decode_batch(op)
    if not users or cores < users:
        return False
    key_heads, each = op.k.shape[0] // users, cores // users
    team = min(max(each // key_heads, 1), LARGEST_TEAM)
    return team == op.team and not key_heads % ceil_div(key_heads, each)
