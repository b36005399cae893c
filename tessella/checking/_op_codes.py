"""Turns a launch of a profiler's file into a row, by its op's code and its attributes."""

import math
import re
from collections.abc import Callable, Iterable

from tessella._integers import ceil_div
from tessella.checking._arithmetic import BINARY, UNARY
from tessella.checking._profiler_file import Operand, Timed
from tessella.chips._description import PAGE, Device
from tessella.errors import UnsupportedError

_FUNCTIONS = {
    "neg": "negative",
    "recip": "reciprocal",
    "hardswish": "hard_swish",
    "subtract": "sub",
    "multiply": "mul",
    "rsub": "sub",
    "div_fast": "div",
    **{f"{name}_unary_sfpu": name for name in ("add", "sub", "mul", "div")},
    **dict.fromkeys(("gt", "lt", "ge", "le", "gte", "lte", "eq", "ne"), "compare"),
}
"""ttnn's names that are not those of a row."""
_IS_TRANSPOSED = "Tessella has no kernel for ttnn's transposed convolution"
_PROGRAMS = {
    "MultiCastDRAMSharded": "dram_sharded",
    "MultiCast1D": "mcast_1d",
    "MultiCastProgram": "mcast_2d",
    "ReuseProgram": "batched",
}


def _text(sizes: Iterable[object]) -> str:
    return "x".join(map(str, sizes))


class _Launch:
    """It gathers the fields and the settings of its row."""

    def __init__(self, timed: Timed, device: Device) -> None:
        self.whole_code, self.code = timed.code, _plain(timed.code)
        self.attributes = timed.attributes()
        # The scope that `save_csv` adds is a user's text, which may look like an attribute.
        self.all_text = re.sub(r"'scope': '[^']*'", "", timed.cells.get("ATTRIBUTES", ""))
        self.inputs, outputs = timed.arrays("INPUT"), timed.arrays("OUTPUT")
        if timed.is_cut_short:
            raise UnsupportedError("its row is cut short")
        if not self.inputs:
            raise UnsupportedError("its row has no operands")
        self.has_logical_shapes = "INPUT_0_X_PAD[LOGICAL]" in timed.cells
        # A reduce-scatter lists the buffer for its partial sums before its result.
        place = -1 if "reducescatter" in self.code else 0
        self.x, self.result = self.inputs[0], (outputs or self.inputs)[place]
        fidelity = timed.cells.get("MATH FIDELITY") or self.value("math_fidelity").split("::")[-1]
        self.fields = {
            "device": device.name,
            "grid": _text(device.grid or ()),
            "shape": _text(self.x.padded),
            "dtype": self.x.dtype,
            "memory": self.x.memory,
            "out_memory": self.result.memory,
            "cores": str(timed.cores or ""),
            "fidelity": fidelity.split(";")[0],
            "fp32_acc": self.flag("fp32_dest_acc_en") or "",
        }
        self.settings: dict[str, object] = {}
        self.set(
            layout="row_major" if self.x.is_row_major else None,
            out_dtype=self.result.dtype if self.result.dtype != self.x.dtype else None,
            out_shard=_text(self.numbers("shape")) if "sharded" in self.result.memory else None,
        )

    def set(self, **settings: object) -> None:
        self.settings |= {
            name: value for name, value in settings.items() if value not in (None, "")
        }

    def value(self, name: str) -> str:
        """Returns an attribute, or a field within one. It is empty if there is none."""
        inner = re.search(
            rf"\b{name}_? ?=\s*(\(\(.*?\)\)|\([^()]*\)|\{{.*?\}}|[^;)']*)", self.all_text
        )
        text = self.attributes.get(name) or (inner[1] if inner else "")
        return "" if text == "std::nullopt" else text

    def numbers(self, name: str) -> list[int]:
        return [
            int(each) for each in re.findall(r"(?<!\w)-?\d+", self.value(name).replace("-", " -"))
        ]

    def number(self, *names: str) -> int | None:
        return next((each for name in names for each in self.numbers(name)), None)

    def pair(self, *names: str) -> str | None:
        values = list(map(self.number, names))
        return None if None in values else _text(values)

    def flag(self, name: str) -> str | None:
        return {"true": "1", "1": "1", "false": "0", "0": "0"}.get(self.value(name).lower())

    def word(self, name: str) -> str:
        """Returns the last part of an enumeration's member."""
        return self.value(name).rpartition("::")[2].lower()

    def grid(self) -> str:
        return _text(map(abs, self.numbers("compute_with_storage_grid_size")))

    def takes(self, other: Operand, shape: Iterable[int] | None = None) -> None:
        own = {"shape": _text(shape or other.padded), "dtype": other.dtype, "memory": other.memory}
        self.fields |= {f"other_{name}": value for name, value in own.items()}

    def is_of_logical_shapes(self) -> None:
        self.set(logical=_text(self.x.logical), out_shape=_text(self.result.logical))


