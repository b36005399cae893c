"""Kernels with a library call for each operation: a reader, a compute and a writer on each core."""

from tessella.chips._description import PAGE
from tessella.core.programs._building import group_by_share
from tessella.core.programs._rings import filled
from tessella.core.rows._constant_columns import ConstantColumns
from tessella.core.rows._job import Job
from tessella.core.rows._shards import Shards
from tessella.core.rows._sharing import program_of, shared_out
from tessella.core.rows._stages import stages
from tessella.core.rows.tensix._rows import TensixRows
from tessella.core.rows.tensix._split import TensixSplitRows
from tessella.core.rows.tensix._sums import TensixColumnSums
from tessella.sim import _program as ir


def tensix_program(job: Job, strategy: str) -> ir.Program:
    """`rows` and `split` keep a band in L1 between passes. The others read it again for each."""
    layout, keep_rows = job.layout, strategy in ("rows", "split")
    job, work = shared_out(job, strategy)
    row_stages = stages(job.row_results, keep_rows=keep_rows)
    blocks = work.blocks if row_stages or layout.tiles is not None else {}
    teams = work.teams if any(stage.means for stage in row_stages) else ()
    strips = job.share_out_sums(layout.columns)
    cohorts = []
    for share, arguments in group_by_share(blocks, strips, layout.width, PAGE).items():
        shards = Shards(job, share)
        if teams and share.bands:
            rows: TensixRows = TensixSplitRows(job, row_stages, share, shards, work)
        else:
            rows = TensixRows(
                job, row_stages, share, shards, keep_rows, is_split=strategy == "split"
            )
        sums = TensixColumnSums(job, share, shards, tiles_with_rows=len(blocks))
        constants = ConstantColumns(job, share, shards, chunk=1)
        pages = constants.buffers
        prepared = filled(pages, 1, constants.prepare())
        written = [*(ir.Wait(page, 1) for page in pages), *constants.write()]
        threads = {
            "reader": rows.reader() + sums.reader(),
            "compute thread": prepared + rows.compute() + sums.compute(),
            "writer": written + rows.writer() + sums.writer(),
        }
        cohorts.append(shards.cohort(arguments, rows.buffers + sums.buffers + pages, threads))
    return program_of(job, cohorts, teams)
