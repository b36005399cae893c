"""Runs a plan: each launch with the arithmetic of the very op that is priced, or exactly."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tessella.compiler.plan._ir import Alias, Branch, Free, Host, Launch, Loop, Plan, Step
from tessella.core._body import Body
from tessella.core._meaning import Fused, OwnKernel, Reordered
from tessella.core._patterns import recipe_of
from tessella.core._stored import Array
from tessella.core._tags import Computed
from tessella.core.exact._chip import BoundKernel, Mapped, OnChip, Recipe
from tessella.core.graph._lowered import chosen, graph_values, repeated
from tessella.errors import UnsupportedError


def evaluate(plan: Plan, *arguments: Any, is_exact: bool = False) -> list[jax.Array]:
    """Returns the plan's results.

    Args:
        arguments: the arrays that the lowered function takes, in order.
        is_exact: leave out all of the chip's roundings, so that the results are JAX's.
    """
    run = jax.jit(functools.partial(_results, plan, {}, is_exact))
    # StableHLO has 64-bit integers whatever JAX's flag says, and no rules of promotion.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        typed = (
            jnp.asarray(x, own.dtype) for x, own in zip(arguments, plan.arguments, strict=True)
        )
        return list(run(*typed))


def _results(
    plan: Plan, around: Mapping[Array, Any], is_exact: bool, *arguments: Any
) -> list[jax.Array]:
    known = {**around, **dict(zip(plan.arguments, arguments, strict=True))}
    for step in plan.steps:
        if not isinstance(step, Free):
            made = outputs_of(step, known, is_exact)
            for y, value in zip(step.outputs, made, strict=True):
                if value.shape != y.shape:
                    raise ValueError(f"a step gave shape {value.shape}, and the plan has {y.shape}")
                known[y] = value
    return [jnp.asarray(known[y], y.dtype) for y in plan.results]


def outputs_of(step: Step, known: Mapping[Array, Any], is_exact: bool) -> Sequence[Any]:
    """Returns the values of one step's outputs, from those of the arrays that it reads."""
    operands = [known[x] for x in step.inputs]
    if isinstance(step, Loop | Branch):
        bodies = [functools.partial(_results, body, known, is_exact) for body in step.bodies]
        is_loop = isinstance(step, Loop)
        return repeated(bodies[0], bodies[1], operands) if is_loop else chosen(bodies, operands[0])
    if not isinstance(step, Launch | Alias | Host):
        raise UnsupportedError("a plan over several chips or calls cannot be evaluated")
    if is_exact:
        made = step.meaning.exact(*operands)
    elif isinstance(step, Launch) and step.bound and step.bound.has_recipe and step.settled:
        made = step.meaning.around(functools.partial(_on_chip, step, step.bound), *operands)
    else:
        made = step.meaning.values(*operands)
    if not isinstance(step, Launch):  # folded weights stay float32 until a kernel loads them
        return made
    return [value.astype(y.dtype) for value, y in zip(made, step.outputs, strict=True)]


def _on_chip(launch: Launch, bound: Computed, *operands: jax.Array) -> Sequence[jax.Array]:
    """An array that no kernel has made is rounded as it is read, as the host would load it."""
    op = launch.op
    loads = [*bound.loads, *bound.loads[-1:] * len(op.operands)][: len(op.operands)]
    read = [
        dataclasses.replace(x, dtype=name or x.dtype)
        for x, name in zip(op.operands, loads, strict=False)
    ]
    is_reordered = isinstance(launch.meaning, Reordered) and bound.order
    chip = OnChip(
        op.relocated(read, op.results) if loads else op,
        tuple(map(bool, loads)),
        bound.order[-1] - len(bound.order) if is_reordered and bound.order else -1,
    )
    recipe = launch.recipe or _fused_recipe(launch, bound, operands)
    return list(BoundKernel(recipe, chip, tuple(y.dtype for y in launch.outputs))(*operands))


def _fused_recipe(launch: Launch, bound: Computed, operands: Sequence[jax.Array]) -> Recipe:
    if callable(bound.recipe):
        return functools.reduce(Mapped, bound.in_axes, bound.recipe)
    meaning, recipe = launch.meaning.core, None
    if isinstance(meaning, OwnKernel):
        recipe = meaning.op.in_formats()
    elif isinstance(meaning, Fused):
        body = Body.of(functools.partial(graph_values, meaning.body), *operands)
        recipe = recipe_of(launch.op, body)
    if recipe is None:
        raise UnsupportedError(f"the plan does not hold the arithmetic of {launch.op.name}")
    return recipe
