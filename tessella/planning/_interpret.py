"""Computes a norm by running its plan on simulated memory."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tessella.chips._formats import value_dtype
from tessella.errors import UnsupportedError
from tessella.kernels._request import NormRequest
from tessella.planning._plan import plan
from tessella.planning._timing import timing
from tessella.sim._engine import execute_program
from tessella.sim._program import executions
from tessella.sim._storage import Storage
from tessella.sim._symmetry import alike_tiles

_MOST_ELEMENTS, _MOST_STEPS = 2**28, 2_000_000


def interpret(request: NormRequest, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    storage = Storage(
        {
            name: values.reshape(-1, values.shape[-1])
            for (name, _), values in zip(request.operands, operands, strict=True)
        }
    )
    for program in plan(request, timing(request).strategy).launches:
        execute_program(program, request.device, storage)
    return [
        storage.result(n).reshape(request.shape_of(n, request.shape)) for n, _ in request.results
    ]


@functools.lru_cache(maxsize=1024)
def rehearse(request: NormRequest) -> None:
    """Runs the plan on zeros. No check depends on data, and JAX rewraps a callback's errors."""
    _check_size(request)
    shapes = ((request.shape_of(name, request.shape), dtype) for name, dtype in request.operands)
    interpret(request, [np.zeros(shape, value_dtype(dtype)) for shape, dtype in shapes])


def _check_size(request: NormRequest) -> None:
    # Elements come first, because counting steps times the plan.
    _check_limit(request, "elements", math.prod(request.shape), _MOST_ELEMENTS)
    _check_limit(request, "steps", _steps(request), _MOST_STEPS)


def _steps(request: NormRequest) -> int:
    """Alike tiles take each step together, so it counts once."""
    return sum(
        len(alike) * times
        for program in plan(request, timing(request).strategy).launches
        for cohort, alike in zip(program.cohorts, alike_tiles(program), strict=True)
        for body in cohort.threads.values()
        for _, times in executions(body)
    )


def _check_limit(request: NormRequest, unit: str, size: int, most: int) -> None:
    if size > most:
        raise UnsupportedError(
            f"{request.name} of shape {request.shape} has {size:,} {unit}, and the interpreter "
            f"takes at most {most:,}; interpret a part of the array, or leave interpret=False, "
            "which gives the same bits"
        )
