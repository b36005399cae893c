"""Says why a step of a plan cannot be in a port."""

import math

from tessella.chips._formats import BLOCK_FLOATS
from tessella.compiler.plan._ir import Alias, Branch, Free, Host, Launch, Loop, Plan, Step
from tessella.core._ttnn_calls import NoCallError
from tessella.errors import UnsupportedError
from tessella.profiling._sites import scope_of

SEVERAL_CHIPS = "a port is for one chip, and the function has several; port what one chip does"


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
        launch.calls(has_keywords=False)
    except NoCallError as error:
        raise refusal(launch, str(error)) from None
    if launch.op.working_format not in (None, launch.op.results[-1].dtype):
        raise refusal(launch, "it cannot write the data_format asked for; leave that out")
    if launch.op.name == "select":
        _check_select(launch)


def _check_select(launch: Launch) -> None:
    """A `NoCallError` would not do, since the compiler lays out only what has a call."""
    (mask, *values), y = launch.read, launch.outputs[0]
    if "int" in y.dtype:
        raise refusal(
            launch, "its where takes no integers; select among floats, or outside offload"
        )
    are_blocks = all(x.scalar is None and x.format in BLOCK_FLOATS for x in values)
    if are_blocks and math.prod(mask.extent) < math.prod(y.extent):
        raise refusal(
            launch,
            "its where is wrong for two block floats and a broadcast mask; pass the mask in the "
            "result's shape, or use bfloat16 activations",
        )


def refusal(step: Step, why: str) -> UnsupportedError:
    name = type(step).__name__.lower()
    if isinstance(step, Launch | Alias | Host):
        name = step.meaning.name
    scope = "/".join(scope_of(step.site)) if step.site else ""
    return UnsupportedError(f"ttnn has no call for the {name}{scope and f' in {scope!r}'}: {why}")