def _plain(code: str) -> str:
    """Returns a code without what the versions of ttnn add to it."""
    return re.sub(
        r"(device)?(operation|op)?$", "", code.rpartition("::")[2].lower().replace("_", ""), count=1
    )


def _functions(text: str) -> list[str]:
    """Returns the functions of a chain, under the names that rows have."""
    names = []
    for name, parameter in re.findall(r"UnaryOpType::(\w+)(?:; ?params?=\D{0,16}(\d))?", text):
        name = _FUNCTIONS.get(name.lower(), name.lower())
        names.append("gelu_approx" if (name, parameter) == ("gelu", "1") else name)
    return names


def _one_function(names: list[str]) -> str | None:
    if len(names) > 1 or not {*names} <= {*UNARY, *BINARY}:
        raise UnsupportedError(f"Tessella has no kernel for {' and then '.join(names)}")
    return names[0] if names else None


def _unary(launch: _Launch) -> str:
    return _one_function(_functions(launch.all_text)) or "a function that is not named"


def _broadcast(x: Operand, result: Operand) -> list[int]:
    """Returns its padded shape, with 1 along the axes that it is broadcast over."""
    sizes = zip(x.padded, x.logical, result.logical, strict=True)
    return [1 if own == 1 < whole else padded for padded, own, whole in sizes]


def _binary(launch: _Launch) -> str:
    """The larger operand comes first, and axes that are broadcast have size 1."""
    if len(launch.inputs) > 1:
        a, b = sorted(launch.inputs[:2], key=lambda each: -math.prod(each.logical))
        launch.takes(b, _broadcast(b, launch.result))
        shape = _text(_broadcast(a, launch.result))
        launch.fields |= {"shape": shape, "dtype": a.dtype, "memory": a.memory}
    elif launch.attributes.get("scalar") == "std::nullopt":
        raise UnsupportedError("its row lacks its second operand")
    launch.set(activation=_one_function(_functions(launch.all_text)))
    return _FUNCTIONS.get(name := launch.word("binary_op_type"), name)


def _cast(launch: _Launch) -> str:
    launch.fields["other_dtype"] = launch.result.dtype
    return "cast"


def _matmul(launch: _Launch) -> str:
    a, b, *bias = launch.inputs
    # An older ttnn transposes an operand in a launch of its own, and yet keeps the flag.
    *_, m, n = launch.result.padded
    if launch.flag("transpose_a") == "1" and a.padded[-1] == m:
        launch.fields["shape"] = _text((*a.padded[:2], *a.padded[:1:-1]))
    is_turned = launch.flag("transpose_b") == "1" and b.padded[-2] == n
    launch.takes(b, (*b.padded[:2], *b.padded[:1:-1]) if is_turned else None)
    config = launch.attributes.get("program_config", "")
    program = next((name for part, name in _PROGRAMS.items() if part in config), "auto")
    if program == "auto" and (unknown := re.search(r"\w+ProgramConfig", config)):
        raise UnsupportedError(f"Tessella has no kernel for {unknown[0]}")
    if launch.flag("gather_in0") == "1":
        raise UnsupportedError("Tessella has no kernel for gather_in0")
    launch.set(
        program=program,
        program_grid=launch.grid() if program != "auto" else None,
        out_subblock=launch.pair("out_subblock_h", "out_subblock_w"),
        out_block=launch.pair("out_block_h", "out_block_w"),
        bias=len(bias[:1]) or None,
        activation=next(iter(_functions(launch.all_text)), None),
        **{name: launch.number(name) for name in ("in0_block_w", "per_core_M", "per_core_N")},
        **{name: launch.flag(name) for name in ("packer_l1_acc", "mcast_in0", "transpose_mcast")},
    )
    return "matmul"


