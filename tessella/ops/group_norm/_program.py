"""The tile program of ttnn's GroupNorm. An interleaved x is read again for each pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core._tensor import Tensor, interleaved_l1, usual_shardings
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code, repeat
from tessella.core.programs._rings import BLOCK, emptied, filled, ring
from tessella.core.programs._row_passes import filling
from tessella.ops.group_norm._grid import group_pages
from tessella.sim import _program as ir

if TYPE_CHECKING:
    from tessella.ops.group_norm._op import GroupNorm

_SWEEPS = (
    [("mul", 2), ("reduce", 1)],
    [("add", 1), ("mul", 2), ("square", 2), ("reduce", 1)],
    [("mul", 1), ("add", 2)],
)


class _Shares(NamedTuple):
    """What each core has to do."""

    cores: Sequence[int]
    team: int
    groups: int
    """Those of all its examples."""
    group_pages: int
    pages: int
    buffer_bytes: int = 0


def _on_grid(op: GroupNorm) -> _Shares:
    """The buffers are those of graph captures. Only 0.66.0 has two pages for each of a team."""
    grid, (examples, positions, channels) = op.grid, op.shape
    card_columns, _ = op.device.grid or (1, 1)
    cores = [y * card_columns + x for y in range(grid.rows) for x in range(grid.columns)]
    turns = examples * grid.team * grid.across // len(cores)
    bands, columns = positions // PAGE // grid.team, channels // PAGE // grid.across
    span = group_pages(channels, op.groups)
    held = 7 * bands // grid.blocks * span + 2 * (span + grid.team) + 8
    size = (held + columns * len(op.parameters)) * Tensor((), "bfloat16").page_bytes
    groups = turns * op.groups // grid.across
    return _Shares(cores, grid.team, groups, bands * span, turns * bands * columns, size)


def _on_shards(op: GroupNorm) -> _Shares:
    """Without shards or a grid, it is assumed to be shared as the usual shards are."""
    x, examples = op.operands[0], op.result.shape[0]
    shards = x.at(x.home if x.shard else usual_shardings(x, op.device, op.cores)[:2][-1]).shards
    bands, columns = map(len, next(iter(shards.values())))
    across = ceil_div(x.columns, columns)
    # A core with several examples takes them in turn, and otherwise shares one with a team.
    turns, team = ceil_div(examples * across, len(shards)), len(shards) // across // examples
    pages = ceil_div(bands, turns) * ceil_div(ceil_div(x.shape[-1], op.groups), PAGE)
    groups = turns * ceil_div(op.groups, across)
    return _Shares(list(shards), max(team, 1), groups, pages, bands * columns)


def group_norm_program(op: GroupNorm) -> ir.Program:
    x = op.operands[0]
    own = _on_grid(op) if op.has_grid and not x.shard else _on_shards(op)
    pipe, out = ring("in", x.dtype, 2 * BLOCK), ring("out", op.result.dtype, 2 * BLOCK)
    # The first core of a team waits for each member's partial sum before it asks for the next.
    in_l1 = x.at(interleaved_l1(op.device))
    partials = pieces.burst("partials", in_l1, own.team, 2 * PAGE, awaited=1)
    total = ir.Burst("statistic", 1, x.page_bytes, "multicast")
    shared: Code = [partials, ir.Barrier(), total, ir.Barrier()] if own.team > 1 else []

    def sweep(listed: Sequence[tuple[str, int]]) -> Code:
        def block(count: int) -> Code:
            return emptied([] if x.shard else [pipe], count, pieces.passes(op, listed, count))

        return pieces.blocks(own.group_pages, own.group_pages if x.shard else BLOCK, block)

    mean, variance, scale = map(sweep, _SWEEPS)
    group = [*mean, *shared, *variance, *shared, *pieces.passes(op, [("rsqrt", 1)], 1), *scale]
    groups = own.groups * op.passes
    # The reader waits for each page.
    read = pieces.blocks(own.group_pages, BLOCK, lambda n: pieces.read(pipe, x, n, awaited=1))
    in_place = x.shard and op.result.home == x.home

    def affine(count: int) -> Code:
        return filled([] if in_place else [out], count, pieces.passes(op, _SWEEPS[-1], count))

    writes = pieces.blocks(own.pages, BLOCK, lambda n: pieces.written(out, op.result, n))
    code = pieces.threads(
        [] if x.shard else repeat("sweep", groups * len(_SWEEPS), lambda _: read),
        [ir.Repeat("group", groups, group), *pieces.blocks(own.pages, BLOCK, affine)],
        [] if in_place else writes,
    )
    buffers = filling([pipe, out], own.buffer_bytes)
    return pieces.program(op, [pieces.cohort(op, own.cores, buffers, code)])
