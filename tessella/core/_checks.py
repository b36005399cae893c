"""Shows a kernel's results to `checkify`, which has no public way to give a primitive a rule.

It checks every multiply, even an unused one. So while it traces a function, each result is squared.
Only Python's stack shows that it is tracing, and that is read only if the program has imported it.
"""

import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive, jaxpr_as_fun

from tessella._jax_versions import is_checkify_effect
from tessella.core._module_scopes import UNSHOWN

_CHECKIFY = "jax.experimental.checkify"


class CheckedPrimitive(Primitive):
    """A primitive whose results `checkify` sees, unless its `op` only hands its operands on."""

    def bind(self, *operands: Any, **params: Any) -> Any:
        bind: Callable[..., Any] = super().bind
        if params["op"].hands_on or not is_being_checked():
            return bind(*operands, **params)
        caller = sys._getframe(1)
        if caller.f_code.co_filename == _checkify_file():  # a replay, which checks nothing new
            _warn_if_missed(self.name, caller)
            return bind(*operands, **params)
        with jax.named_scope(UNSHOWN):
            results = bind(*operands, **params)
        for each in results:
            if jnp.issubdtype(each.dtype, jnp.floating) and each.dtype.itemsize > 1:
                jax.lax.mul(each, each)
        return results


def _checkify_file() -> str | None:
    # Another thread may be halfway through importing the module.
    checkify = getattr(sys.modules.get(_CHECKIFY), "checkify", None)
    return str(checkify.__code__.co_filename) if checkify else None


def is_being_checked() -> bool:
    if (file := _checkify_file()) is None:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != file:
        frame = frame.f_back
    return frame is not None


def _warn_if_missed(name: str, replay: FrameType) -> None:
    enabled = replay.f_locals.get("enabled_errors", frozenset())
    seeks_nans = sys.modules[_CHECKIFY].nan_checks <= enabled
    if seeks_nans and UNSHOWN not in str(source_info_util.current_name_stack()):
        warnings.warn(
            f"checkify cannot check {name} for NaN, since it is in an offloaded loop or a jit "
            "had traced it earlier; for a jit, call jax.clear_caches() first",
            stacklevel=1,
        )


def show_as_written(fn: Callable[[Any], Any], arguments: Any) -> None:
    """Runs an offloaded function's own ops, unused, since kernels hide indices and divisors."""
    closed = jax.make_jaxpr(fn)(arguments)
    if all(map(is_checkify_effect, closed.effects)):
        jaxpr_as_fun(closed)(*jax.tree.leaves(arguments))
    else:
        warnings.warn(
            "checkify may miss an index or a divisor in an offloaded function that has side "
            "effects; check it without offload",
            stacklevel=1,
        )
