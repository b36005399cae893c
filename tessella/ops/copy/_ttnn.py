"""The ttnn calls that only move elements.

What keeps every page whole works on pages. Anything else works on row-major arrays, which the
compiler then provides. ttnn would do the same itself, but its versions differ in the format that
they leave a block float in.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tessella.chips._description import PAGE
from tessella.chips._formats import BLOCK
from tessella.core._meaning import Ordinary, Stored
from tessella.core._ttnn_calls import (
    Argument,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    Shape,
    any_rows,
    merged_axes,
    number_text,
    ttnn_call,
)
from tessella.core._ttnn_text import dtype_text
from tessella.ops.copy._op import Copy

_Params = Mapping[str, Any]
_SLICE_COLUMNS = '''
def slice_columns(x, start, stop, **options):
    """Returns x[..., start:stop]."""
    *rows, _ = x.shape
    return ttnn.slice(x, [0] * len(rows) + [start], [*rows, stop], **options)
'''


@ttnn_call(Copy.kind)
def _call(request: CallRequest[Copy]) -> Call:
    meaning, op = request.meaning.core, request.op
    if op.name in ("tilize", "untilize"):
        return _relayout(request)
    if isinstance(meaning, Stored) and op.name != "prefetch":
        return _reshape(request, {}) if op.name == "reshape" else _copy(request, {})
    if not isinstance(meaning, Ordinary) or meaning.name not in _BY_NAME or op.in_place:
        raise NoCallError("write it with static slices and concatenations, or leave it out")
    return _BY_NAME[meaning.name](request, meaning.params)


def _relayout(request: CallRequest[Copy]) -> Call:
    """Its op has the shape of the tiled array."""
    tilizes, shape = request.op.name == "tilize", request.op.result.shape
    formats = {"dtype": dtype_text(request.op.result.dtype)} if tilizes else {}
    return Call(
        "ttnn.to_layout",
        [Operand(0, shape, not tilizes), f"ttnn.{'TILE' if tilizes else 'ROW_MAJOR'}_LAYOUT"],
        formats | dict(request.keywords()),
        (Result(shape, tilizes),),
    )


def _copy(request: CallRequest[Copy], _: _Params) -> Call:
    x, (y,) = request.inputs[0], request.outputs
    if math.prod(x.extent) == math.prod(y.extent) or x.is_weight or x.is_constant:
        homes = {x.stored.home, y.stored.home}
        reshards = len(homes) > 1 and any(home and home.shard for home in homes)  # clone cannot
        function = "ttnn.to_memory_config" if reshards else "ttnn.clone"
        return Call(function, [Operand(0)], request.keywords())
    narrow, whole = merged_axes([x.extent, x.shape])
    repeats = tuple(size // own for own, size in zip(narrow, whole, strict=True))
    keeps_blocks = narrow[-1] == whole[-1] and (x.shape == y.shape or not whole[-1] % BLOCK)
    return Call(
        "ttnn.repeat",
        [Operand(0, narrow, is_tiled=False), str(repeats)],
        results=(Result(whole, is_tiled=False, keeps_blocks=keeps_blocks),),
    )


def _reshape(request: CallRequest[Copy], _: _Params) -> Call:
    (x,), y = request.op.operands, request.op.result
    before, after = ((1, 1, *each.shape)[-1] for each in (x, y))
    shape = 1, 1, y.size // after, after
    if before == after:  # ttnn would give a view
        return Call(
            "ttnn.clone",
            [Operand(0, any_rows(after))],
            request.keywords(),
            (Result(any_rows(after)),),
        )
    return Call(
        "ttnn.reshape",
        [Operand(0, (1, 1, y.size // before, before), is_tiled=False), str(shape)],
        results=(
            Result(shape, is_tiled=False, keeps_blocks=not (before % BLOCK or after % BLOCK)),
        ),
    )


def _slice(request: CallRequest[Copy], params: _Params) -> Call:
    shape = request.inputs[0].shape
    cuts = list(map(range, params["start_indices"], params["limit_indices"], params["strides"]))
    shape, cuts = _with_whole_axes_merged(shape, cuts)
    *leading, rows, columns = cuts

    def keeps(unit: int) -> bool:
        is_aligned = columns.stop == shape[-1] or not columns.stop % unit
        return columns.step == 1 and not columns.start % unit and is_aligned

    is_tiled = keeps(PAGE) and not rows.start % PAGE and all(cut.step == 1 for cut in cuts)
    if is_tiled and list(map(len, (*leading, rows))) == list(shape[:-1]):
        arguments: list[Argument] = [
            Operand(0, any_rows(shape[-1])),
            str(columns.start),
            str(columns.stop),
        ]
        made = (Result(any_rows(len(columns))),)
        return Call("slice_columns", arguments, request.keywords(), made, _SLICE_COLUMNS)
    bounds = [str([getattr(cut, name) for cut in cuts]) for name in ("start", "stop", "step")]
    return Call(
        "ttnn.slice",
        [Operand(0, shape, is_tiled), *bounds],
        request.keywords(),
        (Result(tuple(map(len, cuts)), is_tiled, keeps_blocks=keeps(BLOCK)),),
    )


def _with_whole_axes_merged(shape: Shape, cuts: Sequence[range]) -> tuple[Shape, list[range]]:
    """Returns the slice with each whole axis as part of the one before it, but for the last."""
    sizes, merged = [1], [range(1)]
    for size, cut in zip(shape[:-1], cuts[:-1], strict=True):
        last = merged[-1]
        if len(cut) == size and (last.step == 1 or len(last) == 1):
            sizes[-1] *= size
            merged[-1] = range(last.start * size, (last.start + len(last)) * size)
        else:
            sizes, merged = [*sizes, size], [*merged, cut]
    ones = max(3 - len(sizes), 0)
    return (*[1] * ones, *sizes, shape[-1]), [*[range(1)] * ones, *merged, cuts[-1]]


def _dynamic_slice(request: CallRequest[Copy], _: _Params) -> Call:
    (x, *given), (y,) = request.inputs, request.outputs
    if any(each.scalar is None for each in given):
        raise NoCallError("its position is known only at run time; slice at a fixed one")
    ranges = zip(given, x.shape, y.shape, strict=True)
    starts = [min(max(int(at.scalar or 0), 0), whole - size) for at, whole, size in ranges]
    limits = [start + size for start, size in zip(starts, y.shape, strict=True)]
    strides = [1] * len(starts)
    return _slice(request, {"start_indices": starts, "limit_indices": limits, "strides": strides})


def _concatenate(request: CallRequest[Copy], params: _Params) -> Call:
    axis, arrays = params["dimension"], (*request.inputs, *request.outputs)
    is_last = axis == len(arrays[0].shape) - 1
    shapes: list[Shape]
    if is_last:
        shapes = [(1, 1, math.prod(x.shape[:-1]), x.shape[-1]) for x in arrays]
    else:
        batch = math.prod(arrays[0].shape[:axis])
        shapes = [(batch, 1, math.prod(x.shape[axis:-1]), x.shape[-1]) for x in arrays]
    lengths = [shape[3 if is_last else 2] for shape in shapes]
    is_tiled = not any(length % PAGE for length in lengths)
    if is_tiled and is_last:
        shapes = list(map(any_rows, lengths))
    parts = [
        Operand(place, shape, is_tiled, "part")
        for place, shape in enumerate(shapes[:-1])
        if lengths[place]
    ]
    keeps_blocks = not (is_last and any(length % BLOCK for length in lengths[:-2]))
    return Call(
        "ttnn.concat",
        [parts, "3" if is_last else "2"],
        request.keywords(),
        (Result(shapes[-1], is_tiled, keeps_blocks=keeps_blocks),),
    )


def _pad(request: CallRequest[Copy], params: _Params) -> Call:
    (x, fill), config = request.inputs, params["padding_config"]
    if fill.scalar is None or any(min(low, high) < 0 or gap for low, high, gap in config):
        raise NoCallError("ttnn only adds a fixed number around an array; pad in that way")
    sides = [(low, high) for low, high, _ in config]
    plain = next((axis for axis, each in enumerate(sides[:-1]) if any(each)), len(sides) - 1)
    if len(sides) - plain > 4:
        raise NoCallError("ttnn pads only the last four axes; reshape the array first")
    shape = (1, 1, 1, math.prod(x.shape[:plain]), *x.shape[plain:])[-4:]
    if math.prod(shape) != x.size:
        raise NoCallError("ttnn pads arrays of at most four axes; reshape the array first")
    sides = [*[(0, 0)] * 4, *sides[plain:]][-4:]
    padded = tuple(size + sum(each) for size, each in zip(shape, sides, strict=True))
    keeps_blocks = not fill.scalar and not sides[-1][0] % BLOCK
    return Call(
        "ttnn.pad",
        [Operand(0, shape, is_tiled=False), str(sides), number_text(fill.scalar, fill.dtype)],
        request.keywords(),
        (Result(padded, is_tiled=False, keeps_blocks=keeps_blocks),),
    )


_BY_NAME: dict[str, Callable[[CallRequest[Copy], _Params], Call]] = {
    "copy": _copy,
    "reshape": lambda request, _: (_reshape if request.op.name == "reshape" else _copy)(request, _),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "concatenate": _concatenate,
    "pad": _pad,
}
