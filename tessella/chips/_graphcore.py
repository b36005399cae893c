"""Graphcore's IPUs.

Sources: JIA is Jia et al., arXiv:1912.03413, GUIDE Graphcore's IPU Programmer's Guide, POPLIBS
graphcore/poplibs, TESSELLATE graphcore-research/tessellate-ipu and STACK osmarks/ipu-stack.
"""

import dataclasses
from typing import Any

from tessella.chips._calibration import calibrated
from tessella.chips._description import Device, IpuCosts, Links

_KIB = 1024

# No sync or exchange latency is published for Mk2, so every generation has Mk1's.
COSTS = IpuCosts(
    launch=82,  # fitted: TESSELLATE's add on Bow, less POPLIBS' estimate and the counter read
    launch_gap=0,  # the tiles run one stored program; no host stands between two launches
    counter_read=45,  # TESSELLATE tile_interpreter_hw_primitives.py
    sync=90,  # middle of 60 to 120, derived from JIA tables 4.11 to 4.15
    workers=6,  # GUIDE
    vertex_start=185,  # POPLIBS popopsCycleEstimators.cpp, a float32 binary vertex
    datapath_bytes=8,  # POPLIBS popopsCycleEstimators.hpp
    accumulator_bytes=16,  # POPLIBS reduction/CycleEstimationFunctions.cpp
    combine_workers=400,  # fitted: a float16 LayerNorm row has a fixed cost of 1548 (STACK)
    vertex_steps=(  # POPLIBS popopsCycleEstimators.cpp
        *((name, (3, 3)) for name in ("add", "sub", "mul", "scaled_add", "simple")),
        *((name, (2, 2)) for name in ("scalar", "relu", "row_sum", "copy", "transpose", "gather")),
        *(("cast", (1, 2)), ("div", (10, 21)), ("reciprocal", (6, 15)), ("sqrt", (10, 23))),
        *(("rsqrt", (8, 19)), ("exp", (6, 4)), ("tanh", (12, 4)), ("sigmoid", (12, 6))),
        *(("compare", (7, 9)), ("negate", (2, 2)), ("abs", (10, 20)), ("sign", (9, 9))),
        *((name, (6, 6)) for name in ("floor", "ceil", "round_nearest_afz", "round_nearest_even")),
        *(("log", (12, 4)), ("log_plus_one", (22, 22)), ("exponential_minus_one", (16, 9))),
        *(("cbrt", (31, 21)), ("erf", (82, 52)), ("erfc", (82, 52)), ("asin", (212, 424))),
        *(("power", (624, 1300)), ("remainder", (133, 300)), ("tan", (10200, 22800))),
        *(("sine", (4608, 100)), ("cosine", (4608, 100))),
        ("silu", (15, 9)),  # a sigmoid and a multiply
    ),
    integer_steps=(
        ("add", 7),
        ("div", 277),
        ("remainder", 292),
        ("power", 32),
        ("cast", 2),
    ),  # POPLIBS
    scaled_add_start=189,  # POPLIBS popopsCycleEstimators.cpp
    gelu_start=185,  # assumed equal to any vertex's
    gelu_steps=64,  # POPLIBS: 16 for a vector of float16
    reduction_start=185,  # assumed equal to any vertex's
    column_steps=12,  # POPLIBS reduction/CycleEstimationFunctions.cpp
    reduction_stage=400,  # assumed equal to combining the workers
    amp_rate=64,  # GUIDE; Mk1 has half (JIA 5.1)
    amp_float8_gain=1,  # STACK: 2 on the C600, which alone has FP8
    amp_start=185,  # assumed equal to any vertex's
    amp_block=160,  # STACK, ipu-codegen's cost.rs
    exchange_rate=4,  # JIA 4.1.6
    exchange_latency=122,  # derived: one word between two tiles takes 213 with its sync (JIA 4.1)
)

_OWN_COSTS: dict[str, dict[str, Any]] = {"gc2": {"amp_rate": 32}, "c600": {"amp_float8_gain": 2}}
_LINK_LATENCY = 0.524e-6  # JIA 4.1, between neighbours; assumed for every generation


def _ipu(
    name: str,
    architecture: str,
    tiles: int,
    clock_hz: float,
    memory: int,
    reserved: int = 0,
    *,
    link_speed: float,
    pod: int,
) -> Device:
    return Device(
        name=name,
        family="ipu",
        architecture=architecture,
        num_tiles=tiles,
        clock_hz=clock_hz,
        tile_memory=memory,
        dtypes=("float32", "float16"),
        _reserved_memory=reserved,
        _float8_dtypes=("float8_e4m3fnuz", "float8_e5m2fnuz") if name == "c600" else (),
        _costs=calibrated(dataclasses.replace(COSTS, **_OWN_COSTS.get(name, {})), "IPU"),
        _links=Links(
            count=1,
            rate=link_speed / clock_hz,
            page_start=0,
            latency=round(_LINK_LATENCY * clock_hz),
            most_chips=pod,
        ),
    )


# Link speeds are in bytes a second, one way, to one neighbour. Mk1's is measured between cards
# (JIA 4.1). The others are derived from nominal totals over both directions: 2 Tbit/s for the four
# chips of a Bow-2000, and 1 Tbit/s for a C600 and its two neighbours (bytedance/ByteMLPerf).
# The chips' own figures are from JIA, GUIDE, the Bow-2000 datasheet and STACK, in that order.
CARDS = (
    _ipu("gc2", "IPU Mk1", 1216, 1.6e9, 256 * _KIB, 8 * _KIB, link_speed=27.7e9, pod=16),
    _ipu("gc200", "IPU Mk2", 1472, 1.33e9, 624 * _KIB, link_speed=31.25e9, pod=64),
    _ipu("bow", "IPU Mk2", 1472, 1.85e9, 624 * _KIB, link_speed=31.25e9, pod=64),
    _ipu("c600", "IPU21", 1472, 1.5e9, 624 * _KIB, link_speed=31.25e9, pod=8),
)
