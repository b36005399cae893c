"""The tile program of a generated kernel."""

import collections
import math
from collections.abc import Iterator, Mapping

from tessella.chips._description import PAGE, Device
from tessella.core._ttnn_calls import NoCallError
from tessella.core.programs._building import Share, group_by_share
from tessella.core.programs._rings import filled
from tessella.core.programs._work import Work, rectangles
from tessella.core.rows._constant_columns import ConstantColumns
from tessella.core.rows._job import Job
from tessella.core.rows._sharing import program_of, shared_out
from tessella.core.rows.generated._buffers import Buffers
from tessella.core.rows.generated._core import Core, Kernel, Role
from tessella.core.rows.generated._passes import passes_of
from tessella.core.rows.generated._rounds import HALF_OF_DST, WHOLE_DST, Rounds
from tessella.core.rows.generated._teams import Member
from tessella.numerics._expression import constant, full
from tessella.sim import _program as ir

_MOST_BUFFERS = 32
"""Wormhole's limit, which is the lower."""
_MOST_INSTRUCTIONS = 10_000
"""At four bytes each, they leave room for the other threads in ttnn's 69 KiB for a core's code."""


def generated_program(job: Job, strategy: str, *, is_staggered: bool) -> ir.Program:
    """Raises `NoCallError` if the kernel is past what a core holds.

    Cores that start together all wait for DRAM, and then all leave it idle while they add up their
    rows. If `is_staggered`, half of them read first, and compute while the others read.
    """
    job, work = shared_out(job, strategy, evenly=not is_staggered)
    for slots in (HALF_OF_DST, WHOLE_DST):
        rounds = Rounds(job.layout, slots)
        program = _program(job, strategy, work, rounds, is_staggered)
        if rounds.slots_taken <= slots:
            break
    if rounds.length > _MOST_INSTRUCTIONS:
        raise NoCallError(
            f"its code has {rounds.length:,} vector instructions, and a core has room for "
            f"{_MOST_INSTRUCTIONS:,}; cut it into several kernels"
        )
    return program


def is_a_crowd(cores: int, device: Device) -> bool:
    """Returns whether so many readers wait for one another at DRAM's banks."""
    return cores > 2 * device._dram_banks


def _program(job: Job, strategy: str, work: Work, rounds: Rounds, is_staggered: bool) -> ir.Program:
    layout, keeps_rows = job.layout, strategy in ("rows", "split")
    is_split = strategy == "split" and job.has_row_sums and len(work.teams[0]) > 1
    passes = passes_of(job.results, keeps_rows=keeps_rows, in_team=is_split)
    bands, columns = (max(len(block[i]) for block in work.blocks.values()) for i in (0, 1))
    buffers = Buffers(job, passes, columns=columns, bands=bands, keeps_rows=keeps_rows)
    if len(buffers.all) + len(job.constant_columns[:2]) > _MOST_BUFFERS:
        raise NoCallError(
            f"it needs {len(buffers.all)} buffers, and a core has {_MOST_BUFFERS}; cut it into "
            "several kernels"
        )
    shares = (
        bool(buffers.read_once)
        and is_a_crowd(len(work.blocks), job.device)
        and layout.tiles is None
        and columns == layout.columns
    )
    teams = work.teams if is_split else (tuple(reversed(work.blocks)),) * (shares or is_staggered)
    covers = max((len(rectangles(team, job.device)) for team in teams), default=0)
    kernel = Kernel(job, passes, buffers, rounds, len(teams[0]) if teams else 0, covers, shares)
    leaders = {team[0] for team in teams}
    early = len(work.blocks) // 2 if is_staggered else math.inf
    roles = {
        core: Role(core in leaders, starts_late=place >= early, sets_pace=place + 1 == early)
        for place, core in enumerate(work.blocks)
    }
    cohorts = [
        _cohort((Member if is_split else Core)(kernel, share, role), arguments)
        for share, role, arguments in _alike(work, layout.width, roles)
    ]
    return program_of(job, cohorts, teams)


def _alike(
    work: Work, width: int, roles: Mapping[int, Role]
) -> Iterator[tuple[Share, Role, dict[int, dict[str, int]]]]:
    for share, arguments in group_by_share(work.blocks, {}, width, PAGE).items():
        parted: dict[Role, dict[int, dict[str, int]]] = collections.defaultdict(dict)
        for core, own in arguments.items():
            parted[roles[core]][core] = own
        yield from ((share, role, own) for role, own in parted.items())


def _cohort(core: Core, arguments: dict[int, dict[str, int]]) -> ir.Cohort:
    constants = ConstantColumns(core.kernel.job, core.share, core.shards, chunk=1)
    pages = constants.buffers
    fills = [core.rounds.fill(full(constant(v)), page) for v, page in constants.sources.items()]
    writer = core.writer()
    threads = {
        "reader": core.reader(),
        "compute thread": [*filled(pages, 1, list(fills)), *core.compute()],
        "writer": [*writer, *(ir.Wait(page, 1) for page in pages), *constants.write()],
    }
    return core.shards.cohort(arguments, [*core.buffers.all, *pages], threads)
