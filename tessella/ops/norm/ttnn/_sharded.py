"""ttnn's sharded norms. Each core reduces its shard, and the partial results are combined.

The page rows are shared among combining cores, along the grid's rows and then across them. All do
the same, so the leader stands for them. It then collects their results, and multicasts them.
"""

import itertools
from collections.abc import Sequence

from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.chips._formats import size_in_bytes
from tessella.core._stock import StockOp
from tessella.core.programs import _pieces as pieces
from tessella.core.programs._building import Code
from tessella.core.programs._rings import emptied, filled, ring
from tessella.core.programs._row_passes import Sweep, filling, finished, read_parameter
from tessella.sim import _program as ir


def sharded_norm_program(
    op: StockOp, sweeps: Sequence[Sweep], full: int, row_major: bool, first_stage: int, size: int
) -> ir.Program:
    """The first `full` operands are added up, and the others are gamma and beta.

    All its buffers together take `size` bytes.
    """
    shards = op.operands[0].shards
    teams = [tuple(team) for _, team in itertools.groupby(shards, lambda core: shards[core][0])]
    bands, columns = map(len, next(iter(shards.values())))
    members, pages, dtype = len(teams[0]), bands * columns, op.intermediate
    parameters = op.operands[full:]
    page_bytes = size_in_bytes(PAGE * PAGE, dtype)
    stages = [each for each in (first_stage, ceil_div(members, first_stage)) if each > 1]
    own_bands = ceil_div(bands, max(stages, default=1))

    gathered = ring("gathered", dtype, 2)
    partial, combined, statistic, ready = (
        ring(name, dtype, 1) for name in ("partial", "combined", "statistic", "ready")
    )
    buffers = filling([partial, gathered, combined, statistic, ready], size)

    def read_peers(count: int) -> Code:
        return [ir.Burst("partials", count, page_bytes, "read", members), ir.Barrier()]

    def exchange(leads: bool) -> Code:
        code = emptied([partial], 1, [ir.Signal("partial ready", "leader")])
        if leads:
            code += [ir.Await("partial ready", members, "team")]
            for count in stages or [1]:
                code += [ir.Repeat("band", own_bands, filled([gathered], 1, read_peers(count)))]
                code += emptied([combined], 1, [ir.Signal("combined", "leader")])
                code += [ir.Await("combined", 1, "team")]
            code += read_peers(bands - own_bands) if bands > own_bands else []
            code += [
                ir.Burst("statistics", bands, page_bytes, "multicast", readers=members),
                ir.Barrier(),
            ]
            code += [ir.Signal("statistics ready", "team")]
        return code + filled([statistic], 1, [ir.Await("statistics ready", 1, "team")])

    def combine(sweep: Sweep) -> Code:
        code: Code = []
        for i, count in enumerate(counts := stages or [1]):
            each = emptied([gathered], 1, [pieces.operation(op, "reduce", 1, count)])
            last = finished(op, sweep, own_bands) if i == len(counts) - 1 else []
            code += filled(
                [combined], 1, [ir.Configure(), ir.Repeat("band", own_bands, each), *last]
            )
        return code

    def compute(leads: bool) -> Code:
        code: Code = []
        for index, sweep in enumerate(sweeps):
            listed = [*[("add", 2)] * (full - 1) * (index == 0), *sweep.passes]
            passes = pieces.passes(op, listed, pages)
            if not sweep.finish:
                return code + emptied([ready], 1, passes)
            code += filled([partial], 1, passes) + (combine(sweep) if leads else [])
            code += emptied([statistic], 1, [])
        return code

    reads = [read_parameter(each, columns, row_major) for each in parameters]
    writer = filled([ready], 1, [ir.Stores("row"), *reads, ir.Barrier()])

    def cohort(cores: list[int], leads: bool) -> ir.Cohort:
        code = pieces.threads(exchange(leads) * (len(sweeps) - 1), compute(leads), writer)
        return pieces.cohort(op, cores, buffers, code)

    others = [core for team in teams for core in team[1:]]
    cohorts = [
        cohort([team[0] for team in teams], True),
        *([cohort(others, False)] if others else []),
    ]
    return pieces.program(op, cohorts, teams)
