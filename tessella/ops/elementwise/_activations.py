"""Recognises an activation, however it is spelled, by its values at a few points."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tessella.core.graph._graph import GraphNode, Match, Value
from tessella.core.graph._vocabulary import ELEMENTWISE, folded

_PROBE = np.array([-30, -2.75, -1.5, -0.25, 0.5, 1.25, 2.75, 30])
_ACTIVATIONS = {
    "relu": np.maximum(_PROBE, 0),
    "reciprocal": 1 / _PROBE,
    "sigmoid": folded("sigmoid", [_PROBE]),
    "erf": folded("erf", [_PROBE]),
    "erfc": folded("erfc", [_PROBE]),
    "silu": _PROBE * folded("sigmoid", [_PROBE]),
    "gelu": _PROBE * folded("erfc", [-_PROBE / np.sqrt(2)]) / 2,
}
_LONGEST_CHAIN = 40
"""JAX 0.12 spells erfc out as a polynomial."""
_TOLERANCES = dict.fromkeys(_ACTIVATIONS, 1e-12) | dict.fromkeys(("erf", "erfc", "gelu"), 5e-3)
"""The last three are spelled with constants, which bfloat16 rounds. Both GELUs pass as one."""


_Chain = tuple[Value, Any, frozenset[GraphNode]]
"""A function of one array: that array, the function's value at the probe, and its nodes."""
_Chains = dict[GraphNode, list[_Chain]]


def activations(nodes: Sequence[GraphNode]) -> Iterator[Match]:
    chains = _chains(nodes)
    for node, own in chains.items():
        for root, value, inner in reversed(own):
            if (name := _activation_with(value)) and not _has_spare_ops(name, inner, chains):
                has_tanh = name == "gelu" and any(each.name == "tanh" for each in inner)
                yield Match(node, [root], list(inner - {node}), "gelu_tanh" if has_tanh else name)
                break


def _chains(nodes: Sequence[GraphNode]) -> _Chains:
    """Each elementwise node as a function of each array that it alone depends on."""
    chains: _Chains = {}
    for node in (each for each in nodes if each.name in ELEMENTWISE):
        options = {
            x: {
                chain[0].view: chain
                for chain in [(x, _PROBE, frozenset()), *chains.get(x.stored.producer or node, [])]
            }
            for x in node.inputs
            if x.stored.scalar is None
        }
        chains[node] = []
        for view, (root, *_) in next(iter(options.values()), {}).items():
            if view.shape == node.outputs[0].view.shape and all(
                view in e for e in options.values()
            ):
                given = [
                    options[x][view][1] if x in options else x.stored.scalar for x in node.inputs
                ]
                inner = frozenset({node}).union(*(each[view][2] for each in options.values()))
                value = folded(node.name, given, node.params)
                if value is not None and len(inner) <= _LONGEST_CHAIN:
                    chains[node].append((root, value, inner))
    return chains


def _activation_with(value: Any) -> str | None:
    errors = ((name, abs(value - known).max()) for name, known in _ACTIVATIONS.items())
    return next((name for name, error in errors if error < _TOLERANCES[name]), None)


def _has_spare_ops(name: str, inner: frozenset[GraphNode], chains: _Chains) -> bool:
    """Whether a part of the chain is that activation already, as in `gelu(x) + 1e-6`."""
    return any(
        part < inner
        and any(each.name != "cast" for each in inner - part)
        and _activation_with(value) == name
        for node in inner
        for _, value, part in chains[node]
    )
