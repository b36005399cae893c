"""Evaluates expressions in ordinary, differentiable `jax.numpy`, for higher derivatives."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from tessella.numerics._expression import Extent, Node, ancestry


def evaluate_smoothly(
    results: Sequence[tuple[Node, str]],
    operands: Mapping[str, jax.Array],
    *,
    shape: tuple[int, ...],
    group_axes: int,
) -> list[jax.Array]:
    """As `evaluate_exactly`, but in XLA's own order and with its own root."""
    values: dict[Node, jax.Array] = {}
    for node in ancestry(node for node, _ in results):
        arguments = [values[argument] for argument in node.arguments]
        match node.operation, *arguments:
            case ("input",):
                value = operands[node.name].astype(jnp.float32)
            case ("constant",):
                value = jnp.float32(node.value)
            case "copy", a:
                value = a
            case "add", a, b:
                value = a + b
            case "sub", a, b:
                value = a - b
            case "mul", a, b:
                value = a * b
            case "rsqrt", a:
                value = jax.lax.rsqrt(a)
            case "round", a:
                value = a.astype(node.dtype).astype(jnp.float32)
            case "row_mean", a:
                value = a.mean(-1, keepdims=True)
            case "column_sum", a:
                value = a.sum(tuple(range(group_axes, len(shape) - 1)), keepdims=True)
        values[node] = jnp.broadcast_to(value, shape) if node.extent == Extent.FULL else value
    return [values[node].astype(dtype) for node, dtype in results]
