"""ttnn's unary functions.

Their recipes are not known, so for bfloat16 they are tables of all 65,536 results. `_tables.npz`
has those of ttnn 0.76.0 on ttsim 1.10.0, both unmodified, with SFPLOADMACRO disabled and kernels
compiled by a repackaged SFPI 7.67.0. The host had made every NaN 0x7FC0. A name without a chip is
the same on both. Each entry is stored as its difference from the one before, which packs better.
"""

import functools
import importlib.resources

import numpy as np

from tessella.numerics._alu import Values
from tessella.numerics._smooth_functions import activated_exactly
from tessella.numerics.tensix._compute import ComputeUnits
from tessella.numerics.tensix._rounding import packed

TABULATED = (
    *("exp", "exp_approx", "gelu", "gelu_approx", "gelu_tanh"),
    *("reciprocal", "sigmoid", "silu", "sqrt", "tanh"),
    *("log", "log2", "log1p", "exp2", "expm1", "rsqrt", "cbrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"),
    *("softplus", "mish", "elu", "hardswish", "hardsigmoid"),
)
"""They have ttnn's names."""


def looked_up(compute: ComputeUnits, name: str, x: Values) -> Values:
    """Of bfloat16 values."""
    alu = compute.alu
    table = alu.xp.asarray(_table(name, "wormhole" if compute.unit.is_wormhole else "blackhole"))
    found = table[alu.bitcast(x, np.int32) >> 16 & 0xFFFF]
    return alu.bitcast(found.astype(np.int32) << 16, np.float32)


def activated(compute: ComputeUnits, name: str | None, dst: Values) -> Values:
    """Inside another kernel. On a 32-bit Dst, the true function stands in for ttnn's."""
    alu = compute.alu
    if name in TABULATED and (name == "gelu_approx" or not compute.unit.fp32_accumulate):
        return looked_up(compute, name, packed(alu, dst, "bfloat16"))
    return activated_exactly(alu, name, dst)


@functools.cache
def _table(name: str, chip: str) -> np.ndarray:
    path = importlib.resources.files(__package__) / "_tables.npz"
    with path.open("rb") as file, np.load(file) as tables:
        return np.cumsum(tables[name if name in tables else f"{name}.{chip}"], dtype=np.uint16)
