"""Running an op's timed program on data: what it takes, and the way there from JAX."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tessella.chips._description import PAGE
from tessella.core._op import Op
from tessella.core._timing import programs_of, timing
from tessella.errors import UnsupportedError
from tessella.sim._program import executions
from tessella.sim._shortcuts import alike_tiles

_MOST = {"elements": 2**28, "products": 2**30, "steps": 2_000_000}


def check_size(op: Op, size: int, unit: str = "elements") -> None:
    # The size comes first, because counting steps times the plan.
    _check_limit(op, unit, size)
    _check_limit(op, "steps", _steps(op))


def _steps(op: Op) -> int:
    """Alike tiles take each step together, so it counts once."""
    return sum(
        len(alike) * times
        for program in programs_of(timing(op).op).launches
        for cohort, alike in zip(program.cohorts, alike_tiles(program), strict=True)
        for body in cohort.threads.values()
        for _, times in executions(body)
    )


def _check_limit(op: Op, unit: str, size: int) -> None:
    if size > _MOST[unit]:
        raise UnsupportedError(
            f"{op.name} of shape {op.shape} has {size:,} {unit}, and the interpreter "
            f"takes at most {_MOST[unit]:,}; interpret a part of the array, or leave "
            "interpret=False, which gives the same bits"
        )


def called_back(run: Callable[..., np.ndarray], shape: tuple[int, ...], *xs: Any) -> jax.Array:
    """Of float32. Under `vmap`, each member has a launch of its own."""

    def quietly(*arrays: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            return run(*map(np.asarray, arrays))

    result = jax.ShapeDtypeStruct(shape, np.float32)
    made: jax.Array = jax.pure_callback(quietly, result, *xs, vmap_method="sequential")
    return made


def paged(x: np.ndarray, *size: int) -> np.ndarray:
    """[..., bands, columns, PAGE, PAGE], with zeros up to that size of the leading axes."""
    *batch, bands, columns = size
    whole = np.zeros((*batch, bands * PAGE, columns * PAGE), np.float32)
    whole[tuple(map(slice, x.shape))] = x
    return whole.reshape(*batch, bands, PAGE, columns, PAGE).swapaxes(-2, -3)


def unpaged(pages: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    *batch, bands, _, _, _ = pages.shape
    return pages.swapaxes(-2, -3).reshape(*batch, bands * PAGE, -1)[tuple(map(slice, shape))]
