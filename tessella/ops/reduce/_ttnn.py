"""The ttnn calls of a reduction. As in its recipe, the last axis is a launch of its own."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tessella.core._meaning import Ordinary
from tessella.core._ttnn_calls import (
    Argument,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    Shape,
    any_rows,
    number_text,
    ttnn_call,
)
from tessella.ops.reduce._op import Reduce

_FUNCTIONS = {"sum": "sum", "max": "max", "min": "min", "or": "max", "and": "min"}
_OF_INTEGERS = '''def reduce_integers(function, x, axis, **options):
    """An older ttnn reduces only floats, which is exact for terms of at most 2,048."""
    if not harness.has_older_ttnn():
        return function(x, axis, **options)
    return ttnn.typecast(function(ttnn.typecast(x, ttnn.float32), axis, **options), ttnn.int32)
'''


@ttnn_call(Reduce.kind)
def _call(request: CallRequest[Reduce]) -> Call:
    meaning, op, x = request.meaning.core, request.op, request.inputs[0]
    if not isinstance(meaning, Ordinary):
        raise NoCallError("write it as a sum, a maximum or a minimum")
    by = _FUNCTIONS.get(meaning.params.get("by", "sum"))
    is_product, has_integers = len(op.operands) == 2, "int" in x.dtype
    is_bitwise = meaning.params.get("by") in ("or", "and")
    if by is None or (has_integers and (x.dtype != "int32" or is_product or is_bitwise)):
        raise NoCallError("ttnn has only sums, maxima and minima of floats and int32; use those")

    def reduced(source: Argument, step: _Step, options: Mapping[str, str]) -> Call:
        arguments, results = [source, str(step.axis)], (Result(step.result),)
        if has_integers:
            arguments.insert(0, f"ttnn.{by}")
            return Call("reduce_integers", arguments, options, results, _OF_INTEGERS)
        return Call(f"ttnn.{by}", arguments, options, results)

    shape = (op.result.size, x.size // op.result.size) if is_product else x.shape
    axes = [1] if is_product else sorted(meaning.params["axes"])
    steps = list(_steps(shape, axes))
    source: Argument = Operand(0, steps[0].operand)
    if is_product:
        source = Call("ttnn.multiply", [source, Operand(1, steps[0].operand)])
    options = {"keepdim": "True", "compute_kernel_config": op.compute_config}
    for step in steps[:-1]:
        source = reduced(source, step, options)
    if scale := meaning.params.get("scale"):
        options = options | {"scalar": number_text(scale, "float32")}
    return reduced(source, steps[-1], options | dict(request.keywords()))


class _Step(NamedTuple):
    operand: Shape
    axis: int
    result: Shape


def _steps(shape: Shape, axes: Sequence[int]) -> Iterator[_Step]:
    """Yields a reduction for each run of neighbouring axes, from the last one on."""
    *rows, width = shape or (1,)
    long = ((axis in axes, size) for axis, size in enumerate(rows) if size > 1)
    runs = [
        (is_reduced, math.prod(size for _, size in run))
        for is_reduced, run in itertools.groupby(long, lambda each: each[0])
    ]
    reduced = [place for place, (is_reduced, _) in enumerate(runs) if is_reduced]
    sizes, has_last = [size for _, size in runs], len(shape) - 1 in axes
    if not reduced:
        yield (
            _Step(any_rows(width), 3, any_rows(1)) if has_last else _alone(math.prod(shape), width)
        )
        return
    if len(reduced) == 1 and not has_last:  # what follows that run is more columns
        (place,) = reduced
        outer, columns = math.prod(sizes[:place]), math.prod(sizes[place + 1 :]) * width
        yield _Step((outer, 1, sizes[place], columns), 2, (outer, 1, 1, columns))
        return
    ones = max(3 - len(sizes), 0)
    now = (*[1] * ones, *sizes, width)
    for axis in [*[len(now) - 1] * has_last, *(ones + place for place in reversed(reduced))]:
        after = (*now[:axis], 1, *now[axis + 1 :])
        yield _Step(now, axis, after)
        now = after


def _alone(size: int, width: int) -> _Step:
    """Returns the reduction over an axis of size 1."""
    return _Step((size // width, 1, 1, width), 2, (size // width, 1, 1, width))
