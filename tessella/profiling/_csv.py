"""A report as the `ops_perf_results` file of Tenstorrent's profiler."""

import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from tessella._integers import ceil_div
from tessella.chips._description import PAGE, Device
from tessella.core._op import Op
from tessella.core._stock import StockOp
from tessella.core._tensor import Tensor
from tessella.core._timing import timing
from tessella.core._ttnn_calls import Shape
from tessella.core._ttnn_text import dtype_text, shard_layout
from tessella.errors import UnsupportedError
from tessella.ops.attention._op import Attention
from tessella.ops.attention._rules import decode_batch
from tessella.ops.collective._op import Collective
from tessella.ops.conv._halo import Preparation
from tessella.ops.conv._windows import Windowed
from tessella.ops.heads._op import Heads
from tessella.ops.matmul._op import Matmul
from tessella.ops.reduce._op import Reduce
from tessella.ops.rope._op import Rope
from tessella.profiling._op_report import OpReport

_ARRAYS = ("INPUT_0", "INPUT_1", "INPUT_2", "INPUT_3", "OUTPUT_0")
_OF_AN_ARRAY = (*(f"{axis}_PAD[LOGICAL]" for axis in "WZYX"), "LAYOUT", "DATATYPE", "MEMORY")
_COLUMNS = (
    *("OP CODE", "OP TYPE", "GLOBAL CALL COUNT", "DEVICE ID", "DEVICE ARCH", "ATTRIBUTES"),
    *("MATH FIDELITY", "CORE COUNT", "AVAILABLE WORKER CORE COUNT", "HOST START TS"),
    *("OP TO OP LATENCY [ns]", "DEVICE KERNEL DURATION [ns]"),
    *map("_".join, itertools.product(_ARRAYS, _OF_AN_ARRAY)),
)
_ARCHITECTURES = {"Wormhole": "wormhole_b0", "Blackhole": "blackhole"}
_CODES = {
    "matmul": "Matmul",
    "ragged_dot": "SparseMatmul",
    "conv2d": "Conv2d",
    "halo": "Halo",
    "pool": "Pool2D",
    "attention": "SDPA",
    "softmax": "Softmax",
    "norm": "LayerNorm",
    "group_norm": "GroupNorm",
    "reduce": "Reduce",
    "scan": "Accumulation",
    "top_k": "TopK",
    "cast": "Typecast",
    "transpose": "Permute",
    "rope": "RotaryEmbedding",
    "copy": "Copy",
    "gather": "Embeddings",
    "upsample": "Upsample",
    "concat": "Concat",
    "reshape": "Reshape",
    "tilize": "Tilize",
    "untilize": "Untilize",
    "fill_pad": "FillPad",
    "reshard": "Reshard",
    "create_heads": "NlpCreateHeads",
    "concat_heads": "NLPConcatHeads",
    "all_gather": "AllGather",
    "reduce_scatter": "ReduceScatter",
    "all_reduce": "AllReduce",
    "update_cache": "UpdateCache",
    "all_to_all": "AllToAllAsync",
    "sampling": "Sampling",
}
"""ttnn's name for a kernel with that name, or else of that kind."""
_ROW_BY_ROW = ("elementwise", "norm", "softmax", "matmul", "collective")
"""The kinds of kernel to which only the last axis matters."""


def table(device: Device, ops: Sequence[OpReport], starts: Sequence[int] | None) -> str:
    """Returns the file's text. If the starts are unknown, each launch has the usual gap."""
    if device.family != "tensix":
        raise UnsupportedError(
            f"{device.name} is an IPU, and the format is that of Tenstorrent's cards; use to_json"
        )
    text, end = io.StringIO(), 0
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()

    def nanoseconds(cycles: int) -> int:
        return round(cycles * 1e9 / device.clock_hz)

    for count, op in enumerate(ops):
        if op._request is None:
            raise UnsupportedError(
                "a report from from_json lacks its kernels' operands; call save_csv on the one "
                "that profile returns"
            )
        start = starts[count] if starts else end + device._costs.launch_gap * bool(count)
        own = {
            "OP TYPE": "tt_dnn_device",
            "GLOBAL CALL COUNT": count + 1,
            "DEVICE ID": 0,
            "DEVICE ARCH": _ARCHITECTURES[device.architecture],
            "CORE COUNT": op.num_tiles,
            "AVAILABLE WORKER CORE COUNT": device.num_tiles,
            "HOST START TS": nanoseconds(start),
            "OP TO OP LATENCY [ns]": nanoseconds(max(start - end, 0)),
            "DEVICE KERNEL DURATION [ns]": nanoseconds(op.cycles),
        }
        writer.writerow(own | _described(op._request, op.scope))
        end = max(end, start + op.cycles)
    return text.getvalue()


