"""The circular buffers of ttnn's norms, which also decide the kernel for interleaved rows.

The sizes were read from graph captures of ttnn 0.66.0 and 0.76.0. The test for a long row is that
of tt-metal's layernorm_op_multi_core.cpp.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._tensor import Tensor
from tessella.core.programs._rings import BLOCK
from tessella.core.programs._row_passes import RowBuffers

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm

_NARROW_PAGE = size_in_bytes(PAGE * PAGE, "bfloat16")
_LONG_ROW_PAGES = 56
"""The buffers for a long row hold so many pages, or twice as many without gamma and beta."""
_USED_SHARE_OF_L1 = 0.95


class _PageBytes(NamedTuple):
    """The size of a page of each array, or 0 for one that is not there."""

    x: int
    residual: int
    gamma: int
    beta: int
    y: int
    inner: int

    @classmethod
    def of(cls, norm: Norm) -> _PageBytes:
        dtypes = dict(norm.inputs + norm.outputs)
        dtypes["x"] = dtypes["y"] = norm.working_format or norm.dtype
        dtypes["inner"] = "float32" if norm.fp32_accumulate else "bfloat16"
        return cls(*(size_in_bytes(PAGE**2, dtypes[n]) if n in dtypes else 0 for n in cls._fields))


def _block(norm: Norm) -> int:
    return BLOCK if norm.fp32_accumulate else 2 * BLOCK


def _row_pages(norm: Norm) -> int:
    return ceil_div(norm.shape[-1], _block(norm) * PAGE) * _block(norm)


def has_long_rows(norm: Norm) -> bool:
    """Returns whether ttnn reads an interleaved row again for each pass.

    Its test counts buffers that it does not make. That kernel needs gamma and beta tiled.
    """
    page, pages, blocks = _PageBytes.of(norm), _row_pages(norm), 2 * _block(norm)
    x, summed = (blocks, pages) if page.residual else (pages, blocks)
    parameters = (page.gamma or _NARROW_PAGE) + (page.beta or _NARROW_PAGE)
    size = x * page.x + blocks * (page.residual + page.y) + pages * parameters
    size += (2 * pages + summed + blocks + 12) * page.inner + 4 * _NARROW_PAGE
    return size >= _USED_SHARE_OF_L1 * norm.device.tile_memory


def interleaved_buffers(norm: Norm) -> RowBuffers:
    """Returns those of 0.76.0, with the room that 0.66.0 needs if that is more, and it can run."""
    page, pages = _PageBytes.of(norm), _row_pages(norm)
    whole = _interleaved_bytes(norm, pages, is_long=False)
    if not has_long_rows(norm):
        return RowBuffers(keeps_rows=True, pages=pages, size=whole)
    older = _LONG_ROW_PAGES * (1 if page.gamma or page.beta or page.x > _NARROW_PAGE else 2)
    newer = older * _NARROW_PAGE // page.inner
    size = _interleaved_bytes(norm, older, is_long=True) if norm.subtracts_mean else whole
    size = size if size <= norm.device._usable_memory else 0
    size = max(size, _interleaved_bytes(norm, newer, is_long=True))
    return RowBuffers(keeps_rows=False, pages=newer, size=size)


def defeats_older_ttnn(norm: Norm) -> bool:
    """Returns whether it is an RMSNorm whose row does not fit L1, as 0.66.0 needs it to."""
    whole = _interleaved_bytes(norm, _row_pages(norm), is_long=False)
    return not norm.subtracts_mean and whole > norm.device._usable_memory


def _interleaved_bytes(norm: Norm, pages: int, *, is_long: bool) -> int:
    page, blocks = _PageBytes.of(norm), 2 * _block(norm)
    rows = 2 if norm.subtracts_mean or page.residual or is_long else 1
    rows += bool(norm.subtracts_mean and page.residual)
    inner = rows * pages + 10 + 2 * norm.subtracts_mean + is_long
    inner += blocks if page.gamma or page.beta else 0
    size = (blocks if page.residual else pages) * page.x + blocks * (page.residual + page.y)
    return size + pages * (page.gamma + page.beta) + inner * page.inner + 4 * _NARROW_PAGE


def sharded_bytes(norm: Norm, x: Tensor, first_stage: int) -> int:
    """Returns the size of all the sharded kernel's buffers that are not the arrays themselves."""
    page, (height, width) = _PageBytes.of(norm), x.shard or (0, 0)
    gathered = first_stage + ceil_div(x.columns, width * first_stage) - 1
    statistics = (2 * height + gathered) * (1 + norm.subtracts_mean)
    inner = 2 * height * width + statistics + height + ceil_div(height, first_stage) + 1
    narrow = 2
    if x.shape[-1] % PAGE:  # a mask, and a masked copy for the mean
        narrow, inner = narrow + width, inner + height * width * norm.subtracts_mean
    return width * (page.gamma + page.beta) + inner * page.inner + narrow * _NARROW_PAGE
