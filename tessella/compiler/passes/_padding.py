"""Zeroes the padding of an array's pages where an earlier kernel can have made it harmful.

Kernels compute on whole pages, so a reciprocal leaves infinities in a padding of zeros. On ttsim,
most kernels ignore whatever is there. `_spoiled` has those that do not.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK, BLOCK_FLOATS
from tessella.compiler.plan._ir import Branch, Control, Launch, Loop, Plan, Step
from tessella.core._meaning import Ordinary
from tessella.core._stored import Array
from tessella.ops.elementwise._op import KEEP_ZERO, Elementwise
from tessella.ops.matmul._op import Matmul
from tessella.ops.transpose._op import Transpose

_WITH_POLES = (
    *("reciprocal", "rsqrt", "log", "log2", "acosh"),
    *("power", "integer_pow", "remainder", "atan2"),
)
"""The functions that may not be finite at zero."""
_PARTIAL = (
    *("sqrt", "log_plus_one", "asin", "acos", "atanh", "erf_inv"),
    *("exp", "exp2", "exponential_minus_one", "sinh", "cosh"),
)
"""Those that are finite at zero, but not at every number."""


class _Holds(enum.IntEnum):
    ZEROS = 0
    NUMBERS = 1
    ANYTHING = 2


class _Padding(NamedTuple):
    """The worst that can be below an array's last row, and beside its last column."""

    rows: _Holds = _Holds.ZEROS
    columns: _Holds = _Holds.ZEROS


_Known = Mapping[Array, _Padding]
_WORST = _Padding(_Holds.ANYTHING, _Holds.ANYTHING)


def with_clean_padding(plan: Plan) -> Plan:
    """Returns the plan in which each launch clears the inputs whose padding could spoil it."""
    known = _paddings(plan)

    def cleaned(step: Step) -> Sequence[Step]:
        if isinstance(step, Launch) and (places := tuple(sorted(set(_spoiled(step, known))))):
            return [dataclasses.replace(step, cleared=places)]
        return [step]

    return plan.with_steps(cleaned)


def _paddings(plan: Plan) -> _Known:
    """The steps' order does not count, since loops and further calls find what these have left."""
    known = collections.defaultdict[Array, _Padding](_Padding)
    steps = [step for body in plan.nested() for step in body.body]
    has_changed = True
    while has_changed:
        has_changed = False
        for x, left in (each for step in steps for each in _left_by(step, known)):
            pairs = zip(known[x.stored], left, _has_padding(x), strict=True)
            worst = _Padding(*(max(old, new) if has else old for old, new, has in pairs))
            has_changed |= worst != known[x.stored]
            known[x.stored] = worst
    return known


def _has_padding(x: Array) -> tuple[bool, bool]:
    if x.is_loaded or not x.stored.is_tiled:
        return False, False
    rows, width = _sizes(x)
    return bool(rows % PAGE), bool(width % PAGE)


def _sizes(x: Array) -> tuple[int, int]:
    """Returns the rows and the columns of each matrix that is stored."""
    shape = x.stored.matrix or x.stored.extent
    return x.stored.matrix_rows or math.prod(shape[:-1]), math.prod(shape[-1:])


def _left_by(step: Step, known: _Known) -> Iterator[tuple[Array, _Padding]]:
    """Yields each array whose padding the step writes, with what it can leave there."""
    if isinstance(step, Launch):
        yield from ((y, _of_results(step, known)) for y in step.outputs)
        meaning = step.meaning.core
        compares = isinstance(meaning, Ordinary) and meaning.params.get("by", "sum") != "sum"
        if step.op.kind == "reduce" and compares:  # ttnn fills its operand with an infinity
            yield step.inputs[0], _WORST
    elif isinstance(step, Control):
        pairs: list[tuple[Array, Array]] = []
        for body in step.bodies[-1:] if isinstance(step, Loop) else step.bodies:
            pairs += zip(body.results, step.outputs, strict=False)
            if not isinstance(step, Branch):
                pairs += zip(step.inputs, body.arguments, strict=False)
        if isinstance(step, Loop):
            for carried in (step.outputs, *(body.arguments for body in step.bodies)):
                pairs += zip(step.inputs, carried, strict=False)
                pairs += zip(step.bodies[1].results, carried, strict=False)
        yield from ((y, known[x.stored]) for x, y in pairs)