@functools.lru_cache(maxsize=1024)
def _described(request: Op, scope: str) -> dict[str, object]:
    """Returns the cells that say what was launched. A user's names are only within attributes."""
    op = timing(request).op
    code = _code(op)
    attributes = dict(_attributes(op)) | {"kernel": request.name, "scope": scope}
    quoted = (f"{name!r}: '{_plain(text)}'" for name, text in sorted(attributes.items()) if text)
    cells: dict[str, object] = {
        "OP CODE": code + ("Operation" if code == "SDPA" else "DeviceOperation"),
        "ATTRIBUTES": f"{{{'; '.join(quoted)}}}",
        "MATH FIDELITY": getattr(op, "math_fidelity", None) or "",
    }
    result = (op.results or op.operands)[0]
    for name, x in (*zip(_ARRAYS[:-1], op.operands, strict=False), (_ARRAYS[-1], result)):
        shape = (
            _in_heads(op, x, name)
            if isinstance(op, Attention) and not op.is_backward
            else _in_four_axes(op, x)
        )
        values = _cells_of(x, shape, is_row_major=_is_row_major(op, name))
        cells |= {
            f"{name}_{column}": each for column, each in zip(_OF_AN_ARRAY, values, strict=True)
        }
    return cells


def _kind(op: Op) -> str:
    """A kernel that is never stored, such as a halo, has none."""
    return getattr(op, "kind", "")


def _is_of_one_token(op: Op) -> bool:
    """Returns whether it splits or joins the heads of a decode step."""
    return isinstance(op, Heads) and op.shape[1] == 1


def _plain(text: str) -> str:
    return re.sub(r"['\x00-\x1f]", " ", text)


def _code(op: Op) -> str:
    # ttnn has no call for a fused norm, nor for the backward kernel of any op but a matmul.
    is_backward = getattr(op, "is_backward", False) and not isinstance(op, Matmul)
    if is_backward or (_kind(op) == "norm" and op.strategy != "ttnn"):
        return "GenericOp"
    if isinstance(op, Matmul) and op.minimal:
        return "MinimalMatmul"
    if isinstance(op, Attention) and op.is_decode:
        return "SdpaDecode"
    if _is_of_one_token(op):
        return "NLPCreateQKVHeadsDecode" if op.name == "create_heads" else "NLPConcatHeadsDecode"
    if isinstance(op, Rope) and op.kernel != "halves":
        return "RotaryEmbeddingLlama" if op.kernel == "matrix" else "GenericOp"
    if _kind(op) == "elementwise" and op.name != "cast":
        return ("Unary", "BinaryNg", "Ternary")[min(max(len(op.operands), 1), 3) - 1]
    if op.name == "reshard":
        source, target = op.operands[0].shard, op.results[0].shard
        if not (source and target):
            return (
                "ShardedToInterleaved" if source else "InterleavedToSharded" if target else "Copy"
            )
    is_stock = isinstance(op, StockOp) or _kind(op) in ("norm", "reshard", "collective")
    return (is_stock and (_CODES.get(op.name) or _CODES.get(_kind(op)))) or "GenericOp"


def _attributes(op: Op) -> Iterator[tuple[str, str]]:
    """Yields the port's keywords, as the profiler prints them, and what it adds to those."""
    for name, source in op.config().items():
        newest = re.sub(r'getattr\(([\w.]+), "(\w+)", [\w.]+\)', r"\1.\2", source)
        text = re.sub(r"ttnn\.(\w+)\.", r"\1::", newest).replace("ttnn.", "").replace(", ", ";")
        yield (
            name,
            text.replace("=True", "=1").replace("=False", "=0").replace("None", "std::nullopt"),
        )
    if _kind(op) == "elementwise":
        kind = "Unary" if len(op.operands) < 2 else "Binary"
        yield f"{kind.lower()}_op_type", f"{kind}OpType::{op.name.upper()}"
    if _kind(op) == "norm":
        yield "norm_type", f"LayerNormType::{'RMSNORM' if 'rms' in op.name else 'LAYERNORM'}"
    if isinstance(op, Collective):
        yield "topology", "Topology::Ring" if op.is_ring else "Topology::Linear"
    if isinstance(op, Attention) and op.is_decode:
        yield "cur_pos", f"{{{op.offset if op.is_causal else op.k.shape[1] - 1}}}"
    own: Mapping[str, object] = {
        "dims": getattr(op, "permutation", None),
        "is_causal": getattr(op, "is_causal", None),
        "num_groups" if _kind(op) == "group_norm" else "groups": getattr(op, "groups", None),
        "ring_size": op.chips if isinstance(op, Collective) else None,
        "enable_act_double_buffer": getattr(op, "act_double_buffer", None),
    }
    yield from ((k, str(v).lower().replace(", ", "; ")) for k, v in own.items() if v is not None)
    if isinstance(window := op.of if isinstance(op, Preparation) else op, Windowed):
        batch, *image, _ = window.operands[0].shape
        pairs = {"input": image, "window": window.kernel, "stride": window.stride}
        fields = [
            f"{name}_hw=({a};{b})"
            for name, (a, b) in (pairs | {"dilation": window.dilation}).items()
        ]
        padding = str((window.sides(0), window.sides(1))).replace(",", ";")
        fields.insert(3, f"padding={padding}")
        yield (
            "sliding_window_config",
            f"SlidingWindowConfig(batch_size={batch}; {'; '.join(fields)})",
        )
        yield "pool_type", f"Pool2DType::{op.name.upper()}2D" * (_kind(op) == "pool")


