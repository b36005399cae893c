"""The circular buffers of ttnn's softmax, which decide when it takes its kernel for long rows.

They are as in tt-metal's softmax_program_factory_attention_optimized.cpp, and as captured graphs
show them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes

if TYPE_CHECKING:
    from tessella.ops.softmax._op import Softmax

_LONGEST_PART = 80
_SHARE_OF_L1 = 0.9
_COUNTED_PAGES, _SINGLE_PAGES = 5, 9
"""Of the buffers of one page, how many ttnn's estimate counts, and how many there are at most."""


def part_pages(op: Softmax) -> int | None:
    """Returns how many pages of a row 0.76.0 takes at a time, or None if it keeps the whole row."""
    is_copied = op.has_mask or bool(op.shape[-1] % PAGE)
    if _fits(op, _whole_row_bytes(op, not is_copied, is_copied)):
        return None
    return _LONGEST_PART // _block(op) * _block(op)


def buffer_bytes(op: Softmax) -> int:
    """Returns the more that either version needs. 0.66.0 always keeps x and a copy of it."""
    is_copied = op.has_mask or bool(op.shape[-1] % PAGE)
    versions = _whole_row_bytes(op, True, True), _whole_row_bytes(op, not is_copied, is_copied)
    streamed = _bytes(op, _LONGEST_PART, _LONGEST_PART * (3 if op.has_mask else 2))
    singles = _size(_SINGLE_PAGES - _COUNTED_PAGES, op.intermediate)
    return max(each if _fits(op, each) else streamed for each in versions) + singles


def defeats_older_ttnn(op: Softmax) -> bool:
    """Returns whether 0.66.0 would take the row in parts, which fails for many lengths."""
    return not _fits(op, _whole_row_bytes(op, True, True))


def _block(op: Softmax) -> int:
    return max(n for n in range(1, (8 >> op.fp32_accumulate) + 1) if not op.result.columns % n)


def _whole_row_bytes(op: Softmax, keeps_x: bool, keeps_copy: bool) -> int:
    columns, block = op.result.columns, _block(op)
    rows = columns * (2 if keeps_copy and op.numeric_stable else 1)
    rows += columns + block if op.has_mask else 0
    return _bytes(op, columns if keeps_x and op.numeric_stable else 2 * block, rows)


def _bytes(op: Softmax, of_x: int, intermediates: int) -> int:
    mask = _size(op.result.columns + 1, "bfloat16") if op.has_mask else 0
    own = _size(of_x + 2 * _block(op), op.working_format or op.dtype)
    return own + _size(intermediates + _COUNTED_PAGES, op.intermediate) + mask


def _fits(op: Softmax, size: int) -> bool:
    return size <= _SHARE_OF_L1 * op.device.tile_memory


def _size(pages: int, dtype: str) -> int:
    return size_in_bytes(pages * PAGE * PAGE, dtype)
