"""Computes a norm by running its plan on simulated memory."""

import functools
from collections.abc import Sequence

import numpy as np

from tessella.chips._formats import value_dtype
from tessella.kernels._request import NormRequest
from tessella.planning._plan import plan
from tessella.planning._timing import timing
from tessella.sim._engine import execute_program
from tessella.sim._memory import Storage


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
    shapes = ((request.shape_of(name, request.shape), dtype) for name, dtype in request.operands)
    interpret(request, [np.zeros(shape, value_dtype(dtype)) for shape, dtype in shapes])
