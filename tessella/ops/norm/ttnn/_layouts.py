"""Where ttnn's norm has its arrays: the split that is settled, and the homes that keep to it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tessella.core._op import Op
from tessella.core._tensor import Home, Tensor, interleaved_l1
from tessella.core._timing import cycles_of
from tessella.core._ttnn_calls import Pages
from tessella.ops.norm.ttnn._shards import (
    INTERLEAVED,
    RowSplit,
    home_with,
    split_of,
    suits_every_version,
    usual_splits,
)
from tessella.ops.reshard._op import Reshard

if TYPE_CHECKING:
    from tessella.ops.norm._op import Norm

_Norm = TypeVar("_Norm", bound="Norm")

MOST_AXES = 3
"""Only a batch of sequences is sharded by a plan. Other arrays may be stored in any order."""


def kernel_home(norm: Norm) -> Home | None:
    """Returns where the kernel takes x. That is where x is, unless ttnn or the bits forbid it."""
    x, split = norm.operands[0], norm.split
    if not split:
        return None if x.shard else x.home
    found = split_of(x, norm.device)
    is_batch = found and found.rows != split.rows
    return x.home if found == split or is_batch else home_with(split, x, norm.device)


def kernel_of(norm: _Norm) -> _Norm:
    """Returns the norm itself, without the reshards around it.

    ttnn wants the residual and y in x's shards, or else all three interleaved.
    """
    home = kernel_home(norm)

    def placed(role: str, array: Tensor) -> Tensor:
        is_misplaced = array.shard or (home and home.shard)
        return array.at(home) if role in ("x", "residual", "y") and is_misplaced else array

    operands = list(map(placed, norm.roles, norm.operands))
    kernel = norm.relocated(operands, list(map(placed, dict(norm.outputs), norm.results)))
    is_same = (kernel.operands, kernel.results) == (norm.operands, norm.results)
    return norm if is_same else dataclasses.replace(kernel, row_split=norm.split)


def with_reshards(norm: Norm) -> list[Op]:
    """Returns the kernels of one call, in order."""
    kernel = kernel_of(norm)
    before, after = _moves(norm, norm.operands, kernel.operands), kernel.results
    return [*before, kernel, *_moves(norm, after, norm.results)]


def _moves(norm: Norm, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Op]:
    return [
        Reshard(a.home, b.home, norm.device, a.dtype, shape=a.shape, matrix_rows=a.matrix_rows)
        for a, b in zip(sources, targets, strict=True)
        if a.home != b.home
    ]


def usable_homes(norm: Norm, homes: Sequence[Home]) -> Iterator[Home]:
    """Yields those that ttnn takes and that have the settled bits, with one of the norm's own."""
    x, split = norm.operands[0], norm.row_split
    own = home_with(split, x, norm.device) if split else None
    for home in homes:
        has_its_bits = split in (None, split_of(x.at(home), norm.device))
        if has_its_bits and suits_every_version(x.at(home), norm.device) and home != own:
            yield home
    if own:
        yield own


@functools.lru_cache(maxsize=256)
def planned_split(norm: Norm) -> RowSplit:
    """Returns the usual split that is fastest, if any is faster than interleaved arrays.

    It also settles the page row that each row is in, so a batch of sequences is padded here as
    attention will need it.
    """
    formats = {dtype for role, dtype in norm.inputs + norm.outputs if not norm.is_parameter(role)}
    if norm.group_axes or len(formats) > 1 or len(norm.shape) > MOST_AXES:
        return INTERLEAVED
    rows = Pages.of(norm.shape).rows
    own: dict[str, Any] = {"homes": (), "is_between_matmuls": False, "row_split": INTERLEAVED}
    plain = dataclasses.replace(
        norm, matrix_rows=rows if Pages.is_worth_padding(rows) else 0, **own
    )
    splits = usual_splits(plain.operands[0], norm.device)
    gains = {split: _gain(plain, split, norm.is_between_matmuls) for split in splits}
    best = max(gains, key=gains.__getitem__, default=INTERLEAVED)
    return best if best and gains[best] > 0 else INTERLEAVED


def _gain(plain: Norm, split: RowSplit, is_between_matmuls: bool) -> float:
    """Returns the cycles that those shards save. No layout is chosen yet, so it assumes some.

    Between matmuls the arrays are taken to be in those shards anyway, and elsewhere in DRAM.
    """
    sharded = kernel_of(dataclasses.replace(plain, row_split=split))
    around = sharded if is_between_matmuls else plain

    def cycles(kernel: Norm) -> float:
        before = _moves(plain, around.operands, kernel.operands)
        after = _moves(plain, kernel.results, around.results)
        return sum(map(cycles_of, [*before, next(kernel.tuned()), *after]))

    in_l1 = plain.at_home(interleaved_l1(plain.device))
    least = min(cycles(plain), cycles(in_l1))
    return least - own if (own := cycles(sharded)) < math.inf else -math.inf
