"""The ways in which one kernel can run, with the reshards that each needs, and their times."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tessella.chips._description import Device
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor, interleaved_l1, usual_shardings
from tessella.core._timing import timing
from tessella.errors import TileMemoryError, UnsupportedError
from tessella.ops.reshard._op import Reshard

NEVER = 2**60
"""The cycles of what cannot run. It is taken only if nothing can, and the clock then says why."""


class Option(NamedTuple):
    cycles: int
    peak: int
    """The most L1 that one of its kernels takes, with its own arrays."""
    op: Op
    results: tuple[Tensor, ...]
    """Where the results end, after any reshards."""
    is_one_kernel: bool


@functools.lru_cache(maxsize=4096)
def options_of(
    op: Op,
    are_whole: tuple[bool, ...],
    are_free: tuple[bool, ...],
    twins: tuple[int, ...],
    *,
    may_bank: bool,
    is_as_given: bool,
) -> list[Option]:
    """Returns, for each place of the results, the options that no other beats in time and room.

    Args:
        are_whole: whether each operand is all of an array, and so can be resharded.
        are_free: whether each result may end anywhere.
        twins: for each operand, the first place of the same array.
        may_bank: whether the op's matrix may be sharded in DRAM.
        is_as_given: whether its operands are where the caller has put them.
    """
    found: list[Option] = []
    if any(are_free) and not op.takes_interleaved:  # a plan must be able to leave L1 empty
        fixed = (False,) * len(are_free)
        found += options_of(op, are_whole, fixed, twins, may_bank=may_bank, is_as_given=is_as_given)
    for placed in _placements(op, are_whole, are_free, may_bank, is_as_given):
        pairs = dict.fromkeys(zip(twins, op.operands, placed.operands, strict=False))
        before = moves([pair[1] for pair in pairs], [pair[2] for pair in pairs], op.device)
        made = zip(placed.results, op.results, (*are_free, False), strict=False)
        results = tuple(own if is_free else asked for own, asked, is_free in made)
        after = moves(placed.results, results, op.device)
        for tuned in placed.tuned():
            kernels = [*before, *tuned.expanded(), *after]
            found.append(Option(*time_of(kernels), tuned, results, len(kernels) == 1))
    kept: list[Option] = []
    for each in sorted(found, key=lambda option: option[:2]):
        if not any(k.peak <= each.peak and k.results == each.results for k in kept):
            kept.append(each)
    return kept


def time_of(kernels: Sequence[Op]) -> tuple[int, int]:
    """Returns the cycles of kernels that run one after another, and the most L1 that one takes."""
    try:
        timed = list(map(timing, kernels))
    except (TileMemoryError, UnsupportedError):
        return NEVER, NEVER
    gaps = sum(each.device._costs.launch_gap for each in kernels)
    return sum(each.cycles for each in timed) + gaps, max(each.peak_tile_bytes for each in timed)


def moves(sources: Sequence[Tensor], targets: Sequence[Tensor], device: Device) -> list[Op]:
    """Returns a reshard for each of the sources that is not at its target's home."""
    pairs = zip(sources, targets, strict=False)
    return [
        Reshard(a.home, b.home, device, a.dtype, shape=a.shape, matrix_rows=a.matrix_rows)
        for a, b in pairs
        if a.home != b.home
    ]


def _placements(
    op: Op,
    are_whole: tuple[bool, ...],
    are_free: tuple[bool, ...],
    may_bank: bool,
    is_as_given: bool,
) -> Iterator[Op]:
    l1, wholes = interleaved_l1(op.device), (*are_whole, *[False] * len(op.operands))
    given = list(zip(op.operands, wholes, strict=False))
    operands = [x.at(l1) if x.shard and is_whole else x for x, is_whole in given]
    interleaved = (None, l1 if any(are_free) else None) if op.takes_interleaved else ()
    for home in dict.fromkeys(interleaved):
        made = zip(op.results, (*are_free, False), strict=False)
        yield (own := op.relocated(operands, [x.at(home) if is_free else x for x, is_free in made]))
        if may_bank and (banked := own.with_weights_in_banks()):
            yield banked
    if is_as_given and operands != list(op.operands):  # as it runs without a plan
        yield op
    may_shard = wholes[0] and not (isinstance(op, StockOp) and op.in_place)
    if may_shard or not op.takes_interleaved:
        first = op.operands[0]
        cores = op.cores if isinstance(op, StockOp) else op.device.num_tiles
        present = (x.home for x in op.operands if x.home and x.shard and x.shape == first.shape)
        homes = list(dict.fromkeys((*present, *usual_shardings(first, op.device, cores))))
        yield from op.sharded(homes)
