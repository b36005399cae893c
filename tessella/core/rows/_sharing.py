"""Which pages each Tensix core works on under a strategy, whichever kernel it then runs."""

from collections.abc import Sequence

from tessella.chips._description import PAGE
from tessella.core.programs import _work
from tessella.core.rows._job import Job
from tessella.core.rows._shards import bytes_outside
from tessella.numerics._expression import Extent
from tessella.sim import _program as ir


def shared_out(job: Job, strategy: str, *, evenly: bool = False) -> tuple[Job, _work.Work]:
    """Returns the job too, which knows then whether the cores work on their own shards."""
    work = _work_of(job, strategy, evenly)
    is_on_shards = job.layout.shards and work.blocks == job.layout.shards
    return job.on_its_shards() if is_on_shards else job, work


def _work_of(job: Job, strategy: str, evenly: bool) -> _work.Work:
    if strategy == "split":
        return _work.split_rows(job.layout)
    needs_whole_rows = job.has_row_sums or any(
        result.operand.extent == Extent.PER_ROW for result in job.results
    )
    streams_pages = strategy == "stream" and not (job.column_sums or job.layout.shards)
    if needs_whole_rows or not (strategy == "unfused" or streams_pages):
        return _work.whole_rows(job.layout, evenly=evenly)
    return _work.any_pages(job.layout)


def program_of(
    job: Job, cohorts: Sequence[ir.Cohort], teams: Sequence[tuple[int, ...]]
) -> ir.Program:
    # Launches that overlap would each be given all of an interleaved memory's bandwidth.
    layout = job.layout
    homes = (layout.homes.get(array.name) for array in job.arrays if array.extent == Extent.FULL)
    interleaves = layout.tiles is None and not all(home and home.shard for home in homes)
    return ir.Program((PAGE, PAGE), cohorts, interleaves, bytes_outside(job), teams)