def _in_four_axes(op: Op, x: Tensor) -> Shape:
    """Returns ttnn's shape for it. An image is a matrix there, and so are its weights."""
    shape: Shape = (1, 1, 1, *x.shape)
    if isinstance(op, Windowed | Preparation) or _kind(op) == "reshard":
        return 1, 1, math.prod(shape[:-1]), shape[-1]
    if isinstance(op, Reduce) and x in op.results:  # ttnn keeps the axes that it reduces
        shape = 1, 1, 1, *(1 if i in op.axes else size for i, size in enumerate(op.shape))
        return math.prod(shape[:-3]), *shape[-3:]
    if isinstance(op, Heads) and _is_of_one_token(op):
        heads, width = op.shape[0] // op.sequences, op.shape[-1]
        is_split = (x is op.result) == (op.name == "create_heads")
        return (1, op.sequences, heads, width) if is_split else (1, 1, op.sequences, heads * width)
    is_relayout = op.name in ("tilize", "untilize")
    if (
        _shares_pages(op.results[0])
        if is_relayout
        else _kind(op) in _ROW_BY_ROW and _shares_pages(x)
    ):
        return 1, 1, math.prod(shape[:-1]), shape[-1]
    examples = op.shape[0] if _kind(op) == "group_norm" else getattr(op, "sequences", 1)
    if len(x.shape) == 3 and not x.shape[0] % examples:
        return examples, x.shape[0] // examples, *x.shape[1:]
    return math.prod(shape[:-3]), *shape[-3:]


def _shares_pages(x: Tensor) -> bool:
    """Returns whether its matrices lie end to end, where ttnn would pad each to whole pages."""
    *batch, rows, _ = 1, 1, *x.shape
    return x.bands < math.prod(batch) * ceil_div(rows, PAGE)


def _in_heads(op: Attention, x: Tensor, array: str) -> Shape:
    """Returns ttnn's shape for an array of attention, whose heads are those of the whole batch."""
    users = (decode_batch(op) if op.is_decode else op.users) or 1
    rows, keys = op.q.shape[1], op.k.shape[1]
    if array == "INPUT_3":
        masks = max(x.size // (rows * keys), 1)
        batch = 1 if masks % users else users
        return batch, masks // batch, rows, keys
    heads, tokens, width = x.shape[0] // users, *x.shape[1:]
    if op.is_decode and array in ("INPUT_0", "OUTPUT_0"):
        return 1, users, heads, width
    return users, heads, tokens, width


def _is_row_major(op: Op, array: str) -> bool:
    if isinstance(op, Preparation):
        return not op.tiled or array == "OUTPUT_0"
    if getattr(op, "by_rows", False) or (_kind(op), op.name) == ("copy", "reshape"):
        return True
    return (op.name, array) in (("tilize", "INPUT_0"), ("untilize", "OUTPUT_0"))


def _cells_of(x: Tensor, logical: Shape, *, is_row_major: bool) -> list[str]:
    unit = 1 if is_row_major else PAGE
    padded = (*logical[:2], *(ceil_div(size, unit) * unit for size in logical[2:]))
    memory = "DRAM_WIDTH_SHARDED" if x.in_banks else "DRAM_INTERLEAVED"
    if x.home:
        memory = f"L1_{shard_layout(x.home)}_SHARDED" if x.shard else "L1_INTERLEAVED"
    return [
        *(f"{whole}[{own}]" for whole, own in zip(padded, logical, strict=True)),
        "ROW_MAJOR" if is_row_major else "TILE",
        dtype_text(x.dtype).removeprefix("ttnn.").upper(),
        f"DEV_0_{memory}",
    ]
