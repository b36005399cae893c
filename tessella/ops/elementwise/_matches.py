"""Recognises an activation by its values at a few points, and a dropout by its random mask."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tessella.core.graph._algebra import PROBE, arrays, behind, cone, evaluated
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._vocabulary import ELEMENTWISE, SAME, folded

_ACTIVATIONS = {
    "relu": np.maximum(PROBE, 0),
    "relu6": np.clip(PROBE, 0, 6),
    "reciprocal": 1 / PROBE,
    **{name: folded(name, [PROBE]) for name in ("sigmoid", "tanh", "erf", "erfc")},
    "silu": PROBE * folded("sigmoid", [PROBE]),
    "gelu": PROBE * folded("erfc", [-PROBE / np.sqrt(2)]) / 2,
}
_LONGEST_CHAIN = 40
"""JAX 0.12 spells erfc out as a polynomial."""
_TOLERANCES = dict.fromkeys(_ACTIVATIONS, 1e-12) | dict.fromkeys(("erf", "erfc", "gelu"), 5e-3)
"""The last three are spelled with constants, which bfloat16 rounds. Both GELUs pass as one."""
_GATES = ("relu", "silu", "gelu", "gelu_tanh", "sigmoid")


class Chain(NamedTuple):
    """Nodes that one elementwise kernel stands for."""

    name: str
    last: GraphNode
    inputs: list[Value]
    inner: list[GraphNode]
    activation: str | None = None


_Function = tuple[Any, frozenset[GraphNode]]
"""Its value at the probe, and its nodes."""
_Functions = dict[Value, dict[Value, _Function]]
"""Each value as a function of each array that it alone depends on."""


def activations(found: Subject) -> Iterator[Chain]:
    """Each also with the array that it gates, if it does."""
    functions = _functions(found)
    for result, own in functions.items():
        for root, (value, inner) in own.items():
            name = _activation_with(value)
            if not name or not result.producer or _has_spare_ops(name, inner, functions):
                continue
            has_tanh = name == "gelu" and any(each.name == "tanh" for each in inner)
            name = "gelu_tanh" if has_tanh else name
            yield Chain(name, result.producer, [root], list(inner - {result.producer}))
            if name in _GATES and (product := found.only_reader(result)) and product.name == "mul":
                gated = [x for x in arrays(product) if x is not result and x is not root]
                if (
                    gated
                    and gated[0].shape == root.shape
                    and root not in functions.get(gated[0], {})
                ):
                    yield Chain("mul", product, [root, *gated], list(inner), name)


def _functions(found: Subject) -> _Functions:
    functions: _Functions = {}
    for node in found.named(*ELEMENTWISE, *SAME, "call", "integer_pow"):
        if len(node.outputs) != 1 or "int" in node.outputs[0].dtype:
            continue
        options = {x: {x: (PROBE, frozenset()), **functions.get(x, {})} for x in arrays(node)}
        (result,), own = node.outputs, {}
        for root in next(iter(options.values()), {}):
            if root.shape == result.shape and all(root in each for each in options.values()):
                given = [options[x][root][0] if x in options else x.scalar for x in node.inputs]
                inner = frozenset({node}).union(*(each[root][1] for each in options.values()))
                value = evaluated(node, given)
                if np.shape(value) == PROBE.shape and len(inner) <= _LONGEST_CHAIN:
                    own[root] = value, inner
        functions[result] = own
    return functions


def _activation_with(value: Any) -> str | None:
    errors = ((name, abs(value - known).max()) for name, known in _ACTIVATIONS.items())
    name = next((name for name, error in errors if error < _TOLERANCES[name]), None)
    has_floor = name in ("relu", "relu6") and value.min() != 0  # as max(x, 1e-12) has
    return None if has_floor else name


def _has_spare_ops(name: str, inner: frozenset[GraphNode], functions: _Functions) -> bool:
    """Whether a part of the chain is that activation already, as in `gelu(x) + 1e-6`."""
    return any(
        part < inner
        and any(each.name not in SAME for each in inner - part)
        and _activation_with(value) == name
        for node in inner
        for value, part in functions[node.outputs[0]].values()
    )


def dropouts(found: Subject) -> Iterator[Chain]:
    """A comparison of random numbers that selects or multiplies an array, with its rescaling."""
    for bits in found.named("random_bits"):
        noise, pending = set(bits.outputs), list(found.readers[bits.outputs[0]])
        while pending:
            if (node := pending.pop()) is None or len(node.outputs) != 1:
                continue
            others = [each for each in arrays(node) if each not in noise and each.size > 1]
            if not others:
                noise.update(node.outputs)
                pending += found.readers[node.outputs[0]]
            elif len(others) == 1 and node.name in ("select", "mul"):
                inner = cone(node, [], noise)
                if any(each.name == "compare" for each in inner):
                    yield from _rescaled(Chain("dropout", node, others, inner), found)


def _rescaled(chain: Chain, found: Subject) -> Iterator[Chain]:
    (result,), inner = chain.last.outputs, list(chain.inner)
    if chain.inputs[0].shape != result.shape:
        return
    yield chain
    yield chain._replace(inputs=[behind(chain.inputs[0], inner, ("mul", "div"))], inner=inner)
    if (
        (after := found.only_reader(result))
        and after.name in ("mul", "div")
        and len(arrays(after)) == 1
    ):
        yield chain._replace(last=after, inner=[*chain.inner, chain.last])
