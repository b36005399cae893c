"""Finds the chains of ops for which the vendor has one kernel. That changes only their price."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tessella.ops._clock._offloaded._folding import folded
from tessella.ops._clock._offloaded._graph import ELEMENTWISE, View, Work

_PROBE = np.array([-30, -2.75, -1.5, -0.25, 0.5, 1.25, 2.75, 30])
_ACTIVATIONS = {
    "relu": np.maximum(_PROBE, 0),
    "reciprocal": 1 / _PROBE,
    "sigmoid": folded("logistic", [_PROBE]),
    "erf": folded("erf", [_PROBE]),
    "erfc": folded("erfc", [_PROBE]),
    "silu": _PROBE * folded("logistic", [_PROBE]),
    "gelu": _PROBE * folded("erfc", [-_PROBE / np.sqrt(2)]) / 2,
}
_LONGEST_CHAIN = 40
"""JAX 0.12 spells erfc out as a polynomial."""
_TOLERANCES = dict.fromkeys(_ACTIVATIONS, 1e-12) | dict.fromkeys(("erf", "erfc", "gelu"), 5e-3)
"""The last three are spelled with constants, which bfloat16 rounds. Both GELUs pass as one."""


def fused(works: Sequence[Work]) -> list[Work]:
    """The works that are left. The last of each chain stands for it."""
    chains, absorbed = _chains(works), set[Work]()
    for work in reversed(works):
        if work in absorbed:
            continue
        for name, inputs, inner in filter(
            None, (_softmax(work), _activation(work, chains), _scaled_add(work))
        ):
            if _used_only_by(inner, work):
                work.name, work.inputs = name, inputs
                absorbed.update(inner)
                break
    return [work for work in works if work not in absorbed]


_Match = tuple[str, list[View], list[Work]] | None
"""The kernel, its inputs, and the other works that it replaces."""
_Chain = tuple[View, Any, frozenset[Work]]
"""A function of one array: that array, the function's value at the probe, and its works."""


def _used_only_by(inner: Sequence[Work], last: Work) -> bool:
    reads = [view.stored for work in (*inner, last) for view in work.inputs]
    return all(work.result.stored.uses == reads.count(work.result.stored) for work in inner)


def _chains(works: Sequence[Work]) -> dict[Work, list[_Chain]]:
    """Each elementwise work as a function of each array that it alone depends on."""
    chains: dict[Work, list[_Chain]] = {}
    for work in (each for each in works if each.name in ELEMENTWISE):
        options = {
            view: {
                root: (value, inner)
                for root, value, inner in [
                    (view, _PROBE, frozenset[Work]()),
                    *chains.get(view.stored.producer or work, []),
                ]
            }
            for view in work.inputs
            if view.stored.scalar is None
        }
        chains[work] = []
        for root in next(iter(options.values()), {}):
            if root.shape == work.result.shape and all(root in each for each in options.values()):
                values = [
                    options[v][root][0] if v in options else v.stored.scalar for v in work.inputs
                ]
                inner = frozenset({work}).union(*(each[root][1] for each in options.values()))
                value = folded(work.name, values, work.op)
                if value is not None and len(inner) <= _LONGEST_CHAIN:
                    chains[work].append((root, value, inner))
    return chains


def _activation(work: Work, chains: dict[Work, list[_Chain]]) -> _Match:
    for root, value, inner in reversed(chains.get(work, [])):
        if (name := _activation_with(value)) and not _has_spare_ops(name, inner, chains):
            has_tanh = name == "gelu" and any(each.name == "tanh" for each in inner)
            return "gelu_tanh" if has_tanh else name, [root], list(inner - {work})
    return None


def _activation_with(value: Any) -> str | None:
    errors = ((name, abs(value - known).max()) for name, known in _ACTIVATIONS.items())
    return next((name for name, error in errors if error < _TOLERANCES[name]), None)


def _has_spare_ops(name: str, inner: frozenset[Work], chains: dict[Work, list[_Chain]]) -> bool:
    """Whether a part of the chain is that activation already, as in `gelu(x) + 1e-6`."""
    return any(
        part < inner
        and any(each.name != "convert" for each in inner - part)
        and _activation_with(value) == name
        for work in inner
        for _, value, part in chains[work]
    )


def _made_by(view: View, name: str, inner: list[Work]) -> Work | None:
    """The view's producer, through casts and a maximum with a constant, if it has that name."""
    while (work := view.stored.producer) and work.name != name:
        varying = [each for each in work.inputs if not each.stored.is_constant]
        is_floor = work.name == "maximum" and any(e.stored.scalar == -np.inf for e in work.inputs)
        if len(varying) != 1 or not (work.name == "convert" or is_floor):
            return None
        inner.append(work)
        (view,) = varying
    inner += [work] if work else []
    return work


def _softmax(work: Work) -> _Match:
    inner: list[Work] = []
    if work.name != "divide" or not (exp := _made_by(work.inputs[0], "exponential", inner)):
        return None
    total, shift = (
        _made_by(work.inputs[1], "reduce", inner),
        _made_by(exp.inputs[0], "subtract", inner),
    )
    largest = shift and _made_by(shift.inputs[1], "reduce", inner)
    if not (total and shift and largest and _made_by(total.inputs[0], "exponential", inner) is exp):
        return None
    x, last = shift.inputs[0], [len(work.result.shape) - 1]
    over_rows = all(list(each.op.attributes["dimensions"]) == last for each in (total, largest))
    return ("softmax", [x], list(set(inner))) if over_rows and largest.inputs[0] == x else None


def _scaled_add(work: Work) -> _Match:
    if work.name != "add" or work.scope.device.family != "ipu":
        return None
    for a, product in (work.inputs, work.inputs[::-1]):
        if (multiply := product.stored.producer) and multiply.name == "multiply":
            arrays = [view for view in multiply.inputs if max(view.shape, default=1) > 1]
            if len(arrays) == 1:
                return "scaled_add", [a, *arrays], [multiply]
    return None
