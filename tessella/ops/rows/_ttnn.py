"""The call of a generated kernel, which a port defines in its `kernels.py`."""

from typing import Any

from tessella.core import _ttnn_calls as calls
from tessella.core._ttnn_calls import Call, CallRequest, NoCallError, Shape, any_rows
from tessella.core.programs._layout import Operand
from tessella.core.rows._job import Job
from tessella.numerics._expression import Extent
from tessella.ops.rows._op import RowOp


def generated_call(request: CallRequest[Any]) -> Call:
    op: RowOp = request.op
    if reason := op.why_not_generated():
        raise NoCallError(reason)
    if op.tiles:
        raise NoCallError("ttnn has nothing like a TileShardedArray; pass its array")
    if others := {dtype for _, dtype in op.inputs + op.outputs} - {*op.device.dtypes, "int32"}:
        raise NoCallError(
            f"the chip has no {min(others)}; use bfloat16, or one of its block floats"
        )
    job = op.job()
    shapes = [
        any_rows(shape[-1]) if op.takes_any_matrices and array.extent == Extent.FULL else shape
        for array, shape in ((array, shape_in(job, array)) for array in job.live)
    ]
    given = zip(request.operands, shapes, op.roles, strict=False)
    operands = [calls.Operand(place, shape, name=role) for place, shape, role in given]
    results = tuple(map(calls.Result, shapes[len(operands) :]))
    return Call(op.name, operands, results=results, generated=op)


def shape_in(job: Job, array: Operand) -> Shape:
    """Returns a shape in which ttnn's pages are the kernel's."""
    paged = job.layout.tensor(array)
    return paged.groups, 1, paged.rows, paged.width