def _minimal_matmul(launch: _Launch) -> str:
    launch.takes(launch.inputs[1])
    block = launch.pair("M_block_size", "K_block_size", "N_block_size")
    launch.set(
        program="minimal",
        block_mkn=block,
        out_subblock=launch.pair("subblock_h", "subblock_w"),
        bias=len(launch.inputs[2:3]) or None,
        activation=next(iter(_functions(launch.all_text)), None),
    )
    return "matmul"


def _sparse_matmul(launch: _Launch) -> str:
    launch.takes(launch.inputs[1])
    if not (experts := launch.number("nnz")):
        raise UnsupportedError("the profile does not say how many of its experts ran")
    launch.set(active_experts=experts)
    return "sparse_matmul"


def _norm(launch: _Launch) -> str:
    if "all_gather" in launch.word("distributed_norm_stage"):
        raise UnsupportedError("Tessella has no kernel for one stage of ttnn's distributed norm")
    if fused := _functions(launch.all_text):
        raise UnsupportedError(f"Tessella has no kernel for ttnn's norm with a fused {fused[0]}")
    x, *others = launch.inputs
    name = "rms_norm" if launch.word("norm_type") == "rmsnorm" else "layer_norm"
    # A parameter in pages is padded to 32 rows, as x may be, and an older file has no other shape.
    is_like_x = others and others[0][:2] == x[:2] and not others[0].is_row_major
    most_parameters = 1 if name == "rms_norm" else 2
    has_residual = is_like_x and (
        math.prod(x.logical[:-1]) > (1 if launch.has_logical_shapes else PAGE)
        or len(others) > most_parameters
        or others[0].memory == x.memory != "dram"
    )
    if has_residual:
        launch.fields["residual_memory"] = others.pop(0).memory
    if others:
        memory = "dram" if "dram" in others[0].memory else "l1"
        layout = "row_major" if others[0].is_row_major else "tile"
        launch.fields["affine"] = f"{'_'.join(['gamma', 'beta'][: len(others)])}:{memory}:{layout}"
    launch.set(program="default", program_grid=launch.grid())
    return f"add_{name}" if has_residual else name


def _softmax(launch: _Launch) -> str:
    if launch.number("dim") not in (None, -1, len(launch.x.padded) - 1):
        raise UnsupportedError("Tessella's softmax is over the last axis")
    launch.set(**{name: launch.flag(name) for name in ("numeric_stable", "math_approx_mode")})
    if len(launch.inputs) > 1:
        mask = launch.inputs[1]
        # One row of a mask, or of each matrix of it, may stand for all the rows of x.
        sizes = zip(_broadcast(mask, launch.x), launch.x.padded, strict=True)
        *batch, rows, _ = (own if own == whole else 1 for own, whole in sizes)
        launch.takes(mask, (*batch, rows, launch.x.padded[-1]))
    return "softmax"


def _attention(launch: _Launch) -> str:
    _, k, *others = launch.inputs
    launch.takes(k)
    launch.set(
        causal=launch.flag("is_causal"),
        window=launch.number("sliding_window_size") or None,
        exp_approx_mode=launch.flag("exp_approx_mode"),
        v_head_dim=launch.number("head_dim_v") or (others or [k])[0].padded[-1],
        **{name: launch.number(name) or None for name in ("q_chunk_size", "k_chunk_size")},
    )
    if grid := launch.numbers("compute_with_storage_grid_size"):
        launch.fields["cores"] = str(abs(math.prod(grid)))
    if any("int" in each.dtype for each in others):  # a page table, or positions
        raise UnsupportedError("the profile does not say how much of its cache it read")
    # An attention sink has one value for each head.
    for mask in [each for each in others[1:] if each.logical[-1] > 1][:1]:
        launch.set(mask_shape=_text(mask.padded), mask_dtype=mask.dtype, mask_memory=mask.memory)
    return "sdpa"


