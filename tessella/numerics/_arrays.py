"""Padding and looping, alike in NumPy and in XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from tessella.numerics._alu import Alu, Values


def padded(alu: Alu, x: Values, axis: int, multiple: int, fill: float = 0) -> Values:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return alu.xp.pad(x, widths, constant_values=np.float32(fill)) if widths[axis][1] else x


def folded(alu: Alu, step: Callable[..., Any], state: Any, sequences: Sequence[Values]) -> Any:
    """`step` takes the state, and an item from the first axis of each sequence."""
    if alu.xp is not np and len(sequences[0]) > 1:
        return lax.scan(lambda held, items: (step(held, *items), None), state, tuple(sequences))[0]
    for index in range(len(sequences[0])):
        state = step(state, *(each[index] for each in sequences))
    return state
