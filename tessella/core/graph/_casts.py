"""Tells the casts that a fused kernel may leave out from those that are part of the function.

A kernel keeps its own precision inside. So it may drop a cast to a type that holds all that its
operands can be, as when a bfloat16 model works in float32 for a few steps. Any other cast rounds
on purpose, or at least visibly, and has to stay.
"""

from collections.abc import Collection, Iterable, Iterator

import jax.numpy as jnp

from tessella.core.graph._algebra import VIEWS, behind
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._vocabulary import holds


def rounds(nodes: Iterable[GraphNode], *dtypes: str) -> bool:
    """Returns whether a node makes an array of floats that holds none of these dtypes.

    Arithmetic in fewer than 16 bits always counts as rounding.
    """
    made = (x for node in nodes for x in node.outputs if x.scalar is None and "float" in x.dtype)
    return any(
        jnp.finfo(each).bits < 16 or not any(holds(each, dtype) for dtype in dtypes)
        for each in {x.dtype for x in made}
    )


def behind_exactly(value: Value, inner: list[GraphNode], names: Collection[str] = VIEWS) -> Value:
    """Works as `behind` does, but stops at a cast that makes floats, unless it loses nothing."""
    path: list[GraphNode] = []
    source = behind(value, path, names)
    dtype = source.dtype
    for place in reversed(range(len(path))):
        (made,) = path[place].outputs
        if "float" in made.dtype and not (holds(made.dtype, dtype) and dtype == source.dtype):
            source, path, dtype = made, path[:place], made.dtype
        elif "float" not in made.dtype:
            dtype = made.dtype
    inner += path
    return source


def followers(node: GraphNode, found: Subject) -> Iterator[tuple[GraphNode, Value]]:
    """Yields each node that alone reads the one before, once and whole, with what it reads.

    A kernel that takes these over rounds only its result. So they end before one that would
    widen again what the function has rounded, or that has the values of another kernel.
    """
    dtypes = [behind_exactly(x, [], ("cast",)).dtype for x in node.inputs]
    y, taken = node.outputs[0], [node]
    while (after := found.only_reader(y)) and after.inputs.count(y) == len(after.outputs) == 1:
        (result,) = after.outputs
        if result.size != y.size or "float" not in result.dtype or after.bound is not node.bound:
            return
        if rounds(taken, result.dtype, *dtypes):
            return
        yield after, y
        y, taken = result, [*taken, after]
