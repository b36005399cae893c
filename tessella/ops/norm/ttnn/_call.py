"""The calls of ttnn's norms. A fused norm's is that of its generated kernel."""

import math
from collections.abc import Mapping

from tessella.chips._description import PAGE
from tessella.core._tensor import Tensor
from tessella.core._ttnn_calls import (
    Argument,
    Call,
    CallRequest,
    NoCallError,
    Operand,
    Result,
    Shape,
    any_rows,
    ttnn_call,
)
from tessella.core._ttnn_text import dtype_text, memory_options
from tessella.ops.norm._op import Norm
from tessella.ops.norm.ttnn._buffers import defeats_older_ttnn
from tessella.ops.norm.ttnn._config import FORMATS
from tessella.ops.norm.ttnn._layouts import kernel_of
from tessella.ops.norm.ttnn._shards import is_a_rectangle
from tessella.ops.rows._ttnn import generated_call

_KEYWORDS = {"residual": "residual_input_tensor", "gamma": "weight", "beta": "bias"}
_LONG = '''def long_rms_norm(x, **options):
    """An older ttnn has no kernel for rows of this length, and takes the steps one by one."""
    if not harness.has_older_ttnn():
        return ttnn.rms_norm(x, **options)
    wide = {"dtype": ttnn.float32, "memory_config": ttnn.DRAM_MEMORY_CONFIG}
    h = ttnn.add(x, options.get("residual_input_tensor", 0.0), **wide)
    squares = ttnn.mean(ttnn.multiply(h, h), -1, keepdim=True)
    y = ttnn.multiply(h, ttnn.rsqrt(ttnn.add(squares, options["epsilon"])))
    y = ttnn.multiply(y, options.get("weight", 1.0), **wide)
    y = ttnn.add(y, options.get("bias", 0.0), **wide)
    return ttnn.typecast(y, x.dtype, memory_config=options["memory_config"])
'''


@ttnn_call(Norm.kind)
def _call(request: CallRequest[Norm]) -> list[Call]:
    norm = request.op
    if norm.strategy != "ttnn" or norm.mode != "forward":
        return [generated_call(request)]
    _check(norm)
    kernel, rows = kernel_of(norm), _shape(norm)
    places = dict(zip(norm.roles, request.operands, strict=True))

    def moved(array: Argument, source: Tensor, target: Tensor) -> Argument:
        keywords: Mapping[str, Argument] = memory_options(target, norm.device)
        call = Call("ttnn.to_memory_config", [array], keywords, (Result(rows),))
        return array if source.home == target.home else call

    given: dict[str, Argument] = {}
    for role, source, target in zip(norm.roles, norm.operands, kernel.operands, strict=True):
        if norm.is_parameter(role):
            given[role] = _parameter(request, places[role], _KEYWORDS[role])
        else:
            given[role] = moved(Operand(places[role], rows), source, target)
    keywords = {_KEYWORDS[role]: array for role, array in given.items() if role != "x"}
    function, definition = "ttnn.layer_norm" if norm.subtracts_mean else "ttnn.rms_norm", ""
    if not kernel.operands[0].shard and defeats_older_ttnn(kernel):
        function, definition = "long_rms_norm", _LONG
    y = Call(
        function,
        [given["x"]],
        {"epsilon": repr(float(norm.eps)), **keywords, **request.keywords()},
        (Result(rows),),
        definition,
    )
    last = moved(y, kernel.results[-1], norm.results[-1])
    calls = [last if isinstance(last, Call) else y]
    if "h" in dict(norm.outputs):  # ttnn's norm gives only y
        h, terms = norm.results[0], [Operand(places[role], rows) for role in ("x", "residual")]
        options = {"dtype": dtype_text(h.dtype), **memory_options(h, norm.device)}
        calls.insert(0, Call("ttnn.add", terms, options, (Result(rows),)))
    return calls


def _shape(norm: Norm) -> Shape:
    """The bits of a sharded norm depend on the page row that each row is in."""
    if not (split := norm.row_split):
        return any_rows(norm.shape[-1])
    rows = split.matrix_rows or split.rows
    return math.prod(norm.shape[:-1]) // rows, 1, rows, norm.shape[-1]


def _parameter(request: CallRequest[Norm], place: int, name: str) -> Operand:
    """Row-major is worth it only for what is loaded so."""
    norm, width = request.op, request.op.shape[-1]
    arrays = zip(norm.roles, (request.inputs[i] for i in request.operands), strict=True)
    are_loaded = all(x.is_weight or x.is_constant for n, x in arrays if norm.is_parameter(n))
    if norm.gamma_layout == "row_major" and are_loaded and norm.takes_row_major:
        return Operand(place, (1, 1, width // PAGE, PAGE), is_tiled=False, name=name)
    return Operand(place, (1, width), name=name)


def _check(norm: Norm) -> None:
    if norm.group_axes:
        raise NoCallError(
            "ttnn's norm has one gamma and one beta for all examples; use the fused norm, "
            "which is the default"
        )
    if norm.dtype not in FORMATS:
        raise NoCallError(f"ttnn's norm takes no {norm.dtype}; give its input bfloat8_b or wider")
    x, formats = kernel_of(norm).operands[0], dict(norm.inputs)
    if x.home and x.shard and (x.home.across == 1 or not is_a_rectangle(x.home, norm.device)):
        raise NoCallError(
            "ttnn's norm needs shards that cut each row, on a rectangle of cores; place x so, or "
            "interleave it"
        )
    if x.shard and (other := formats.get("residual", x.dtype)) != x.dtype:
        raise NoCallError(
            f"ttnn's sharded norm wants one format for x and the residual, which are {x.dtype} and "
            f"{other}; convert one, or add them first"
        )
