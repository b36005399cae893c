"""Evaluates expressions in ordinary, differentiable `jax.numpy`, for higher derivatives."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from tessella.chips._formats import value_dtype
from tessella.numerics._expression import Extent, Node, Operation, ancestry


def evaluate_smoothly(
    results: Sequence[tuple[Node, str]],
    operands: Mapping[str, jax.Array],
    *,
    shape: tuple[int, ...],
    group_axes: int,
    chip_axes: tuple[str, ...],
) -> list[jax.Array]:
    """As `evaluate_exactly`, but in XLA's own order and with its own root.

    Args:
        chip_axes: the mesh axes over which each row is spread.
    """
    row_axes = tuple(range(group_axes, len(shape) - 1))
    rules: dict[Operation, Callable[..., jax.Array]] = {
        "input": lambda node: operands[node.name].astype(jnp.float32),
        "constant": lambda node: jnp.float32(node.value),
        "copy": lambda node, a: a,
        "transpose": lambda node, a: a,
        "add": lambda node, a, b: a + b,
        "sub": lambda node, a, b: a - b,
        "mul": lambda node, a, b: a * b,
        "rsqrt": lambda node, a: jax.lax.rsqrt(a),
        "round": lambda node, a: a.astype(value_dtype(node.dtype)).astype(jnp.float32),
        "row_mean": lambda node, a: jax.lax.pmean(a.mean(-1, keepdims=True), chip_axes),
        "column_sum": lambda node, a: a.sum(row_axes, keepdims=True),
    }
    values: dict[Node, jax.Array] = {}
    for node in ancestry(node for node, _ in results):
        value = rules[node.operation](node, *(values[argument] for argument in node.arguments))
        values[node] = jnp.broadcast_to(value, shape) if node.extent == Extent.FULL else value
    return [values[node].astype(value_dtype(dtype)) for node, dtype in results]
