"""What the stock kernels' work costs on each family."""

import math

from tessella._integers import ceil_div
from tessella.chips._description import PAGE, IpuCosts, TensixCosts
from tessella.chips._formats import size_in_bytes
from tessella.sim._program import Operate, Stores

SIMPLE = (
    *("maximum", "minimum", "compare", "select", "clamp", "negate", "abs", "sign", "floor", "ceil"),
    *("and", "or", "xor", "not", "is_finite", "round_nearest_even", "round_nearest_afz"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
)
"""Elementwise ops that cost alike, unless a chip lists one."""
POLYNOMIALS = {
    "log": 10, "log_plus_one": 13, "exponential_minus_one": 15, "erf": 12, "erfc": 14, "sine": 14,
    "cosine": 14, "tan": 20, "asin": 18, "cbrt": 16, "power": 24, "remainder": 12, "fma": 5,
    "random": 8, "softplus": 14, "mish": 20, "elu": 15, "hardswish": 3, "hardsigmoid": 2,
}  # fmt: skip
"""Functions of which no timing is published, each with the multiply-adds that are assumed for it:
those of its range reduction and of a polynomial that is good for bfloat16."""
_MOVES = ("copy", "gather", "transpose")
_ON_MATRIX_UNIT = ("add", "sub", "mul", "reduce", *_MOVES, "quantize")
"""The packer quantises."""
_AMP_PRODUCTS = 16 * 16
_WHOLE_COSTS = {
    "sequential": "scalar_store",  # on a RISC-V core, at the pace of its stores
    "scan": "scalar_compare",
    "sort": "sfpu_sort",
    "merge": "sfpu_merge",
    "tilize": "tilize_page",
    "pool": "pool_page",
}


def tensix_cycles(costs: TensixCosts, work: Operate) -> int:
    """Unpacking, the matrix unit and packing overlap. The vector unit waits for its operands."""
    if work.operation in _WHOLE_COSTS:
        return work.pages * int(getattr(costs, _WHOLE_COSTS[work.operation]))
    each = [size_in_bytes(PAGE**2, dtype) / costs.unpack_rate for dtype in work.inputs]
    pack = size_in_bytes(PAGE**2, work.output) / costs.pack_rate / work.depth if work.output else 0
    if work.operation == "matmul":
        busy = max(*each[:-1], each[-1] / work.reuse, work.phases * costs.matmul_phase)
        return math.ceil(work.pages * (max(busy, pack) + costs.matmul_spill / work.depth))
    if work.operation in _ON_MATRIX_UNIT:
        phase = {"mul": costs.multiply_phase, "reduce": costs.reduce_phase}
        busy = max(sum(each), work.phases * phase.get(work.operation, 0))
    else:
        busy = sum(each) + sfpu_cycles(costs, work.operation)
    return math.ceil(work.pages * (max(busy, pack) + costs.page_overhead))


def sfpu_cycles(costs: TensixCosts, name: str) -> int:
    """Returns what one call of the vendor's library takes on the vector unit, for a page."""
    if name in POLYNOMIALS:
        return POLYNOMIALS[name] * costs.sfpu_step
    if name == "column_rsqrt":  # of the two faces that hold a statistic
        return costs.sfpu_rsqrt // 2
    name = (
        "simple"
        if name in (*SIMPLE, "relu", "relu6")
        else "binary"
        if name == "scaled_add"
        else name
    )
    return int(getattr(costs, f"sfpu_{name}"))


def tensix_store_cycles(costs: TensixCosts, stores: Stores) -> int:
    each = {
        "row": costs.row_fill,
        "scalar": costs.scalar_fill,
        "column": PAGE**2 * costs.scalar_store,
    }
    return stores.pages * each[stores.broadcast]


def quantising_steps(stored: str) -> int:
    """For a vector of float32 on an IPU: its share of the amax, then scaling it and a cast."""
    return 0 if "|" not in stored else {1: 3, 2: 0, 4: 1}[size_in_bytes(1, stored)]


def ipu_cycles(costs: IpuCosts, work: Operate) -> int:
    """A loop takes some steps for each vector of a worker's share."""
    element = size_in_bytes(1, work.inputs[0])
    vector, start = max(costs.datapath_bytes // element, 1), costs.vertex_start
    match work.operation:
        case "matmul":
            rate = costs.amp_rate // (4 if element > 2 else 2 if work.output == "float32" else 1)
            rate *= costs.amp_float8_gain if element == 1 else 1
            return costs.amp_start + work.depth * (
                costs.amp_block + work.pages * _AMP_PRODUCTS // rate
            )
        case "combine":  # Poplibs' second stage, over the workers' partial sums
            return costs.reduction_stage * (1 if work.pages == 1 else 3)
        case "statistic":
            return costs.combine_workers
        case "column_sum":
            vector, start = 2 * vector, costs.reduction_start
            steps = costs.column_steps + 2 * work.depth
        case "gelu" | "gelu_tanh" | "gelu_approx":
            vector, start, steps = 4 * vector, costs.gelu_start, costs.gelu_steps * element / 2
        case "quantize":
            steps = (1 + quantising_steps(work.output or "")) * vector / 2
        case "sequential":  # on one worker
            return costs.vertex_start * work.starts + costs.workers * work.pages
        case name if "float" not in work.inputs[0] and name not in _MOVES:
            integer_table = dict(costs.integer_steps)
            vector, steps = 1, integer_table.get(name, integer_table["add"])
        case name:
            table = dict(costs.vertex_steps)
            steps = table.get(name, table["simple" if name in (*SIMPLE, "relu6") else "tanh"])[
                element <= 2
            ]
            starts = {"scaled_add": costs.scaled_add_start, "row_sum": costs.reduction_start}
            start = starts.get(name, start)
    return start * work.starts + math.ceil(
        costs.workers * steps * ceil_div(ceil_div(work.pages, costs.workers), vector)
    )
