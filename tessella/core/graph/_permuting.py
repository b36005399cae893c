"""Which nodes can work on arrays whose axes lie in another order, and with which parameters."""

from collections.abc import Mapping
from typing import Any

from tessella.core._tags import Tag
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._passes import kernel_of
from tessella.core.graph._vocabulary import ELEMENTWISE, FREE_CAST, SAME, WRITTEN_CAST

Order = tuple[int, ...]
"""The model's axis that each stored axis is. It is empty if the two agree."""

_TERMWISE = frozenset(
    (*ELEMENTWISE, *SAME, "integer_pow", "scaled_add", "stored", "pvary", FREE_CAST, WRITTEN_CAST)
)
_FOR_EACH_AXIS = {
    "slice": ("start_indices", "limit_indices", "strides"),
    "pad": ("padding_config",),
    "reduce_window": (
        *("window_dimensions", "window_strides", "padding"),
        *("base_dilation", "window_dilations"),
    ),
    "select_and_scatter": ("window_dimensions", "window_strides", "padding"),
}
_NAMING_AXES = {"rev": "dimensions", "reduce": "axes"}


def identity(rank: int) -> Order:
    return tuple(range(rank))


def takes_any_order(node: GraphNode, order: Order) -> bool:
    """Returns whether the node can work in that order."""
    if kernel := kernel_of(node):
        shape = node.inputs[0].shape
        if not order or not isinstance(kernel, Tag):
            return not order
        return len(shape) == len(order) and kernel.takes_order(order, shape)
    if node.name == "reduce":
        return len(node.outputs) == 1 and node.params["by"] in ("sum", "max", "min")
    if node.name == "call":  # a function with a derivative rule of its own, such as softplus
        return len(node.outputs) == 1 and all(map(_is_termwise, node.regions[0].nodes))
    return node.name in _TERMWISE or node.name in ("slice", "pad", "rev", "concatenate", "split")


def _is_termwise(node: GraphNode) -> bool:
    if node.name == "call":
        return all(map(_is_termwise, node.regions[0].nodes))
    return node.name in _TERMWISE or (node.name == "broadcast_in_dim" and not node.inputs[0].shape)


def order_after(node: GraphNode, order: Order, result: Value) -> Order:
    """Returns the order of one of the node's results, if it works in that order."""
    if node.name != "reduce":
        return order if len(result.shape) == len(order) else ()
    kept = [axis for axis in order if axis not in node.params["axes"]]
    return tuple(sorted(kept).index(axis) for axis in kept)


def params_in_order(node: GraphNode, order: Order) -> Mapping[str, Any]:
    """Returns the parameters with which a node of StableHLO works in that order."""
    params = dict(node.params)
    for name in _FOR_EACH_AXIS.get(node.name, ()):
        params[name] = tuple(params[name][axis] for axis in order)
    if name := _NAMING_AXES.get(node.name, ""):
        params[name] = tuple(sorted(order.index(axis) for axis in params[name]))
    if node.name == "concatenate":
        params["dimension"] = order.index(params["dimension"])
    return params


def pooled_axes(
    node_params: Mapping[str, Any], x: tuple[int, ...], y: tuple[int, ...]
) -> list[int]:
    """Returns the axes along which a pool's windows move, for its operand's and result's shapes."""
    window = node_params["window_dimensions"]
    return [axis for axis, size in enumerate(window) if size > 1 or x[axis] != y[axis]]


def pooling_order(node: GraphNode) -> Order:
    """Returns the order that puts a pool's channels last, if its windows are on the last axes."""
    x = node.inputs[0]
    y = node.inputs[1] if node.name.startswith("select_and_scatter") else node.outputs[0]
    axes = pooled_axes(node.params, x.shape, y.shape)
    rest = [axis for axis in range(len(x.shape)) if axis not in axes]
    is_a_scan = len(axes) == 1 and node.params["window_dimensions"][axes[0]] == y.shape[axes[0]]
    if not axes or not rest or rest[-1] > axes[-1] or (is_a_scan and x.shape == y.shape):
        return ()
    return (*(axis for axis in range(len(x.shape)) if axis != rest[-1]), rest[-1])