def _decode_attention(launch: _Launch) -> str:
    _attention(launch)
    for name in ("mask_shape", "mask_dtype", "mask_memory", "causal"):
        launch.settings.pop(name, None)
    positions, (q, k, *_) = launch.numbers("cur_pos"), launch.inputs
    if not positions and launch.flag("is_causal") != "0":
        raise UnsupportedError("the profile does not say how much of its cache it read")
    launch.set(q_heads=q.logical[2], context=max(positions) + 1 if positions else k.padded[2])
    return "sdpa_decode"


def _window(launch: _Launch) -> tuple[int, ...]:
    """Sets the window, and returns the images' count, height and width."""
    if launch.flag("is_transpose") == "1":
        raise UnsupportedError(_IS_TRANSPOSED)
    sides = launch.numbers("padding") or [side for side in launch.numbers("pad_hw") for _ in "ab"]
    launch.set(
        kernel=_text(launch.numbers("window_hw")),
        stride=_text(launch.numbers("stride_hw")),
        dilation=_text(launch.numbers("dilation_hw") or (1, 1)),
        padding=_text(sides),
    )
    return *launch.numbers("batch_size"), *launch.numbers("input_hw")


def _windowed(launch: _Launch, channels: int) -> None:
    launch.fields["shape"] = _text((*_window(launch), channels))
    launch.set(cores_nhw=launch.number("num_cores_nhw"), cores_c=launch.number("num_cores_c"))
    launch.settings.pop("layout", None)  # that is the halo's


def _pixels_made(launch: _Launch) -> int:
    """Returns no fewer than the pixels of an ordinary convolution's result, with their padding."""
    (batch, *image), strides = _window(launch), launch.numbers("stride_hw")
    border = 2 * max(launch.numbers("padding") or launch.numbers("pad_hw"))
    sides = (ceil_div(size + border, step) for size, step in zip(image, strides, strict=True))
    page_rows = 0 if launch.has_logical_shapes else PAGE * int(launch.fields["cores"])
    return batch * math.prod(sides) + page_rows


def _convolution(launch: _Launch) -> str:
    _windowed(launch, (launch.numbers("input_tensor_shape") or launch.x.logical)[-1])
    # An older file does not say whether it is transposed, but then its result is larger.
    if _pixels_made(launch) < math.prod(launch.result.logical[:-1]) / 2:
        raise UnsupportedError(_IS_TRANSPOSED)
    launch.takes(launch.inputs[1])
    groups, made = launch.number("groups") or 1, launch.number("output_channels")
    launch.set(
        out_channels=made or launch.result.logical[-1],
        groups=groups,
        bias=launch.flag("has_bias"),
        act_block=launch.pair("act_block_h_ntiles", "act_block_w_ntiles"),
        act_double_buffer=launch.flag("enable_act_double_buffer"),
        weights_double_buffer=launch.flag("enable_weights_double_buffer"),
        packer_l1_acc=launch.flag("packer_l1_acc"),
        activation=next(iter(_functions(launch.all_text)), launch.word("activation")),
    )
    return "conv2d"


def _pool(launch: _Launch) -> str:
    _windowed(launch, launch.x.logical[-1])
    return "avg_pool" if "avg" in launch.word("pool_type") else "max_pool"


def _halo(launch: _Launch) -> str:
    batch, *image = _window(launch)
    launch.set(batch=batch, input_hw=_text(image), logical=_text(launch.x.logical))
    return "halo"


def _group_norm(launch: _Launch) -> str:
    launch.set(groups=launch.number("num_groups"), program_grid=launch.grid())
    return "group_norm"


