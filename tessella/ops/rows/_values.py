"""Computes a row op's results: from its expressions, by running its program, or chip by chip."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from tessella.chips._formats import value_dtype
from tessella.core import _meshes
from tessella.core._interpreting import check_size
from tessella.core._timing import programs_of, timing
from tessella.numerics._expression import Node
from tessella.numerics._windows import located, windows_read
from tessella.ops.collective._op import Collective
from tessella.sim._engine import execute_program
from tessella.sim._storage import Storage

if TYPE_CHECKING:
    from tessella.ops.rows._op import RowOp


def interpreted(op: RowOp, operands: Sequence[jax.Array]) -> list[jax.Array]:
    launch = op.at(operands[0].shape)
    rehearse(launch)
    types = [jax.ShapeDtypeStruct(op.shape_of(n, launch.shape), t) for n, t in op.outputs]

    def run(*arrays: Any) -> list[np.ndarray]:
        results = interpret(launch, [np.asarray(array) for array in arrays])
        return [result.astype(each.dtype) for result, each in zip(results, types, strict=True)]

    return list(jax.pure_callback(run, types, *operands))


def aligned(op: RowOp, operands: Sequence[jax.Array]) -> dict[str, jax.Array]:
    """By role, with each one's axes lined up with those of x."""
    row_axes = tuple(range(op.group_axes, operands[0].ndim - 1))
    return {
        role: jnp.expand_dims(array, row_axes)
        if op.is_parameter(role)
        else _turned(op, role, array)
        for role, array in zip(op.roles, operands, strict=True)
    }


def evaluated(
    op: RowOp, operands: Sequence[jax.Array], evaluate: Callable[..., list[jax.Array]]
) -> list[jax.Array]:
    x = operands[0]
    launch = op.at(x.shape)
    if launch.is_empty:
        part = jnp.zeros_like(x, shape=launch.shape)
        return [
            op.joined(role, [part] * len(launch.math()[role])).astype(dtype)
            if op.own_width(role)
            else jnp.zeros_like(x, dtype, op.shape_of(role, x.shape))
            for role, dtype in op.outputs
        ]
    nodes = launch.math()
    wanted = [(node, dtype) for role, dtype in launch.outputs for node in nodes[role]]
    arrays = _as_read(launch, aligned(op, operands), [node for node, _ in wanted])
    values = iter(evaluate(wanted, arrays, shape=launch.shape, group_axes=op.group_axes))

    def result(role: str) -> jax.Array:
        whole = op.joined(role, [next(values) for _ in nodes[role]])
        return _turned(op, role, whole).reshape(op.shape_of(role, x.shape))

    return [result(role).astype(dtype) for role, dtype in op.outputs]


def _as_read(op: RowOp, arrays: dict[str, jax.Array], roots: list[Node]) -> dict[str, jax.Array]:
    """With each window as an array of its own, and integers as float32."""
    read = dict(arrays)
    for name, node in windows_read(roots).items():
        role, start = located(name)
        if op.own_width(role):
            read[name] = arrays[role][..., start : start + op.shape[-1]]
        if node.dtype == "int32":
            read[name] = read[name].astype(jnp.float32)
    return read


def _turned(op: RowOp, role: str, array: jax.Array) -> jax.Array:
    return array.mT if op.is_transposed(role) else array


def interpret(op: RowOp, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    storage = Storage(
        {
            name: values.reshape(-1, values.shape[-1])
            for (name, _), values in zip(op.inputs, operands, strict=True)
        }
    )
    for program in programs_of(timing(op).op).launches:
        execute_program(program, op.device, storage)
    return [storage.result(n).reshape(op.shape_of(n, op.shape)) for n, _ in op.outputs]


@functools.lru_cache(maxsize=1024)
def rehearse(op: RowOp) -> None:
    """Runs the plan on zeros. No check depends on data, and JAX rewraps a callback's errors."""
    check_size(op, math.prod(op.shape))
    shapes = ((op.shape_of(name, op.shape), dtype) for name, dtype in op.inputs)
    interpret(op, [np.zeros(shape, value_dtype(dtype)) for shape, dtype in shapes])


def cuts_a_sum(op: RowOp, x: Any) -> bool:
    """Whether explicit mesh axes leave a chip with only some terms of a sum."""
    return any(_cutting(op, x))


def _cutting(op: RowOp, x: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    summed_rows = range(op.group_axes, x.ndim - 1) if op.sums_rows else ()
    return _meshes.cutting(x, summed_rows), _meshes.cutting(x, [-1])


def on_each_chip(op: RowOp, *operands: jax.Array) -> list[jax.Array]:
    """Each chip sums its own rows, and the sums are all-reduced.

    Cut rows are all-gathered, so that a sharding never changes their bits.
    """
    x = jax.typeof(operands[0])
    over_rows, over_width = _cutting(op, x)

    def is_cut(name: str, array: jax.Array) -> bool:
        return bool(over_width and op.spec_of(name, x.sharding.spec)[op.width_axis(name, array)])

    def whole(name: str, part: jax.Array) -> jax.Array:
        gather = Collective("all_gather", op.width_axis(name, part), op.device, over_width)
        return gather(part) if is_cut(name, part) else part

    def own_part(name: str, result: jax.Array, width: int) -> jax.Array:
        if is_cut(name, result):
            first = jax.lax.axis_index(over_width) * width
            result = jax.lax.dynamic_slice_in_dim(result, first, width, op.width_axis(name, result))
        if over_rows and op.is_parameter(name):
            result = Collective("all_reduce", 0, op.device, over_rows)(result)
        return result

    def run(*parts: jax.Array) -> list[jax.Array]:
        results = op.bind(*map(whole, op.roles, parts))
        names = (name for name, _ in op.outputs)
        return [own_part(*each, parts[0].shape[-1]) for each in zip(names, results, strict=True)]

    in_specs = tuple(op.spec_of(name, x.sharding.spec) for name in op.roles)
    out_specs = [op.spec_of(name, x.sharding.spec) for name, _ in op.outputs]
    return list(_meshes.per_chip(run, x.sharding.mesh, in_specs, out_specs)(*operands))
