"""Lets an eager call of a public op skip its checks and its tracing, when it is repeated."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from tessella.chips import _catalog
from tessella.chips._description import Device
from tessella.core._arguments import Arguments

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = frozenset((type(None), str, bool, int, float, Device))

with jax.ensure_compile_time_eval():
    _NOT_TRACING = get_opaque_trace_state()


def jitted_if_eager(fn: _Function) -> _Function:
    """Runs it as one jitted function, if it is called outside any trace with plain arguments.

    Inside a trace it is called as it is, since a jit would remember its first caller's source line.
    """
    parameters = inspect.signature(fn).parameters.values()
    operand_names = {"gate", "mask", *(p.name for p in parameters if p.kind != p.KEYWORD_ONLY)}

    @functools.partial(jax.jit, static_argnums=1)
    def jitted(arguments: Arguments, device: Device) -> Any:
        """The environment can name the device, and is no part of a jit's key."""
        return arguments.apply(fn)

    @functools.wraps(fn)
    def called(*args: Any, **kwargs: Any) -> Any:
        operands = *args, *(x for name, x in kwargs.items() if name in operand_names)
        options = (value for name, value in kwargs.items() if name not in operand_names)
        is_plain = all(map(_is_plain, operands)) and _OPTIONS.issuperset(map(type, options))
        if not (is_plain and get_opaque_trace_state() == _NOT_TRACING):
            return fn(*args, **kwargs)
        if type(kwargs.get("gate")) is float:  # so that each value is not compiled anew
            kwargs["gate"] = np.float32(kwargs["gate"])
        results = jitted(Arguments(args, kwargs), _catalog.device(kwargs.get("device")))
        # A jit reads a NumPy array in place, and the caller may write to it next.
        is_borrowed = any(isinstance(x, np.ndarray) for x in operands)
        return jax.block_until_ready(results) if is_borrowed else results

    return cast(_Function, called)


def _is_plain(operand: Any) -> bool:
    if isinstance(operand, np.ndarray):  # a view can be larger than memory
        return operand.dtype == np.float32 and operand.flags.c_contiguous
    return isinstance(operand, jax.Array) or type(operand) in (type(None), float)
