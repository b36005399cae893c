"""Finds the repeating of each pixel of images, down and across.

`jnp.repeat` is a broadcast and a reshape, and `jax.image.resize` is a gather for each axis. Both
are followed as strides through the image, which must end as those of an upsampling.
"""

import math
from typing import Any

import numpy as np

from tessella.core._patterns import NodeRequest, Selection, grouping, selection
from tessella.core.graph._algebra import evaluated
from tessella.core.graph._graph import GraphNode, Subject, Value
from tessella.core.graph._groups import Group, permuted
from tessella.core.graph._strides import Strides
from tessella.core.graph._vocabulary import ELEMENTWISE
from tessella.ops.upsample._op import Upsample

_VIEWS = ("broadcast_in_dim", "reshape")
_MOST_NODES, _MOST_STEPS_BACK = 8, 16


@grouping(*_VIEWS, "gather")
def _grouped(first: GraphNode, found: Subject) -> Group | None:
    x, nodes = first.inputs[0], [first]
    is_image = len(x.shape) >= 4 and x.size and "float" in x.dtype
    if not is_image or x.is_weight or x.is_constant or found.device.family != "tensix":
        return None
    strides: Strides | None = Strides.whole(x.size)
    while strides and len(nodes) <= _MOST_NODES and (strides := _after(nodes[-1], strides)):
        y = nodes[-1].outputs[0]
        # What ends with a broadcast is a view, and needs no launch.
        is_copy = nodes[-1].name != "broadcast_in_dim"
        if is_copy and (order := _channels_last(x.shape, y.shape, strides)):
            view = permuted(order)
            return Group(
                nodes=tuple(nodes),
                name="upsample",
                params={},
                inputs=(x,),
                before=((view,),),
                shape=view.shape_after(y.shape),
                after=(permuted(np.argsort(order).tolist()),),
            )
        reader = found.only_reader(y)
        if not (reader and reader.name in (*_VIEWS, "gather") and reader.inputs[0] is y):
            break
        nodes.append(reader)
    return None


def upsampling_gathers(found: Subject) -> set[GraphNode]:
    """Returns the nodes of each upsampling that starts with a gather. Those are no lookups."""
    groups = (_grouped(node, found) for node in found.named("gather"))
    return {node for group in groups if group for node in group.nodes}


def _channels_last(
    x: tuple[int, ...], y: tuple[int, ...], strides: Strides
) -> tuple[int, ...] | None:
    """Returns the order that puts the channels last, if y repeats x along two neighbouring axes."""
    if len(y) != len(x) or any(new % old for old, new in zip(x, y, strict=True)):
        return None
    grown = tuple(axis for axis in range(len(x)) if y[axis] > x[axis])
    *images, a, b, c = range(len(x))
    order = next(((*images, *last) for last in ((a, b, c), (b, c, a)) if last[:2] == grown), None)
    runs = (
        run
        for axis, size in enumerate(x)
        for run in ((size, math.prod(x[axis + 1 :])), (y[axis] // size, 0))
    )
    return order if strides == Strides.of(runs) else None


def _after(node: GraphNode, strides: Strides) -> Strides | None:
    """Returns the strides of a view's result, or of a gather's that repeats along one axis."""
    if node.name != "gather":
        return strides.viewed(node)
    if len(node.inputs) != 2:  # such as the lookup of a table
        return None
    (x, indices), y = node.inputs, node.outputs[0]
    offsets, collapsed, indexed = map(tuple, node.params["dimension_numbers"][:3])
    if len(indexed) != 1 or len(y.shape) != len(x.shape):
        return None
    (axis,), others = indexed, tuple(i for i in range(len(x.shape)) if (i,) != indexed)
    is_along_it = (offsets, collapsed) == (others, indexed) and indices.shape == (y.shape[axis], 1)
    if not is_along_it or any(x.shape[i] != y.shape[i] for i in others):
        return None
    count, places = y.shape[axis] // x.shape[axis], _numbers(indices, _MOST_STEPS_BACK)
    if places is None or not np.array_equal(places, np.arange(x.shape[axis]).repeat(count)):
        return None
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    return strides.broadcast((*before, 1, *after), (*before, count, *after))


def _numbers(x: Value, steps: int) -> Any:
    """Returns the elements of a constant vector, if so many elementwise steps make them."""
    node = x.producer
    if x.scalar is not None or x.data is not None:
        return np.ravel(x.data) if x.scalar is None else x.scalar
    if node is None or not steps or x.size != max(x.shape, default=1):
        return None
    if node.name == "iota":
        return np.arange(x.size) * (x.shape[node.params["dimension"]] > 1)
    if node.name == "constant":
        return np.ravel(node.params["data"]())
    given = [_numbers(each, steps - 1) for each in node.inputs]
    if any(each is None for each in given):
        return None
    if node.name in _VIEWS:
        return given[0]
    return evaluated(node, given) if node.name in ELEMENTWISE else None


@selection("upsample")
def _upsample(request: NodeRequest) -> Selection:
    (x,), (y,) = request.inputs, request.outputs
    batch = math.prod(x.shape[:-3])
    source, made = (each.tensor((batch, *each.shape[-3:])) for each in (x, y))
    arrays = {"operands": (source,), "result": made}
    return Selection(Upsample.open(request.device, name="upsample", **arrays))
