"""The choice between native code and XLA's."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.interpreters import mlir

from tessella._jax_versions import is_for_export, is_jitted
from tessella.core import _meshes
from tessella.core._arguments import checked_choice
from tessella.errors import UnsupportedError
from tessella.numerics.native._library import why_unavailable

_VARIABLE, _BACKENDS = "TESSELLA_CPU_BACKEND", ("auto", "native", "xla")
_chosen = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def cpu_backend(name: str) -> Iterator[None]:
    """Within the block, kernels for a CPU are compiled by "native" or "xla". The bits are the same.

    "auto" takes native code where it can run. Outside any block, `$TESSELLA_CPU_BACKEND` decides.
    """
    backend = _checked(name, "cpu_backend")
    if is_jitted():
        raise UnsupportedError(
            f"cpu_backend({name!r}) is inside a jitted function, which is compiled only after the "
            "block has ended; put the block around the outermost call, or around its .lower()"
        )
    with _chosen(backend):
        yield


def calls_native(ctx: mlir.LoweringRuleContext) -> bool:
    """An exported program outlives this process, and XLA cannot cut a native call over devices."""
    avals: Any = ctx.avals_in
    may_call = is_on_cpu(ctx) and not is_for_export(ctx) and _meshes.sees_whole_arrays(ctx)
    return may_call and not any(_meshes.is_symbolic(a.shape) for a in avals) and wants_native()


def is_on_cpu(ctx: mlir.LoweringRuleContext) -> bool:
    return tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)


def wants_native() -> bool:
    name = _chosen.value or _checked(os.environ.get(_VARIABLE) or "auto", f"${_VARIABLE}")
    return name != "xla" and not why_unavailable()


def _checked(name: object, what: str) -> str:
    key = checked_choice(what, name.strip() if isinstance(name, str) else name, _BACKENDS)
    if key == "native" and (reason := why_unavailable()):
        raise UnsupportedError(f"{what} is 'native', but {reason}. 'auto' would fall back to XLA")
    return key
