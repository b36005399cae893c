"""Norm kernels on an IPU: each pass along a row is one six-worker vertex.

Placed operands are used where they lie. Plain ones are spread over all tiles, and come and go
through the exchange.
"""

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs import _work
from tessella.core.programs._building import Code, group_by_share, repeat
from tessella.core.rows._constant_columns import ConstantColumns
from tessella.core.rows._job import Job
from tessella.core.rows._shards import Shards, bytes_outside
from tessella.core.rows._stages import stages
from tessella.core.rows.ipu._rows import IpuRows, size_of
from tessella.core.rows.ipu._split import IpuSplitRows
from tessella.core.rows.ipu._sums import IpuColumnSums
from tessella.sim import _program as ir


def ipu_program(job: Job, strategy: str) -> ir.Program:
    """`stream` fetches a row again for each pass. The others keep it on the tile."""
    layout, keep_rows = job.layout, strategy != "stream"
    row_stages = stages(job.row_results, keep_rows=keep_rows)
    work = _work.split_rows(layout) if strategy == "split" else _work.whole_rows(layout)
    teams = work.teams if any(stage.means for stage in row_stages) else ()
    sums = IpuColumnSums(job)
    spread = ir.Buffer("plain arrays", "uint8", ceil_div(bytes_outside(job), job.device.num_tiles))

    groups = group_by_share(work.blocks, sums.strips, layout.width, page_width=1)
    shards = {share: Shards(job, share) for share in groups}
    constants = {share: ConstantColumns(job, share, shards[share], PAGE) for share in groups}
    fullest = max(size_of(shards[s].buffers + constants[s].buffers) for s in groups)
    free = job.device._usable_memory - fullest - size_of([spread, *sums.buffers])
    rows = [
        IpuSplitRows(job, row_stages, share, shards[share])
        if teams and share.bands
        else IpuRows(job, row_stages, share, shards[share], free, keep_rows)
        for share in groups
    ]
    exchange: Code = [ir.Sync()] if job.constant_columns and layout.tiles is None else []
    phases = [
        _in_lockstep([each.code() for each in rows]),
        [each.prepare() + exchange + each.write() for each in constants.values()],
        _in_lockstep([sums.code(*pair) for pair in shards.items()]),
    ]
    codes = [[step for code in each for step in code] for each in zip(*phases, strict=True)]
    cohorts = [
        shards[share].cohort(
            arguments,
            [
                *(spread, *own_rows.buffers, *constants[share].buffers),
                *(sums.buffers if share.strips else []),
            ],
            {"supervisor": code},
        )
        for (share, arguments), own_rows, code in zip(groups.items(), rows, codes, strict=True)
    ]
    synchronises = _count_syncs(codes[0]) > 0 or layout.tiles is None
    return ir.Program(job.device._page_shape, cohorts, synchronises, teams=teams)


def _count_syncs(code: Code) -> int:
    return sum(times for step, times in ir.executions(code) if isinstance(step, ir.Sync))


def _in_lockstep(codes: list[Code]) -> list[Code]:
    """A tile with less to do still takes part in every sync."""
    most = max(map(_count_syncs, codes))
    idle: Code = [ir.Sync()]
    return [code + repeat("idle", most - _count_syncs(code), lambda _: idle) for code in codes]
