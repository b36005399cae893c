"""Says why a step of a plan cannot be in a port."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from tessella.compiler.plan._ir import Alias, Branch, Free, Host, Launch, Loop, Plan, Step
from tessella.core._ttnn_calls import NoCallError
from tessella.errors import UnsupportedError
from tessella.porting import harness
from tessella.porting.kernels._file import check_kernel
from tessella.profiling._sites import scope_of

SEVERAL_CHIPS = "a port is for one chip, and the function has several; port what one chip does"
_CHOOSE_ELEMENTS = ("copy", "select", "maximum", "minimum", "clamp")


def check_portable(plan: Plan) -> None:
    """Raises for a step that a port cannot have, before any value is worked out."""
    for step in (step for body in plan.nested() for step in body.body):
        if isinstance(step, Launch) and step.kernels:
            _check_launch(step)
        elif isinstance(step, Host) and step.lacks_kernel:
            raise refusal(step, "write it with other ops, or call it outside offload")
        elif isinstance(step, Loop) and step.trips is None:
            raise refusal(step, "data decides its trips; give it a fixed length, as scan does")
        elif not isinstance(step, Launch | Alias | Host | Free | Loop | Branch):
            raise UnsupportedError(SEVERAL_CHIPS)


def _check_launch(launch: Launch) -> None:
    if launch.op.joins_chips or launch.op.kind == "collective":
        raise UnsupportedError(SEVERAL_CHIPS)
    try:
        for call in launch.calls(has_keywords=False):
            if call.generated:
                check_kernel(call.generated)
    except NoCallError as error:
        raise refusal(launch, str(error)) from None
    if launch.op.working_format not in (None, launch.op.results[-1].dtype):
        raise refusal(launch, "it cannot write the data_format asked for; leave that out")
    if launch.op.name == "select" and launch.outputs[0].dtype == "uint32":
        raise refusal(launch, "its where is wrong for uint32; select in int32")
    if launch.op.name == "concat" and sum(x.size > 0 for x in launch.inputs) == 1:
        # ttnn would give back the operand itself, which the port then frees.
        raise refusal(launch, "all its operands but one are empty; use that one as it is")
    if launch.op.kind != "copy":
        check_width(launch)


def check_width(step: Launch | Alias | Host) -> None:
    """Raises if a result must wrap or round to a dtype that a port holds in a wider one."""
    name = step.meaning.name
    for y in step.outputs:
        dtype, given = jnp.dtype(y.dtype), [x.dtype for x in step.inputs]
        if "int" in y.dtype and dtype.itemsize < 4:
            fits = name == "cast" and all(np.can_cast(jnp.dtype(x), dtype) for x in given)
            is_kept, wider = fits or name in _CHOOSE_ELEMENTS, "int32"
        else:
            is_kept, wider = "float" not in y.dtype or dtype.itemsize > 1, "bfloat16"
            is_kept |= name in _CHOOSE_ELEMENTS
        if not is_kept:
            raise refusal(
                step,
                f"a port holds {y.dtype} in a wider format, which does not wrap or round as that "
                f"does; compute in {wider}, and cast outside offload",
            )


def check_indices(launch: Launch, indices: Any, *, wraps: bool) -> None:
    """Raises unless ttnn's lookup finds the rows that JAX does.

    Args:
        wraps: whether the host counts the negative indices from the end.
    """
    rows = launch.inputs[0].shape[0]
    try:
        harness.indices(np.asarray(indices), rows, wraps=wraps)
    except IndexError as error:
        why = f"ttnn would read outside with {error}; keep them from 0 to {rows - 1}"
        raise refusal(launch, why) from None


def refusal(step: Step, why: str) -> UnsupportedError:
    name = type(step).__name__.lower()
    if isinstance(step, Launch | Alias | Host):
        name = step.meaning.name
    scope = "/".join(scope_of(step.site)) if step.site else ""
    return UnsupportedError(f"ttnn has no call for the {name}{scope and f' in {scope!r}'}: {why}")
