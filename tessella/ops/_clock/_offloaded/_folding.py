"""Elementwise StableHLO ops on NumPy values, to learn a scalar or what a chain of ops computes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tessella.ops._clock._hlo import Operation

_erf = np.vectorize(math.erf)
_NUMPY: dict[str, Any] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "abs": np.abs,
    "fma": lambda a, b, c: a * b + c,
    "select": np.where,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
    "negate": np.negative,
    "square": np.square,
    "power": np.power,
    "exponential": np.exp,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "convert": np.positive,
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}


def folded(name: str, operands: Sequence[Any], op: Operation = None) -> Any:
    """The op's value, if it and its operands' values are known here."""
    if name == "compare":
        name = str(op.attributes["comparison_direction"]).rstrip(">")[-2:]
    if name not in _NUMPY or any(each is None for each in operands):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_NUMPY[name](*operands), np.float64)[()]
