"""Lets an eager call of a public op skip its checks and its tracing, when it is repeated."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.core._arguments import Arguments

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = (type(None), str, int, float, Device)

with jax.ensure_compile_time_eval():
    _NOT_TRACING = get_opaque_trace_state()


def jitted_if_eager(fn: _Function) -> _Function:
    """Runs it as one jitted function, if it is called outside any trace with plain arguments.

    Inside a trace it is called as it is, since a jit would remember its first caller's source line.
    """

    @functools.partial(jax.jit, static_argnums=1)
    def jitted(arguments: Arguments, default_device: Device) -> Any:
        return arguments.apply(fn)

    @functools.wraps(fn)
    def called(*args: Any, **kwargs: Any) -> Any:
        is_plain = all(map(_is_plain, (*args, *kwargs.values())))
        if not (is_plain and get_opaque_trace_state() == _NOT_TRACING):
            return fn(*args, **kwargs)
        if (
            type(gate := kwargs.get("gate")) is float
        ):  # an operand, which needs no compile of its own
            kwargs["gate"] = np.float32(gate)
        # The environment can name the default, and is no part of a jit's key.
        return jitted(Arguments(args, kwargs), _catalog.device(kwargs.get("device")))

    return cast(_Function, called)


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # a view can be larger than memory
        return value.dtype == np.float32 and value.flags.c_contiguous
    return isinstance(value, (jax.Array, *_OPTIONS))
