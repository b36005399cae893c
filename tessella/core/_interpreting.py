"""Running an op's timed program on data, and the limits on that."""

from collections.abc import Mapping, Sequence

import jax

from tessella.core._evaluating import evaluated, matrices_of, pages_of
from tessella.core._op import Op
from tessella.core._timing import programs_of, timing
from tessella.errors import UnsupportedError
from tessella.sim._batches import steps_of
from tessella.sim._checking import provenance_of
from tessella.sim._program import PagedArray, executions
from tessella.sim._shortcuts import alike_tiles

_MOST = {"elements": 2**28, "products": 2**30, "steps": 2_000_000}


def check_size(op: Op, size: int, unit: str = "elements") -> None:
    """Alike tiles take each step together, so it counts once."""
    _check_limit(op, unit, size)  # which comes first, because counting steps times the plan
    steps = sum(
        len(alike) * times
        for program in programs_of(timing(op).op).launches
        for cohort, alike in zip(program.cohorts, alike_tiles(program), strict=True)
        for body in cohort.threads.values()
        for _, times in executions(body)
    )
    _check_limit(op, "steps", steps)


def _check_limit(op: Op, unit: str, size: int) -> None:
    if size > _MOST[unit]:
        raise UnsupportedError(
            f"{op.name} of shape {op.shape} has {size:,} {unit}, and the interpreter "
            f"takes at most {_MOST[unit]:,}; interpret a part of the array, or leave "
            "interpret=False, which gives the same bits"
        )


def result_of_program(
    variant: Op, inputs: Mapping[PagedArray, jax.Array], result: PagedArray, shape: Sequence[int]
) -> jax.Array:
    """Checks a vendor's kernel for races, and returns its result. All arrays are matrices."""
    (program,) = programs_of(variant).launches
    run = provenance_of(program, variant.device, list(inputs))
    pages = [pages_of(matrices, tensor) for tensor, matrices in inputs.items()]
    (made,) = evaluated(steps_of(run, [run.result(result)]), pages)
    return matrices_of(made, result, shape)
