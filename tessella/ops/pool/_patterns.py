"""Selects the kernel of a sum or a maximum over windows."""

import math
from collections.abc import Sequence

from tessella.core._patterns import NodeRequest, Selection, grouping, selection
from tessella.core.graph._graph import GraphNode, Subject
from tessella.core.graph._groups import Group
from tessella.core.graph._permuting import pooled_axes
from tessella.ops.pool._op import Pool
from tessella.ops.pool._values import Pooling
from tessella.ops.reduce._patterns import with_scale
from tessella.ops.scan._op import Scan


@grouping("reduce_window", "reduce_window_sum")
def _average(node: GraphNode, found: Subject) -> Group | None:
    """A sum takes in the number that makes it an average."""
    return with_scale(node, found) if node.params["by"] == "sum" else None


@selection("reduce_window", "reduce_window_sum", "reduce_window_max", "select_and_scatter")
def _pool(request: NodeRequest) -> Selection | None:
    params, x, is_backward = request.params, request.inputs[0], request.name == "select_and_scatter"
    y, window = (
        request.inputs[1] if is_backward else request.outputs[0],
        params["window_dimensions"],
    )
    axes = pooled_axes(params, x.shape, y.shape)
    if len(axes) == 1 and x.shape == y.shape and window[axes[0]] == x.shape[axes[0]]:
        rows = x.size // window[axes[0]], window[axes[0]]
        arrays = {"operands": (x.tensor(rows),), "result": y.tensor(rows)}
        return Selection(Scan.open(request.device, name="cumsum", **arrays))
    if len(request.outputs) > 1:
        return None
    # The channels are the axes after the windows', or the one before if there are none.
    rest = [i for i in range(len(window)) if i not in axes]
    channels = [i for i in rest if i > max(axes, default=0)] or rest[-1:]

    def plane(sizes: Sequence[int]) -> tuple[int, int]:
        return math.prod(sizes[i] for i in axes[:-1]), math.prod(sizes[i] for i in axes[-1:])

    def image(shape: Sequence[int]) -> tuple[int, ...]:
        batch = math.prod(shape[i] for i in rest if i not in channels)
        return batch, *plane(shape), math.prod(shape[i] for i in channels)

    padding = tuple((int(low), int(high)) for low, high in params["padding"])
    sides = ((0, 0), (0, 0), *(padding[axis] for axis in axes))
    is_planar = (
        max(axes, default=0) - min(axes, default=0) < 2
        and min(channels, default=0) > max(axes, default=0)
        and min(map(min, sides)) >= 0
        and set(params.get("base_dilation", (1,))) == {1}
    )
    name = "avg_pool" if params["by"] == "sum" else "max_pool"
    op = Pool.open(
        request.device,
        name=f"{name}_backward" if is_backward else name,
        operands=(x.tensor(image(x.shape)),),
        result=request.outputs[0].tensor(image(y.shape)),
        kernel=plane(window),
        stride=plane(params["window_strides"]),
        dilation=(1, 1) if is_backward else plane(params["window_dilations"]),
        padding=sides[-2:] if is_planar else None,
        is_backward=is_backward,
    )
    is_known = is_planar and "float" in x.dtype and request.device.family == "tensix"
    if (
        not is_known
        or is_backward
        or params["by"] not in ("sum", "max")
        or not _starts_plainly(request)
    ):
        return Selection(op)
    names = ("window_dimensions", "window_strides", "window_dilations")
    window, strides, dilation = (tuple(params[name]) for name in names)
    scale = params.get("scale") or 1 if params["by"] == "sum" else None
    return Selection(op, Pooling(window, strides, padding, dilation, scale))


def _starts_plainly(request: NodeRequest) -> bool:
    """Returns whether it starts from the number that changes nothing, as JAX's own pools do."""
    plain = 0 if request.params["by"] == "sum" else -math.inf
    return all(start.scalar == plain for start in request.inputs[1:])
