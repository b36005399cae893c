"""Says which nodes move no data, so that their result is another view of their operand."""

import math

from tessella.compiler.passes._heads import BY_ATTENTION
from tessella.core._stored import Array, keeps_pages
from tessella.core.graph._graph import GraphNode
from tessella.core.graph._passes import takes_one_layer
from tessella.core.graph._vocabulary import FREE_CAST, WRITTEN_CAST

Shape = tuple[int, ...]

SAME_VALUES = ("sharding_constraint", "optimization_barrier", "stored", FREE_CAST, WRITTEN_CAST)


def extent_of_view(node: GraphNode, x: Array) -> Shape | None:
    """Returns the result's shape with 1 along its broadcast axes, or None if it is no view of x."""
    name, (result,) = node.name, node.outputs
    shape = result.shape
    if name == "broadcast_in_dim":
        sizes = dict(zip(node.params["broadcast_dimensions"], x.extent, strict=True))
        return tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if name == "cast":  # under a policy's format, the model's own casts do nothing
        are_floats = "float" in x.dtype and "float" in result.dtype
        return x.extent if node.scope.activations and are_floats and not result.is_weight else None
    if name == "bias":
        return None if result.is_weight or result.is_constant else shape
    if name == "reshape" and math.prod(x.extent) == 1:
        return (1,) * len(shape)
    if name == "reshape" and x.is_broadcast:
        return _without_unit_axes(x, shape) or (shape if node.params.get(BY_ATTENTION) else None)
    if name == "transpose" and x.is_broadcast:
        own = tuple(x.extent[axis] for axis in node.params["permutation"])
        return own if sum(size > 1 for size in own) < 2 else None
    is_same_memory = (
        name == "bitcast_convert_type"
        or node.params.get(BY_ATTENTION)
        or (name == "reshape" and keeps_pages(x.shape, shape))
        or (name in ("slice", "dynamic_slice") and _takes_whole_matrices(x, shape))
    )
    return shape if is_same_memory else None


def _without_unit_axes(x: Array, after: Shape) -> Shape | None:
    """Returns the extent of a reshaped broadcast, if that only adds or drops axes of size 1."""
    if [size for size in x.shape if size != 1] != [size for size in after if size != 1]:
        return None
    sizes = (own for own, size in zip(x.extent, x.shape, strict=True) if size != 1)
    return tuple(1 if size == 1 else next(sizes) for size in after)


def _takes_whole_matrices(x: Array, after: Shape) -> bool:
    """Returns whether a slice takes one layer of a stack, which in DRAM is only another address."""
    is_in_dram = not (x.stored.home or x.stored.tiles or x.is_broadcast)
    return is_in_dram and (len(x.shape) > 2 or x.is_weight) and takes_one_layer(x.shape, after)