def _upsample(launch: _Launch) -> str:
    if "bilinear" in launch.word("mode"):
        raise UnsupportedError("Tessella has no kernel for bilinear upsampling")
    sides = list(zip(launch.x.logical[1:3], launch.result.logical[1:3], strict=True))
    if launch.x.is_row_major and any(made % given for given, made in sides):
        raise UnsupportedError("Tessella has no kernel for upsampling by a fraction")
    launch.set(scale=_text(made // given for given, made in sides))
    return "upsample"


def _reduction(launch: _Launch) -> str:
    sizes = enumerate(zip(launch.x.logical, launch.result.logical, strict=True))
    named = {"w": [3], "h": [2], "hw": [2, 3]}.get(launch.word("dim"))
    launch.set(dim=_text(named or [axis for axis, (a, b) in sizes if b < a]))
    return "max" if launch.word("math_op") in ("max", "min") else "sum"


def _running_total(launch: _Launch) -> str:
    if launch.number("dim"):
        raise UnsupportedError("Tessella has only the kernel that goes along the first axis")
    return "cumprod" if "cumprod" in launch.all_text.lower() + launch.code else "cumsum"


def _top_k(launch: _Launch) -> str:
    launch.set(k=launch.number("k") or launch.result.logical[-1])
    return "topk"


def _permute(launch: _Launch) -> str:
    swaps = {"wh": [0, 1, 3, 2], "hc": [0, 2, 1, 3], "cn": [1, 0, 2, 3]}
    order = swaps.get(launch.word("dim")) or launch.numbers("dims")
    if not order:
        raise UnsupportedError("its row does not give the order of its axes")
    if len(order) > 4:
        raise UnsupportedError("the profile gives only four of its axes")
    ones = 4 - len(order)
    order = [*range(ones), *(ones + axis for axis in order)]
    if order == swaps["wh"] and "sharded" in launch.x.memory and not launch.x.is_row_major:
        return "transpose"
    # An older file has only padded shapes, but an axis is padded on one side at most.
    made = dict(zip(order, launch.result.logical, strict=True))
    shape = (min(size, made[axis]) for axis, size in enumerate(launch.x.logical))
    launch.set(dims=_text(order), logical=_text(shape))
    return "permute"


def _moving(op: str) -> Callable[[_Launch], str]:
    def translate(launch: _Launch) -> str:
        launch.is_of_logical_shapes()
        return op

    return translate


def _slice_write(launch: _Launch) -> str:
    launch.set(out_shape=_text(launch.x.logical))
    return "slice"


def _tilize(launch: _Launch) -> str:
    launch.is_of_logical_shapes()
    launch.set(waits=1 if launch.whole_code == "TilizeWithValPadding" else None)  # its name in 2025
    return "tilize"


def _untilize(launch: _Launch) -> str:
    launch.set(logical=_text(launch.result.logical))
    return "untilize"


def _concat(launch: _Launch) -> str:
    launch.takes(launch.inputs[-1])
    sizes = zip(launch.x.padded, launch.result.padded, strict=True)
    axis = next((axis for axis, (a, b) in enumerate(sizes) if b > a), 3)
    launch.set(dim=axis, inputs=len(launch.inputs), out_shape=_text(launch.result.padded))
    return "concat"


def _create_heads(launch: _Launch) -> str:
    launch.set(head_dim=launch.number("head_dim") or launch.result.padded[-1])
    if "decode" in launch.code:
        launch.set(decode=1, batch=launch.result.logical[1])
    elif len(launch.inputs) > 1:  # the keys and the values come apart from the queries
        width = sum(each.padded[-1] for each in launch.inputs)
        launch.fields["shape"] = _text((*launch.x.padded[:-1], width))
    return "create_heads"


def _concat_heads(launch: _Launch) -> str:
    if "decode" in launch.code:
        heads = launch.result.padded[-1] // launch.x.padded[-1]
        launch.set(decode=1, batch=launch.x.logical[1], q_heads=heads)
    return "concat_heads"


def _rotary(launch: _Launch) -> str:
    if "fusedqk" in launch.code:  # the keys go with the queries, on cores of their own
        q, k, table, *_ = launch.inputs
        launch.fields["shape"] = _text((1, q.padded[1] + k.padded[1], *q.padded[2:]))
    else:
        table = launch.inputs[1]
    launch.takes(table)
    launch.set(kernel="llama" if "llama" in launch.code else "hf")
    return "rotary"


def _cache(launch: _Launch) -> str:
    cache, new, *_ = launch.inputs
    launch.takes(cache)
    launch.fields |= {"shape": _text(new.padded), "dtype": new.dtype, "memory": new.memory}
    if "fill" in launch.code + launch.word("op_type"):
        return "fill_cache"
    batch = new.logical[1] if "paged" in launch.code else cache.logical[0]
    launch.set(batch=batch * (2 if "fused" in launch.code else 1), kv_heads=cache.logical[1])
    return "update_cache"


def _embedding(launch: _Launch) -> str:
    launch.takes(launch.inputs[1])
    return "embedding"


def _collective(op: str) -> Callable[[_Launch], str]:
    def translate(launch: _Launch) -> str:
        sizes = math.prod(launch.x.logical), math.prod(launch.result.logical)
        chips = launch.number("ring_size", "num_devices") or max(sizes) // min(sizes)
        launch.fields["chips"] = str(chips)
        # Its `dim` counts the axes that the array has, which may be fewer than the row's four.
        pairs = enumerate(zip(launch.x.logical, launch.result.logical, strict=True))
        axis = next((axis for axis, (a, b) in pairs if a != b), launch.number("dim"))
        topology = launch.word("topology").capitalize()
        launch.set(dim=axis, num_links=launch.number("num_links"), topology=topology)
        return op

    return translate


_BY_CODES: dict[str, Callable[[_Launch], str]] = {
    "unary unaryng eltwiseunary": _unary,
    "binary binaryng eltwisebinary": _binary,
    "typecast": _cast,
    "matmul": _matmul,
    "minimalmatmul": _minimal_matmul,
    "sparsematmul": _sparse_matmul,
    "layernorm": _norm,
    "softmax": _softmax,
    "sdpa scaleddotproductattention": _attention,
    "sdpadecode scaleddotproductattentiondecode": _decode_attention,
    "conv2d optimizedconvnew": _convolution,
    "pool2d maxpool2d": _pool,
    "halo": _halo,
    "groupnorm": _group_norm,
    "upsample": _upsample,
    "reduce fastreducenc": _reduction,
    "accumulation cumsum cumprod": _running_total,
    "topk": _top_k,
    "permute transpose": _permute,
    "reshape reshapeview": _moving("reshape"),
    "slice paddedslice": _moving("slice"),
    "slicewrite": _slice_write,
    "pad": _moving("pad"),
    "move copy clone": _moving("move"),
    "tilize tilizewithvalpadding": _tilize,
    "untilize untilizewithunpadding": _untilize,
    "interleavedtosharded": lambda _: "to_sharded",
    "shardedtointerleaved": lambda _: "to_interleaved",
    "reshard": lambda _: "reshard",
    "concat": _concat,
    "nlpcreateheads nlpcreateqkvheads createqkvheads nlpcreateheadsdecode nlpcreateqkvheadsdecode"
    " nlpcreateheadssegformer nlpcreateheadsvit splitfusedqkvandsplitheads": _create_heads,
    "nlpconcatheads nlpconcatheadsdecode concatenateheads": _concat_heads,
    "rotaryembedding rotaryembeddinghf rotaryembeddingllama rotaryembeddingllamafusedqk": _rotary,
    "updatecache updatekvcache pagedupdatecache pagedfusedupdatecache pagedfillcache": _cache,
    "embedding embeddings": _embedding,
    "allgather allgatherasync": _collective("all_gather"),
    "reducescatter reducescatterasync reducescatterminimalasync": _collective("reduce_scatter"),
    "allreduce allreduceasync": _collective("all_reduce"),
}
_BY_CODE = {code: translate for codes, translate in _BY_CODES.items() for code in codes.split()}


def row_of(timed: Timed, device: Device) -> dict[str, str]:
    """Returns the launch in the columns of a published row.

    Raises:
        UnsupportedError: no row stands for it. The message says why.
    """
    if not (translate := _BY_CODE.get(_plain(timed.code))):
        raise UnsupportedError("Tessella has no such kernel")
    launch = _Launch(timed, device)
    try:
        op = translate(launch)
    except UnsupportedError:
        raise
    except (ArithmeticError, LookupError, ValueError):
        raise UnsupportedError("its row lacks an operand or an attribute") from None
    config = ";".join(f"{name}={value}" for name, value in launch.settings.items())
    return launch.fields | {"op": op, "config": config}
