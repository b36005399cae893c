"""The ttnn calls of a rotary embedding.

Tables that are made of weights and constants are loaded as ttnn wants them. Any others are passed
as they are if they have that form, and otherwise two matmuls pick the cosines and sines from them.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._description import PAGE, whole_pages
from tessella.core._timing import timing
from tessella.core._ttnn_calls import (
    IN_DRAM,
    Argument,
    Call,
    CallRequest,
    Loaded,
    NoCallError,
    Operand,
    Result,
    Shape,
    merged_axes,
    ttnn_call,
)
from tessella.core.exact._chip import on_host
from tessella.ops.elementwise._ttnn import MULTIPLY_FAST
from tessella.ops.rope._op import Rope
from tessella.ops.rope._tables import TableLayout, layout_of, regrouping, turning
from tessella.ops.rope._values import ttnns_tables

_NAMES = ("cosines", "sines")
_BASE = 64
"""A column's number is found out in two digits, each of which bfloat8_b holds."""
_ROTATE_HALVES = '''
def rotate_halves(x, cosines, sines, **options):
    """ttnn counts the padding of this kernel's result as tokens, so a view hides it again."""
    y = ttnn.experimental.rotary_embedding(x, cosines, sines, **options)
    return ttnn.reshape(y, x.shape, x.padded_shape)
'''


@ttnn_call(Rope.kind)
def _call(request: CallRequest[Rope]) -> Call:
    op, width = request.op, request.op.shape[-1]
    if not op.is_ttnns:
        raise NoCallError("write the rotation with ordinary ops, inside the offloaded function")
    layout = layout_of(request.meaning, request.inputs[0].shape, width, op.device)
    if op.broadcasts:
        shape, tables_shape = merged_axes([(*layout.leading, width), (*layout.varying, width)])
    else:
        shape = math.prod(layout.leading) // layout.tokens, 1, layout.tokens, width
        tables_shape = 1, 1, layout.tokens, width
    tables, results = _tables(request, layout, tables_shape), (Result(shape),)
    x: Argument = Operand(0, shape)
    if op.regroups:
        matrix = Loaded("regrouping", lambda: regrouping(width, op.pairs_neighbours))
        x = _selected(request, x, shape, matrix, op.dtype)
    keywords = request.keywords()
    if op.kernel == "halves" and layout.tokens % PAGE:
        return Call("rotate_halves", [x, *tables], keywords, results, _ROTATE_HALVES)
    if op.kernel == "halves":
        return Call("ttnn.experimental.rotary_embedding", [x, *tables], keywords, results)
    if op.kernel == "matrix":
        matrix = Loaded("turning", lambda: turning(PAGE, op.pairs_neighbours)[None, None])
        return Call(
            "ttnn.experimental.rotary_embedding_llama", [x, *tables, matrix], keywords, results
        )
    matrix = Loaded("turning", lambda: turning(width, op.pairs_neighbours))
    factors = zip((x, _selected(request, x, shape, matrix, op.dtype)), tables, strict=True)
    terms = [
        Call("ttnn.multiply", each, IN_DRAM)
        if op.table_format == "float32"
        else Call("multiply_fast", each, IN_DRAM, definition=MULTIPLY_FAST)
        for each in factors
    ]
    return Call("ttnn.add", terms, keywords, results)


def _selected(
    request: CallRequest[Rope], x: Argument, shape: Shape, matrix: Loaded, dtype: str
) -> Call:
    rows = math.prod(shape[:-2]) * whole_pages(shape[-2])
    keywords: Mapping[str, str] = {}
    if request.keywords():  # the compiler needs none, and this simulates
        keywords = timing(request.op.selecting(rows, shape[-1], dtype)).op.config()
    return Call("ttnn.matmul", [x, matrix], keywords)


def _tables(request: CallRequest[Rope], layout: TableLayout, shape: Shape) -> Sequence[Argument]:
    op, given = request.op, request.inputs[1:]
    places, name = tuple(range(1, len(request.inputs))), op.table_format
    if all(x.is_loaded for x in given):
        makers = (functools.partial(_loaded_table, request, layout, which) for which in (0, 1))
        return [Loaded(*each, places, name) for each in zip(_NAMES, makers, strict=True)]
    if layout.whole_tables:
        pairs = zip(layout.whole_tables, _NAMES, strict=True)
        return [Operand(place, shape, name=own, dtype=name) for place, own in pairs]
    rows = math.prod(shape[:-1])
    if not layout.is_regular or any("float" not in x.dtype or x.size % rows for x in given):
        raise NoCallError(
            "its tables are made for each call, in a form that ttnn lacks; write it as "
            "x * cos + rotate_half(x) * sin, or make the tables of weights and constants alone"
        )
    widths = [x.size // rows for x in given]
    parts = [
        Operand(place, (*shape[:-1], own), name="table", dtype=name)
        for place, own in zip(places, widths, strict=True)
    ]
    joined = Call("ttnn.concat", [parts, "-1"], IN_DRAM) if len(parts) > 1 else parts[0]
    makers = (functools.partial(_picking, request, widths, which) for which in (0, 1))
    matrices = (Loaded(f"to_{own}", make) for own, make in zip(_NAMES, makers, strict=True))
    return [_selected(request, joined, (*shape[:-1], sum(widths)), each, name) for each in matrices]


def _whole_table(request: CallRequest[Rope], which: int, tables: Sequence[Any]) -> np.ndarray:
    """Returns the cosines or the sines, with a row for each row of x."""
    x, *given = request.inputs

    @jax.jit
    def worked_out(*tables: jax.Array) -> jax.Array:
        typed = [table.astype(each.dtype) for table, each in zip(tables, given, strict=True)]
        like_x = jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype))
        return ttnns_tables(request.op, lambda x: request.meaning.exact(x, *typed)[0], like_x)[
            which
        ]

    return np.asarray(worked_out(*tables))


def _loaded_table(
    request: CallRequest[Rope], layout: TableLayout, which: int, *tables: jax.Array
) -> np.ndarray:
    formats = [x.dtype for x in request.op.operands[1:]] + ["float32"] * len(tables)
    rounded = [
        on_host(table, name) if "float" in name else table
        for table, name in zip(tables, formats, strict=False)
    ]
    whole = _whole_table(request, which, rounded)
    return whole.reshape(-1, 1, layout.tokens, whole.shape[-1])[:1]


def _picking(request: CallRequest[Rope], widths: Sequence[int], which: int) -> np.ndarray:
    """Returns the matrix that picks one table from those side by side, by numbering the columns."""
    numbers = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])

    def picked(digit: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        pairs = zip(numbers, request.inputs[1:], strict=True)
        tables = [np.resize(np.float32(digit(own) + 1), x.shape) for own, x in pairs]
        whole = _whole_table(request, which, tables)
        row: np.ndarray = whole.reshape(-1, whole.shape[-1])[0].astype(int)
        return row

    high, low = picked(lambda n: n // _BASE), picked(lambda n: n % _BASE)
    matrix = np.zeros((sum(widths), len(low)), np.float32)
    matrix[(abs(high) - 1) * _BASE + abs(low) - 1, np.arange(len(low))] = np.sign(low)
    return matrix
