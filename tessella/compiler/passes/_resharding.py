"""Adds the reshards that a layout needs around a launch, and around a loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tessella.compiler.passes._options import moves
from tessella.compiler.plan._ir import Launch, Loop, Step
from tessella.core._meaning import Stored
from tessella.core._op import Op
from tessella.core._stored import Array
from tessella.core._tensor import Tensor


def has_elements(x: Array) -> bool:
    """Returns whether it is in memory. A loop that starts from a constant has nothing to move."""
    return not (x.is_broadcast or x.stored.is_constant)


def with_moves(launch: Launch, op: Op) -> list[Step]:
    """Returns the launch with that op, between the reshards that it needs."""
    inputs, outputs = list(launch.inputs), list(launch.outputs)
    before: dict[tuple[Array, Tensor], Launch] = {}
    for place, tensor in zip(launch.operands, op.operands, strict=False):
        x = launch.inputs[place]
        if x.tensor(tensor.shape).home != tensor.home:
            before.setdefault((x, tensor), _move(launch, x, _at(x, tensor), tensor.shape))
            inputs[place] = before[x, tensor].outputs[0]
    after = []
    for place, tensor in zip(launch.results, op.results, strict=False):
        y = launch.outputs[place]
        if y.tensor(tensor.shape).home != tensor.home:
            outputs[place] = _at(y, tensor)
            after.append(_move(launch, outputs[place], y, tensor.shape))
    own = dataclasses.replace(launch, op=op, inputs=tuple(inputs), outputs=tuple(outputs))
    return [*before.values(), own, *after]


def with_carried_moves(loop: Loop, places: Sequence[int]) -> list[Step]:
    """Returns the loop between the reshards to and from the homes of what it carries."""
    inputs, outputs, body = list(loop.inputs), list(loop.outputs), loop.bodies[1]
    beside, before, after = next(body.launches()), list[Step](), list[Step]()
    for place in places:
        x, y, there = inputs[place], outputs[place], body.arguments[place].whole()
        if has_elements(x) and x.tensor(there.shape).home != there.home:
            inputs[place] = _at(x, there)
            before.append(_move(beside, x, inputs[place], there.shape, site=loop.site))
        if y.tensor(there.shape).home != there.home:
            outputs[place] = _at(y, there)
            after.append(_move(beside, outputs[place], y, there.shape, site=loop.site))
    return [
        *before,
        dataclasses.replace(loop, inputs=tuple(inputs), outputs=tuple(outputs)),
        *after,
    ]


def _at(x: Array, tensor: Tensor) -> Array:
    """Returns a new array for the elements of x, where the tensor is."""
    where: dict[str, Any] = {
        "home": tensor.home,
        "matrix": tensor.shape,
        "matrix_rows": x.stored.matrix_rows,
        "narrowed_to": x.format,
    }
    if x.is_loaded:  # it is loaded as the kernel sees it
        where["matrix_rows"] = tensor.matrix_rows
    extent = None if tensor.size == x.size else x.narrow_shape
    return Array(shape=x.shape, dtype=x.dtype, order=x.order, narrow_shape=extent, **where)


def _move(beside: Launch, x: Array, y: Array, shape: tuple[int, ...], **fields: Any) -> Launch:
    source, target = x.tensor(shape), y.tensor(shape)
    (op,) = moves([source], [target], beside.op.device)
    arrays: dict[str, Any] = {"inputs": (x,), "outputs": (y,), "operands": (0,), "results": (0,)}
    fields = {"settings": beside.settings, "site": beside.site} | fields
    return Launch(op=op, meaning=Stored(), **arrays, **fields)
