"""Lets a sum take in its scale, and selects the kernel of a reduction."""

import dataclasses

from tessella.core._patterns import NodeRequest, Selection, grouping, selection
from tessella.core._tags import MODELLED
from tessella.core.exact._chip import Recipe
from tessella.core.graph._casts import followers
from tessella.core.graph._graph import GraphNode, Subject
from tessella.core.graph._groups import Group, alone, reshaped
from tessella.core.graph._vocabulary import RESHAPES, SAME
from tessella.ops.pool._global import as_pool
from tessella.ops.reduce._op import Reduce
from tessella.ops.reduce._values import Extreme, Sum
from tessella.ops.sampling._patterns import argmax


@grouping("reduce")
def _grouped(node: GraphNode, found: Subject) -> Group | None:
    by = node.params.get("by")
    if len(node.outputs) > 1 or not node.inputs[0].shape or by not in ("sum", "max", "min"):
        return None
    if "int" in node.inputs[0].dtype and found.device.family == "tensix":
        return None  # ttnn neither scales nor casts integers
    if by == "sum":
        return as_pool(scaled := with_scale(node, found), found) or scaled
    is_sought = node.bound.bits == MODELLED if node.bound else _is_sought(node, found)
    return dataclasses.replace(alone(node), params={**node.params, "is_sought": is_sought})


def with_scale(node: GraphNode, found: Subject) -> Group:
    """Returns a sum with the numbers that it is then scaled by, and with a cast."""
    nodes, scale = [node], 1.0
    for after, y in followers(node, found):
        number = next((x.scalar for x in after.inputs if x is not y), None)
        if number and (after.name == "mul" or (after.name == "div" and after.inputs[0] is y)):
            scale *= number if after.name == "mul" else 1 / number
        elif after.name not in ("cast", "reshape", "squeeze", "broadcast_in_dim"):
            break
        nodes.append(after)
    while nodes[-1].name in RESHAPES:
        nodes.pop()
    return dataclasses.replace(
        alone(node),
        nodes=tuple(nodes),
        params={**node.params, "scale": None if scale == 1 else scale},
        after=(reshaped(nodes[-1].outputs[0].shape),),
    )


def _is_sought(extreme: GraphNode, found: Subject) -> bool:
    """Returns whether anything is compared with it, as its derivative does to find its place."""
    pending = list(found.readers[extreme.outputs[0]])
    while pending:
        if (node := pending.pop()) and node.name == "compare":
            return True
        if node and node.name in (*RESHAPES, *SAME):
            pending += found.readers[node.outputs[0]]
    return False


@selection("reduce")
def _reduction(request: NodeRequest) -> Selection:
    if len(request.outputs) > 1:
        return argmax(request)
    x, (result,), params = request.inputs[0], request.outputs, request.params
    shape, axes = x.shape, tuple(sorted(params["axes"]))
    recipe: Recipe | None = None
    if "scale" in params:
        recipe = Sum(axes, params["scale"] or 1)
    elif "is_sought" in params:
        recipe = Extreme(params["by"], axes, params["is_sought"])
    if len(axes) == len(shape) and not (x.is_broadcast or x.stored.tiles):
        shape = x.stored_shape()
        axes = tuple(range(len(shape)))
    arrays = {"operands": (x.tensor(shape),), "result": result.tensor()}
    return Selection(Reduce.open(request.device, name="reduce", axes=axes, **arrays), recipe)
