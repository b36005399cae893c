"""The ttnn call of a lookup of whole rows."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tessella.chips._description import PAGE
from tessella.core._meaning import Fused, Meaning, Ordinary
from tessella.core._ttnn_calls import (
    Argument,
    Call,
    CallRequest,
    Loaded,
    NoCallError,
    Operand,
    Result,
    Shape,
    ttnn_call,
)
from tessella.core.exact._chip import on_host
from tessella.ops.gather._op import Gather
from tessella.ops.gather._patterns import counts_from_the_end


@ttnn_call(Gather.kind)
def _call(request: CallRequest[Gather]) -> Call:
    op, table = request.op, request.inputs[0]
    if op.name != "gather":
        raise NoCallError("a port keeps no state; return the new rows, and join them outside")
    count, width = op.result.shape
    # Only whole pages are tilized on the way.
    is_tiled = not (count % PAGE or width % PAGE)
    shape = (count // PAGE, PAGE) if is_tiled else (1, count)
    indices = _indices(request, shape)
    keywords = {"layout": f"ttnn.{'TILE' if is_tiled else 'ROW_MAJOR'}_LAYOUT"}
    if op.parts == 1:
        rows = Operand(0, (table.size // width, width), False, "table", "bfloat16")
        made = Result((*shape, width), is_tiled, keeps_blocks=width == table.shape[-1])
        return Call("ttnn.embedding", [indices, rows], keywords | dict(request.keywords()), (made,))

    def looked_up(part: int) -> Call:
        rows = Loaded(f"table_{part}", functools.partial(_part, part), (0,), is_tiled=False)
        found = Call("ttnn.embedding", [indices, rows], {"layout": "ttnn.TILE_LAYOUT"})
        return Call("ttnn.typecast", [found, "ttnn.float32"])

    terms: list[Argument] = [Call("ttnn.add", [looked_up(0), looked_up(1)]), looked_up(2)]
    return Call("ttnn.add", terms, request.keywords(), (Result((*shape, width)),))


def _indices(request: CallRequest[Gather], shape: Shape) -> Operand | Loaded:
    meaning, (table, *others) = request.meaning.core, request.inputs
    if isinstance(meaning, Ordinary) and meaning.name == "flip":
        if request.op.dtype == "float32":
            raise NoCallError('ttnn would round its float32; pass Policy(activations="bfloat16")')
        rows = np.arange(math.prod(shape)).reshape(table.shape[:-1])
        backwards = np.flip(rows, meaning.params["dimensions"])
        return Loaded("backwards", lambda: backwards.reshape(shape), (), "uint32", is_tiled=False)
    places = [place for place, x in enumerate(others, 1) if "int" in x.dtype]
    if len(places) != 1 or not _takes_rows(meaning, table.shape) or "float" not in table.dtype:
        raise NoCallError("ttnn looks up only whole rows of floats; index the first axis alone")
    wraps = isinstance(meaning, Fused) and counts_from_the_end(meaning.body)
    return Operand(places[0], shape, False, "indices", "uint32", limit=table.shape[0], wraps=wraps)


def _part(index: int, table: jax.Array) -> jax.Array:
    """Returns one of the three bfloat16 tables whose sum is the float32 one."""
    rest = table.reshape(len(table), -1)
    for _ in range(index):
        rest -= on_host(rest, "bfloat16")
    return on_host(rest, "bfloat16")


def _takes_rows(meaning: Meaning, table: tuple[int, ...]) -> bool:
    params: Mapping[str, Any] = {}
    if isinstance(meaning, Fused):
        params = next(node.params for node in meaning.body.nodes if node.name == "gather")
    elif isinstance(meaning, Ordinary):
        params = meaning.params
    offsets, _, indexed, batched, _ = params["dimension_numbers"]
    sizes = params["slice_sizes"]
    are_last = not offsets or offsets[0] > 0 or math.prod(sizes) == 1 or len(offsets) == len(table)
    are_whole = tuple(sizes) == (1, *table[1:])
    return tuple(indexed) == (0,) and not batched and are_whole and are_last
