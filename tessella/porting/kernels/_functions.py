"""Prints a generated kernel as a Python function, and the C++ that it launches."""

import functools
import itertools
import textwrap
from collections.abc import Iterator, Sequence

from tessella.chips._formats import BLOCK_FLOATS
from tessella.core._ttnn_calls import IN_DRAM, NoCallError
from tessella.core._ttnn_text import dtype_text, memory_config
from tessella.core.programs._building import FIRST_BAND, FIRST_COLUMN
from tessella.core.programs._layout import Operand
from tessella.core.programs._work import rectangles
from tessella.core.rows._job import Job
from tessella.ops.rows._op import RowOp
from tessella.ops.rows._ttnn import shape_in
from tessella.porting.kernels._threads import (
    ThreadPrinter,
    buffer_name,
    identifier,
    semaphores_of,
    tensor_name,
)
from tessella.sim import _program as ir

_THREADS = {"reader": "reader", "compute thread": "compute", "writer": "writer"}


@functools.lru_cache(maxsize=64)
def function_source(name: str, op: RowOp) -> str:
    """Returns the function that launches a kernel whose strategy is chosen, and then its C++."""
    programs, jobs = op.generated(), op.jobs()
    sources: dict[str, str] = {}
    results = [identifier(role) for role, _ in op.outputs]
    body = [
        f'"""Returns {" and ".join(results)}, by the strategy {op.strategy!r}."""',
        *_checks_and_results(op),
    ]
    alive = set(op.job().live)
    for number, (job, program) in enumerate(zip(jobs, programs, strict=True), 1):
        body += [
            _allocation(job, array, IN_DRAM["memory_config"])
            for array in job.outputs
            if array not in alive
        ]
        alive.update(job.outputs)
        stem = name.upper() + f"_STEP_{number}" * (len(jobs) > 1)
        call, own = _launch(stem, job, program)
        sources |= own
        done = alive.difference(op.job().live, *(later.live for later in jobs[number:]))
        alive -= done
        body += [call, *sorted(f"ttnn.deallocate({identifier(array.name)})" for array in done)]
    lines = textwrap.indent("\n".join([*body, f"return {', '.join(results)}"]), "    ")
    function = f"def {name}({', '.join(map(identifier, op.roles))}):\n{lines}\n\n"
    return "\n".join([function, *(f"{n} = {quoted(text)}\n" for n, text in sources.items())])


def _launch(stem: str, job: Job, program: ir.Program) -> tuple[str, dict[str, str]]:
    """Returns the call, and the C++ that it names, whose constants start with `stem`."""
    device = job.device
    bodies = [body for cohort in program.cohorts for body in cohort.threads.values()]
    semaphores = list(dict.fromkeys(itertools.chain(*map(semaphores_of, bodies))))
    actions = [
        action
        for each, _ in ir.executions([step for body in bodies for step in body])
        if isinstance(each, ir.Compute)
        for action in each.actions
    ]
    routines = dict.fromkeys(each.source for each in actions if isinstance(each, ir.Routine))
    sources = {f"{stem}_ROUTINES": "\n\n".join(routines)}
    threads = []
    for kind, number, source, cores in _threads(program, semaphores):
        constant = f"{stem}_{kind.upper()}{f'_{number}' * (number > 1)}"
        sources[constant] = source
        threads.append(f'Thread("{kind}", {_cores(cores)}, {constant})')

    cohorts, arrays = program.cohorts, [array.name for array in (*job.inputs, *job.outputs)]
    buffers = dict.fromkeys(b for cohort in cohorts for b in cohort.buffers if b.circular)
    starts = {
        core: (own[FIRST_BAND.name], own[FIRST_COLUMN.name])
        for cohort in cohorts
        for core, own in cohort.arguments.items()
    }
    teams = [f"Team({_cores(team)}, {rectangles(team, device)})" for team in program.teams]
    packs = [each for each in actions if isinstance(each, ir.Pack)]
    is_whole = not all(each.overlaps for each in packs)
    packed = {buffer.dtype for each in packs for _, buffer, _ in each.pages}
    if packed.issuperset(BLOCK_FLOATS):
        raise NoCallError(
            "it writes both bfloat8_b and bfloat4_b, which the packer rounds under one setting; "
            "give its results one format"
        )
    arguments = [
        _listed("{}", [f'"{tensor_name(role)}": {identifier(role)}' for role in arrays]),
        _listed("{}", [f'"{buffer_name(b)}": ({_format(b)}, {b.pages})' for b in buffers]),
        _listed("{}", [f"{core}: {starts[core]}" for core in sorted(starts)], are_short=True),
        _listed("[]", threads),
        f"grid_width={(device.grid or (1,))[0]}",
        f"routines={stem}_ROUTINES",
        *[f"teams={_listed('[]', teams)}", f"semaphores={len(semaphores)}"] * bool(teams),
        *["takes_all_of_dst=True"] * is_whole,
        *["packs_bfloat4=True"] * ("bfloat4_b" in packed),
    ]
    return f"launch{_listed('()', arguments)}", sources


def _threads(
    program: ir.Program, semaphores: Sequence[str]
) -> Iterator[tuple[str, int, str, list[int]]]:
    """Yields each kind of thread's distinct sources, numbered, with the cores that run them."""
    for thread, kind in _THREADS.items():
        cores: dict[str, list[int]] = {}
        for cohort in program.cohorts:
            printer, body = ThreadPrinter(program, cohort, semaphores), cohort.threads[thread]
            source = printer.compute(body) if kind == "compute" else printer.dataflow(body)
            cores.setdefault(source, []).extend(cohort.arguments)
        for number, (source, own) in enumerate(cores.items(), 1):
            yield kind, number, source, sorted(own)


def _checks_and_results(op: RowOp) -> Iterator[str]:
    job = op.job()
    for array in job.live[: len(op.inputs)]:
        name = identifier(array.name)
        yield f'check("{name}", {name}, {shape_in(job, array)}, {dtype_text(array.dtype)})'
    for array, result in zip(job.live[len(op.inputs) :], op.results, strict=True):
        yield _allocation(job, array, memory_config(result, op.device))


def _allocation(job: Job, array: Operand, memory: str) -> str:
    arguments = f"x, {shape_in(job, array)}, {dtype_text(array.dtype)}, {memory}"
    return f"{identifier(array.name)} = allocate({arguments})"


def _format(buffer: ir.Buffer) -> str:
    """Float32 reaches Dst with every bit, so integers go as that too."""
    return dtype_text("float32" if buffer.dtype == "int32" else buffer.dtype)


def _cores(cores: Sequence[int]) -> str:
    for step in (1, -1):
        if len(cores) > 2 and list(cores) == list(run := range(cores[0], cores[-1] + step, step)):
            return repr(run)
    return _listed("[]", list(map(str, cores)), are_short=True)


def _listed(brackets: str, items: Sequence[str], *, are_short: bool = False) -> str:
    """Returns the items on one line if they fit, and otherwise indented between the brackets."""
    line = ", ".join(items)
    if len(line) <= 70 and "\n" not in line:
        return line.join(brackets)
    rows = itertools.zip_longest(
        *[iter(items)] * (max(1, 80 // (len(items[-1]) + 2)) if are_short else 1)
    )
    lines = "".join(f"{', '.join(filter(None, row))},\n" for row in rows)
    return f"{brackets[0]}\n{textwrap.indent(lines, '    ')}{brackets[1]}"


def quoted(source: str) -> str:
    return f'r"""\n{source.strip()}\n"""'
