"""Finds activations, and recognises a dropout by its random mask."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tessella.core.graph._algebra import arrays, behind, cone
from tessella.core.graph._casts import rounds
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._vocabulary import ELEMENTWISE, RETURNED, SAME, folded
from tessella.ops.elementwise._proof import ACTIVATIONS, is_activation

_PROBE = np.array([-30, -2.75, -1.5, -0.25, 0.5, 1.25, 2.75, 30])
"""A function's values here are a quick filter: they say which activation to try to prove."""
_AT_PROBE = np.stack([function(_PROBE) for function in ACTIVATIONS.values()])
_NEAR = 5e-3
_LONGEST_CHAIN = 40
"""JAX 0.12 spells erfc out as a polynomial."""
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
            name = _proved_name(value, root, inner, result)
            if not name or not result.producer:
                continue
            yield Chain(name, result.producer, [root], list(inner - {result.producer}))
            if name in _GATES and (product := found.only_reader(result)) and product.name == "mul":
                gated = [x for x in arrays(product) if x is not result and x is not root]
                if (
                    gated
                    and gated[0].shape == root.shape
                    and root not in functions.get(gated[0], {})
                    and not rounds(inner, root.dtype)
                ):
                    yield Chain("mul", product, [root, *gated], list(inner), name)


def _functions(found: Subject) -> _Functions:
    functions: _Functions = {}
    for node in found.named(*ELEMENTWISE, *SAME, RETURNED, "integer_pow"):
        if len(node.outputs) != 1 or not _is_real(node.outputs[0]):
            continue
        options = {x: {x: (_PROBE, frozenset()), **functions.get(x, {})} for x in arrays(node)}
        (result,), own = node.outputs, {}
        for root in next(iter(options.values()), {}):
            is_alike = root.shape == result.shape and "float" in root.dtype
            if is_alike and all(root in each for each in options.values()):
                given = [options[x][root][0] if x in options else x.scalar for x in node.inputs]
                inner = frozenset({node}).union(*(each[root][1] for each in options.values()))
                value = folded(node.name, given, node.params)
                if np.shape(value) == _PROBE.shape and len(inner) <= _LONGEST_CHAIN:
                    own[root] = value, inner
        functions[result] = own
    return functions


def _is_real(value: Value) -> bool:
    return "float" in value.dtype or value.dtype == "bool"


def _proved_name(at_probe: Any, x: Value, nodes: frozenset[GraphNode], result: Value) -> str | None:
    """Returns the activation that the nodes are proved to make of x, if there is one."""
    are_near = abs(_AT_PROBE - at_probe).max(1) < _NEAR
    names = list(itertools.compress(ACTIVATIONS, are_near))
    # Only the result may be rounded, since the kernel can write it in any format.
    before_the_end = nodes - {result.producer} if _is_cast(result) else nodes
    if not names or "float" not in result.dtype or rounds(before_the_end, x.dtype):
        return None
    # In 16 bits, both forms of GELU may be within rounding of the nodes.
    if any(each.name in ("tanh", "sigmoid") for each in nodes):
        names.reverse()
    return next((name for name in names if is_activation(name, x, nodes, result)), None)


def _is_cast(value: Value) -> bool:
    return bool(value.producer and value.producer.name == "cast")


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
