"""Norm kernels on Tensix: a reader, a compute and a writer thread on each core."""

from tessella.chips._description import PAGE
from tessella.core.programs import _work
from tessella.core.programs._building import group_by_share
from tessella.core.programs._rings import filled
from tessella.core.rows._constant_columns import ConstantColumns
from tessella.core.rows._job import Job
from tessella.core.rows._shards import Shards, bytes_outside
from tessella.core.rows._stages import stages
from tessella.core.rows.tensix._rows import TensixRows
from tessella.core.rows.tensix._split import TensixSplitRows
from tessella.core.rows.tensix._sums import TensixColumnSums
from tessella.numerics._expression import Extent, ancestry
from tessella.sim import _program as ir


def tensix_program(job: Job, strategy: str) -> ir.Program:
    """`rows` and `split` keep a band in L1 between passes. The others read it again for each."""
    layout, keep_rows = job.layout, strategy in ("rows", "split")
    work = _share_out(job, strategy)
    if layout.shards and work.blocks == layout.shards:
        job = job.on_its_shards()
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
    # Launches that overlap would each be given all of an interleaved memory's bandwidth.
    homes = (layout.homes.get(array.name) for array in job.arrays if array.extent == Extent.FULL)
    interleaves = layout.tiles is None and not all(home and home.shard for home in homes)
    return ir.Program((PAGE, PAGE), cohorts, interleaves, bytes_outside(job), teams)


def _share_out(job: Job, strategy: str) -> _work.Work:
    if strategy == "split":
        return _work.split_rows(job.layout)
    nodes = ancestry(result.node for result in job.results)
    needs_whole_rows = any(node.folds_row for node in nodes) or any(
        result.operand.extent == Extent.PER_ROW for result in job.results
    )
    # A kernel that takes no slices keeps whole rows, and with them its released cycles.
    is_sliced = "x" in job.layout.widths
    streams_pages = (
        strategy == "stream" and is_sliced and not (job.column_sums or job.layout.shards)
    )
    if needs_whole_rows or not (strategy == "unfused" or streams_pages):
        return _work.whole_rows(job.layout)
    return _work.any_pages(job.layout)
