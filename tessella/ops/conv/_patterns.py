"""Brings any convolution to channels-last images and an HWIO kernel, and selects its kernel."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tessella.core._op import Op
from tessella.core._patterns import (
    NodeRequest,
    Selection,
    description,
    grouping,
    selection,
)
from tessella.core.graph._graph import Graph, GraphNode, Subject
from tessella.core.graph._groups import Group, permuted
from tessella.ops.conv._filters import with_joined_pixels
from tessella.ops.conv._op import Conv
from tessella.ops.conv._values import Convolution, window_params
from tessella.ops.matmul._epilogue import Epilogue

_NAMES = ("convolution", "conv_general_dilated")


@grouping(*_NAMES)
def _grouped(node: GraphNode, found: Subject) -> Group:
    (images, channels, *plane), (outputs, inputs, *window), made = node.params["dimension_numbers"]
    shape, order = node.outputs[0].shape, permuted((made[0], *made[2:], made[1]))
    group = Group(
        nodes=(node,),
        name="conv2d",
        params=window_params(node.params) | {"activation": None, "sums_images": channels == 0},
        inputs=tuple(node.inputs),
        before=((permuted((images, *plane, channels)),), (permuted((*window, inputs, outputs)),)),
        prepared=(1,),
        shape=order.shape_after(shape),
        after=(permuted(np.argsort(order.sizes).tolist()),),
    )
    return Epilogue(group, math.prod(shape[made[1] + 1 :])).longest(found)


@selection("conv2d")
def _convolution(request: NodeRequest) -> Selection:
    """One axis is a row. Of three, the first is more images and more kernel rows."""
    params, (x, w, *bias), (y,) = request.params, request.inputs, request.outputs
    (batch, *size, channels), (*kernel, depth, width) = x.shape, w.shape
    gaps, sides = (1, 1, *params["lhs_dilation"]), ((0, 0), (0, 0), *params["padding"])
    is_planar = len(size) <= 2 and min(min(each) for each in sides) >= 0
    if not is_planar:  # it is priced as if the zeros had been put in
        size = [(n - 1) * gap + 1 for n, gap in zip(size, gaps[2:], strict=True)]
    op = Conv.open(
        request.device,
        name="conv2d",
        operands=(
            x.tensor((batch, *_plane(size), channels)),
            w.tensor((*_plane(kernel), depth, width)),
            *(each.tensor(each.shape) for each in bias),
        ),
        result=y.tensor((y.shape[0], *_plane(y.shape[1:-1]), width)),
        kernel=_plane(kernel),
        stride=(1, 1, *params["window_strides"])[-2:],
        dilation=(1, 1, *params["rhs_dilation"])[-2:],
        padding=tuple(map(tuple, sides[-2:])) if is_planar else None,
        input_dilation=gaps[-2:] if is_planar else (1, 1),
        groups=params["feature_group_count"],
        sums_images=params["sums_images"],
        activation=params["activation"],
    )
    are_floats = all("float" in each.dtype for each in request.inputs)
    recipe = Convolution.of(params) if are_floats else None
    if op.is_pointwise and op.groups == 1:
        return Selection(op.as_matmul(), recipe)
    return Selection(with_joined_pixels(op) if params["batch_group_count"] == 1 else op, recipe)


def _plane(sizes: Sequence[int]) -> tuple[int, int]:
    return math.prod(sizes[:-1]), math.prod(sizes[-1:])


@description(Conv.kind)
def _described(op: Op, body: Graph) -> Mapping[str, object]:
    """Returns the windows of a call of `ts.conv2d`."""
    return next((window_params(node.params) for node in body.nodes if node.name in _NAMES), {})
