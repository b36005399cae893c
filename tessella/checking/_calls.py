"""The one translation from a row that was timed to the kernels that Tessella launches for it."""

import functools
import warnings
from collections.abc import Callable, Mapping

from tessella.checking import _arithmetic, _images, _moves, _products
from tessella.checking._row import Launches, Row
from tessella.errors import TessellaError, UnsupportedError

COLUMNS = (
    *("device", "grid", "op", "shape", "dtype", "memory", "other_shape", "other_dtype"),
    *("other_memory", "affine", "residual_memory", "out_memory", "cores", "fidelity", "fp32_acc"),
    *("chips", "config"),
)
"""All that a prediction sees of a row."""
ELEMENTWISE = (*_arithmetic.BINARY, *_arithmetic.UNARY)

_CALLS: dict[str, Callable[[Row], Launches]] = {
    **dict.fromkeys(_arithmetic.BINARY, _arithmetic.binary),
    **dict.fromkeys(_arithmetic.UNARY, _arithmetic.unary),
    **dict.fromkeys(_arithmetic.NORMS, _arithmetic.norm),
    **dict.fromkeys(("sum", "max"), _arithmetic.reduction),
    **dict.fromkeys(("cumsum", "cumprod"), _arithmetic.running_total),
    "cast": _arithmetic.cast,
    "softmax": _arithmetic.softmax,
    "topk": _arithmetic.top_k,
    "matmul": _products.matmul,
    "sparse_matmul": _products.sparse_matmul,
    **dict.fromkeys(("sdpa", "sdpa_decode", "mla", "mla_decode"), _products.attention),
    "conv2d": _images.convolution,
    "halo": _images.halo,
    **dict.fromkeys(("max_pool", "avg_pool"), _images.pool),
    "group_norm": _images.group_norm,
    "upsample": _images.upsample,
    **dict.fromkeys(_moves.TRANSPOSES, _moves.transpose),
    **dict.fromkeys(_moves.COLLECTIVES, _moves.collective),
    **dict.fromkeys(("reshard", "to_sharded", "to_interleaved"), _moves.reshard),
    **dict.fromkeys(("tilize", "untilize"), _moves.relayout),
    **dict.fromkeys(("slice", "pad", "move"), _moves.copy),
    **dict.fromkeys(("update_cache", "fill_cache"), _moves.update_cache),
    "permute": _moves.permute,
    "reshape": _moves.reshape,
    "concat": _moves.concat,
    "create_heads": _moves.create_heads,
    "concat_heads": _moves.concat_heads,
    "rotary": _moves.rotary,
    "embedding": _moves.embedding,
}


def launches_of(fields: Mapping[str, str]) -> Launches:
    """Returns the reports of the launches that stand for a row.

    Raises:
        UnsupportedError: nothing does. The message says why.
    """
    outcome = _outcome(tuple(fields.get(column) or "" for column in COLUMNS))
    if isinstance(outcome, str):
        raise UnsupportedError(outcome)
    return outcome


@functools.lru_cache(maxsize=8192)
def _outcome(values: tuple[str, ...]) -> Launches | str:
    fields = dict(zip(COLUMNS, values, strict=True))
    if fields["op"] not in _CALLS:
        return f"Tessella has no kernel for {fields['op']}"
    call = _CALLS[fields["op"]]
    row = functools.partial(Row, fields, is_elementwise=fields["op"] in ELEMENTWISE)
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                launches = call(row())
            except TessellaError:
                launches = call(row(is_loose=True))
    except TessellaError as error:
        return str(error)
    # The row is a user's text, whose sizes need not agree. It must not cost the others theirs.
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        return f"its shapes and attributes make no call ({error!r})"
    return launches or "a plan would launch nothing for it"
