"""Asking whether a norm can run, without running it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tessella.errors import PlacementError, TileMemoryError, UnsupportedError, _ArgumentError
from tessella.ops._counted_calls import Arguments
from tessella.ops._norm_binding import OPERANDS
from tessella.ops._norms import layer_norm


class Support(NamedTuple):
    """True if the call would work. Otherwise `reason` says why not, and what to do."""

    ok: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok


def supported(
    x: Any,
    *operands: Any,
    strategy: str = "auto",
    op: Callable[..., Any] = layer_norm,
    **options: Any,
) -> Support:
    """Whether `op(x, *operands, strategy=strategy, **options)` applies and fits on the chip.

    Nothing is allocated or simulated, and `jax.ShapeDtypeStruct`s will do. It answers for the
    forward kernel; a backward one needs more memory.

    Returns:
        (ok, reason), which is true if `ok` is.

    Raises:
        ValueError: an argument is wrong on any chip, such as an unknown strategy.
    """
    if not callable(op):
        raise _ArgumentError(f"op={op!r} is not a function; pass one such as tessella.rms_norm")
    named = {name: options.pop(name) for name in OPERANDS if name in options}
    call = functools.partial(op, strategy=strategy, **options)
    try:
        jax.eval_shape(lambda traced: traced.apply(call), Arguments((x, *operands), named))
    except (PlacementError, TileMemoryError, UnsupportedError) as error:
        return Support(False, str(error))
    return Support(True, "")