def _of_results(launch: Launch, known: _Known) -> _Padding:
    op, given = launch.op, [known[x.stored] for x in launch.inputs]
    rows, columns = (max((each[axis] for each in given), default=_Holds.ZEROS) for axis in (0, 1))
    if isinstance(op, Elementwise):
        return _Padding(*(_of_elements(launch, op, known, axis) for axis in (0, 1)))
    if isinstance(op, Matmul) and len(launch.read) > 1:
        a, b, *bias = (known[x.stored] for x in launch.read)
        least = _Holds.ZEROS if op.activation in (None, *KEEP_ZERO) else _Holds.NUMBERS
        rows = max(a.rows, _Holds.NUMBERS if bias else least)
        return _Padding(rows, max(least, *(each.columns for each in (b, *bias))))
    if isinstance(op, Transpose):
        keeps_last = op.permutation[-1] == len(op.permutation) - 1
        return _Padding(rows, columns) if keeps_last else _Padding(columns, rows)
    if op.kind == "reshard" or op.name in ("copy", "tilize", "concat"):
        return _Padding(rows, columns)
    if op.kind == "softmax":
        return _Padding(max(rows, _Holds.NUMBERS), _Holds.ZEROS)
    if op.kind == "mask":
        return _Padding(_Holds.NUMBERS, _Holds.NUMBERS)
    if op.kind == "row_kernel" or not getattr(op, "eps", 1):
        return _WORST
    worst = max(rows, columns, _Holds.NUMBERS)
    return _Padding(worst, worst)


def _of_elements(launch: Launch, op: Elementwise, known: _Known, axis: int) -> _Holds:
    """Returns what an elementwise kernel leaves in the padding of one axis."""

    def read(x: Array) -> _Holds:
        if x.scalar is not None:
            return _Holds.NUMBERS if math.isfinite(x.scalar) else _Holds.ANYTHING
        return _Holds.NUMBERS if _is_spread(x, launch, axis) else known[x.stored][axis]

    meaning, given = launch.meaning.core, list(map(read, launch.inputs)) or [_Holds.NUMBERS]
    name = meaning.name if isinstance(meaning, Ordinary) else op.name
    if op.clears_padding:
        return _Holds.ZEROS
    divides = name == "div" and not _is_spread(launch.inputs[-1], launch, axis)
    if divides or name in _WITH_POLES or (name in _PARTIAL and any(given)):
        return _Holds.ANYTHING
    if _Holds.ANYTHING in given:
        return _Holds.ANYTHING
    is_zero = not all(given) if name == "mul" else not any(given)
    keeps_zero = name in (*KEEP_ZERO, "add", "sub", "square")
    keeps_zero &= op.activation in (None, *KEEP_ZERO)
    return _Holds.ZEROS if is_zero and keeps_zero else _Holds.NUMBERS


def _is_spread(x: Array, launch: Launch, axis: int) -> bool:
    """Returns whether the kernel broadcasts x along that axis, and so reads no padding there."""
    return x.scalar is not None or _sizes(x)[axis] == 1 < _sizes(launch.outputs[0])[axis]


def _spoiled(launch: Launch, known: _Known) -> Iterator[int]:
    """Yields the places of the inputs whose padding can change the launch's results."""
    op, places = launch.op, launch.operands
    if op.is_empty or getattr(op, "is_backward", False) or not places:
        return
    given = {place: known[launch.inputs[place].stored] for place in places}
    if op.kind in ("softmax", "mask"):  # the -inf that hides the padding does not outweigh +inf
        own = places if op.kind == "mask" else places[:1]
        yield from (place for place in own if given[place].columns == _Holds.ANYTHING)
    elif op.kind == "attention" and given[places[1]].rows == _Holds.ANYTHING:
        yield places[1]
    elif isinstance(op, Matmul) and len(places) > 1:  # a rotation brings its own matrix
        a, b = places[:2]
        is_cleared_by_ttnn = launch.inputs[a].format not in BLOCK_FLOATS
        if given[a].columns and given[b].rows and not is_cleared_by_ttnn:
            yield b
        places = places[1:]
    if isinstance(op, Matmul) or (isinstance(op, Elementwise) and not op.clears_padding):
        y = launch.outputs[0]
        if y.format in BLOCK_FLOATS and _sizes(y)[1] % BLOCK:  # it shares the last block's exponent
            wide = (place for place in places if launch.inputs[place].format not in BLOCK_FLOATS)
            read = (place for place in wide if not _is_spread(launch.inputs[place], launch, 1))
            yield from (place for place in read if given[place].columns)
