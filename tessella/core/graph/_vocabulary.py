"""The names of nodes, and what the elementwise ones compute.

An elementwise node is named as its stock kernel is, and any other as its `lax` primitive is, with
that primitive's parameters. But every call is a `call`, every reduction a `reduce` over `axes`, and
every comparison a `compare` with a `direction`; `select` takes its true case first.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tessella.sim.machines._stock_prices import SIMPLE

_OWN_KERNELS = (
    *("add", "sub", "mul", "div", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "erfc", "cbrt"),
    *("asin", "tan", "sigmoid", "power", "remainder", "sine", "cosine", "cast", "log_plus_one"),
    *("exponential_minus_one", *SIMPLE),
)
ELEMENTWISE = {
    **{name: name for name in _OWN_KERNELS},
    **dict.fromkeys(("population_count", "clz", "nextafter", "reduce_precision", "iota"), "simple"),
    **dict.fromkeys(("acos", "atan", "atan2", "asinh", "acosh", "atanh", "erf_inv"), "asin"),
    **dict.fromkeys(("square", "one_minus_square", "fma", "fmuladd", "mulhi"), "mul"),
    **dict.fromkeys(("exp2", "sinh", "cosh"), "exp"),
    **dict.fromkeys(("complex", "real", "imag"), "simple"),
    "add_any": "add",
    "log2": "log",
}
"""The kernel that each is priced as."""
COPIES = (
    *("copy", "slice", "dynamic_slice", "dynamic_update_slice", "concatenate", "pad", "rev"),
    *("tile", "split", "stack", "unstack", "broadcast_in_dim", "reshape"),
)
"""Those that only rearrange, where they are no view."""
ON_DATA = ("dot_general", "gather", "convolution", "conv_general_dilated")
"""These take a kernel even for constants. The compiler works out masks and the like."""
COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "collective_permute", "all_to_all"),
    *("collective_broadcast", "psum", "psum_invariant", "all_gather_invariant", "ppermute"),
    *("pmax", "pmin"),
)
"""The clock prices these itself, and never takes them for work that is done at loading."""
COMMUTATIVE = ("add", "add_any", "mul")
FUSED_ACTIVATIONS = ("relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
"""Those that a matmul or a convolution can end with."""

RESHAPES = ("reshape", "squeeze", "transpose", "broadcast_in_dim")
"""Those that give every element of one array, under other indices."""
SAME = ("cast", "stop_gradient", "copy", "sharding_constraint")
"""Those that give one array again, rounding aside."""
FREE_CAST, WRITTEN_CAST = "free_cast", "written_cast"
"""A cast that its readers do themselves, and one that its operand's maker does."""
RETURNED = "returned"
"""A call whose nodes have been put before it. It hands on their result."""

_ERF_IS_ONE = 6


def _erf(x: Any) -> Any:
    """Calls Python's function only where the result is neither linear in x nor rounded to 1."""
    x = np.asarray(x, np.float64)
    y = np.where(abs(x) < _ERF_IS_ONE, x * (2 / math.sqrt(math.pi)), np.sign(x))
    is_curved = (abs(x) > 1e-8) & (abs(x) < _ERF_IS_ONE)
    y[is_curved] = list(map(math.erf, x[is_curved].tolist()))
    return y


_NUMPY: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("add", "maximum", "minimum", "abs", "square", "power")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "tanh", "sqrt", "sign", "floor")},
    **{name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
    **dict.fromkeys((*SAME, RETURNED), np.asarray),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "select": np.where,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "negate": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "log_plus_one": np.log1p,
    "exponential_minus_one": np.expm1,
    "is_finite": np.isfinite,
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def folded(name: str, operands: Sequence[Any], params: Any = None, dtype: type = np.float64) -> Any:
    """The node's value, if it and its operands' values are known here."""
    if name == "integer_pow":
        name, operands = "power", [*operands, float(params["y"])]
    name = params["direction"] if name == "compare" else name
    if name not in _NUMPY or any(each is None for each in operands):
        return None
    if name == "select" and len(operands) != 3:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_NUMPY[name](*operands), dtype)[()]


def in_dtype(value: Any, dtype: str) -> Any:
    """Returns the numbers that an array of that dtype would hold. None if they are complex."""
    if "complex" in dtype:
        return None
    with np.errstate(all="ignore"):
        whole = np.asarray(value).astype(np.int64) if "int" in dtype else np.asarray(value)
        return whole.astype(jnp.dtype(dtype)).astype(np.float64)[()]


@functools.cache
def holds(wide: str, narrow: str) -> bool:
    """Returns whether every value of the second dtype is one of the first."""
    if wide == narrow or narrow == "bool":
        return True
    if "float" not in wide or "float" not in narrow:
        return False
    a, b = jnp.finfo(wide), jnp.finfo(narrow)
    return bool(a.nmant >= b.nmant and float(a.max) >= float(b.max) and a.minexp <= b.minexp)
