"""Proves that elementwise nodes are an activation, by trying them on the whole number line.

They are tried on every bfloat16 number and on a float32 number between each two. Wherever one of
their comparisons or sums changes its sign, the search closes in on that float32 number, so that a
threshold cannot hide between the others.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._vocabulary import RETURNED, SAME, folded


def _tanh_gelu(x: np.ndarray) -> Any:
    return x * folded("sigmoid", [math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)])


ACTIVATIONS: dict[str, Callable[[np.ndarray], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: folded("sigmoid", [x]),
    "tanh": np.tanh,
    "erf": lambda x: folded("erf", [x]),
    "erfc": lambda x: folded("erfc", [x]),
    "silu": lambda x: x * folded("sigmoid", [x]),
    "gelu": lambda x: x * folded("erfc", [-x / math.sqrt(2)]) / 2,
    "gelu_tanh": _tanh_gelu,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
_ALGEBRAIC = ("relu", "relu6", "reciprocal")
_WITH_CONSTANTS = ("erf", "erfc", "gelu", "gelu_tanh")
"""These are spelled with irrational numbers, which people and dtypes round."""
_TYPED_DIGITS = 2e-5
_ROUNDING, _CANCELLATION, _FLOAT32_CANCELLATION = 2.0**-20, 1e-15, 1e-5
_FAR = 128
"""From here on, every activation has reached its limit or its asymptote in float32."""
_SWITCHES = ("add", "sub", "compare", "maximum", "minimum", "clamp")
_MOST_SWITCHES, _PARTS = 256, 256
_LEAST_NORMAL, _INFINITY, _BFLOAT16_STEP = 0x0080_0000, 0x7F80_0000, 1 << 16
"""These are bits of float32. XLA flushes subnormal numbers to zero."""


class _Evaluation(NamedTuple):
    """An earlier step's result, or x, which is at place 0."""

    place: int


class _Step(NamedTuple):
    name: str
    params: tuple[tuple[str, Any], ...]
    operands: tuple[_Evaluation | float, ...]


def is_activation(name: str, x: Value, nodes: Iterable[GraphNode], result: Value) -> bool:
    """Returns whether the nodes make that activation of x, but for rounding."""
    steps: list[_Step] = []
    results = {x: _Evaluation(0)}

    def operand(value: Value) -> _Evaluation | float:
        if value.scalar is not None:
            return value.scalar
        if value not in results and (node := value.producer):
            name, operands = node.name, tuple(map(operand, node.inputs))
            params = tuple(each for each in node.params.items() if each[0] in ("y", "direction"))
            if name == "cast" and value.dtype == "bool":
                name, params, operands = "compare", (("direction", "NE"),), (*operands, 0.0)
            if name in (*SAME, RETURNED):
                return operands[0]
            steps.append(_Step(name, params, operands))
            results[value] = _Evaluation(len(steps))
        return results[value]

    operand(result)
    dtypes = {each.outputs[0].dtype for each in nodes if "float" in each.outputs[0].dtype}
    slack = max([_TYPED_DIGITS, *(float(jnp.finfo(each).eps) / 4 for each in dtypes)])
    return steps == [_Step(name, (), (results[x],))] or _holds(name, tuple(steps), slack)


@functools.lru_cache(maxsize=1024)
def _holds(name: str, steps: Sequence[_Step], slack: float) -> bool:
    with np.errstate(all="ignore"):
        if not _keeps_nan(name, steps):
            return False
        ranks = _number_line()
        x = _numbers(ranks[0, ::2])
        if not _agrees_in_float32(name, steps, slack, x[abs(x) < _FAR]):
            return False
        while ranks.size:
            values = _run(steps, _numbers(ranks), np.float64)
            if len(ranks) > _MOST_SWITCHES or not _agrees(name, values, slack):
                return False
            ranks = _closer(ranks, _switches(steps, values))
    return True


def _number_line() -> np.ndarray:
    """Returns float32 numbers by their ranks, which are their bits with the sign in front."""
    coarse = np.arange(_LEAST_NORMAL, _INFINITY, _BFLOAT16_STEP)
    between = coarse + np.random.default_rng(0).integers(1, _BFLOAT16_STEP, coarse.shape)
    positive = np.append(np.stack([coarse, between], 1), _INFINITY)
    return np.concatenate([-positive[::-1], [0, 0, 0], positive])[None]


def _numbers(ranks: np.ndarray) -> np.ndarray:
    magnitudes = abs(ranks).astype(np.uint32).view(np.float32).astype(np.float64)
    return np.where(abs(ranks) < _LEAST_NORMAL, 0, np.copysign(magnitudes, ranks))


def _run(steps: Sequence[_Step], x: np.ndarray, dtype: type) -> list[np.ndarray]:
    values = [x]
    for name, params, operands in steps:
        made = folded(name, _read(operands, values), dict(params))
        values.append(made.astype(dtype, copy=False).astype(np.float64, copy=False))
    return values


def _read(operands: Sequence[_Evaluation | float], values: Sequence[np.ndarray]) -> list[Any]:
    return [values[each.place] if isinstance(each, _Evaluation) else each for each in operands]


def _keeps_nan(name: str, steps: Sequence[_Step]) -> bool:
    """Returns whether it has no guard against NaN. `where(x > 0, x, 0)` is a ReLU all the same."""
    y = _run(steps, np.array([np.nan]), np.float64)[-1]
    tests_equality = any(dict(each.params).get("direction") in ("EQ", "NE") for each in steps)
    return bool(np.isnan(y) or (name in ("relu", "relu6") and y == 0 and not tests_equality))


def _agrees(name: str, values: Sequence[np.ndarray], slack: float) -> bool:
    x, y = values[0], values[-1]
    wanted = ACTIVATIONS[name](x)
    allowed = _ROUNDING * abs(wanted) + _from_constants(name, x, slack)
    if name not in _ALGEBRAIC:
        allowed += _CANCELLATION * (1 + abs(x))
    # No allowance may hide a floor or a ceiling, however far out that is.
    near, far = y.astype(np.float32), wanted.astype(np.float32)
    is_right = np.where(
        (abs(x) < _FAR) | (name in _ALGEBRAIC),
        (y == wanted) | ((abs(y - wanted) <= allowed) & np.isfinite(wanted)),
        (near == far) | ((abs(near - far) <= np.spacing(abs(far))) & (far != 0) & (abs(far) != 1)),
    )
    return bool(np.all(is_right | np.isnan(wanted) | _has_overflowed(values)))


def _agrees_in_float32(name: str, steps: Sequence[_Step], slack: float, x: np.ndarray) -> bool:
    """Large terms that cancel can round on purpose, which float64 would not show."""
    values, wanted = _run(steps, x, np.float32), ACTIVATIONS[name](x)
    allowed = _FLOAT32_CANCELLATION * (1 + abs(wanted)) + _from_constants(name, x, slack)
    is_right = (values[-1] == wanted) | (abs(values[-1] - wanted) <= allowed)
    return bool(np.all(is_right | _has_overflowed(values)))


def _from_constants(name: str, x: np.ndarray, slack: float) -> Any:
    """Returns how far constants with that relative error can move the activation."""
    if name not in _WITH_CONSTANTS:
        return 0
    envelope = slack * np.exp(-x * x / 4)
    return envelope * abs(x) if name in ("gelu", "gelu_tanh") else envelope


def _has_overflowed(values: Sequence[np.ndarray]) -> Any:
    """Returns where an infinity has led to a NaN, as in `exp(x) / (1 + exp(x))`."""
    return np.isnan(values[-1]) & functools.reduce(np.logical_or, map(np.isinf, values))


def _switches(steps: Sequence[_Step], values: Sequence[np.ndarray]) -> np.ndarray:
    """Returns whether some sum or comparison has another sign at the next number."""
    changes = np.zeros_like(values[0][:, 1:], bool)
    for name, _, operands in (each for each in steps if each.name in _SWITCHES):
        given = _read(operands, values)
        for a, b in itertools.pairwise(given):
            is_above = np.broadcast_to(a > (-b if name == "add" else b), values[0].shape)
            changes |= is_above[:, 1:] != is_above[:, :-1]
    return changes


def _closer(ranks: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Returns a row of numbers for each such step, unless no normal number lies within it."""
    low, high = ranks[:, :-1][changes], ranks[:, 1:][changes]
    is_open = (high - low > 1) & (np.maximum(abs(low), abs(high)) > _LEAST_NORMAL)
    return np.linspace(low[is_open], high[is_open], _PARTS + 1, axis=1).astype(np.int64)
