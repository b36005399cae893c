"""Selects the kernel of a sum or a maximum over windows."""

import math
from collections.abc import Sequence

from tessella.core._patterns import NodeRequest, Selection, grouping, selection
from tessella.core.graph._graph import GraphNode, Subject
from tessella.core.graph._groups import Group
from tessella.core.graph._permuting import pooled_axes
from tessella.ops.pool._op import Pool
from tessella.ops.reduce._patterns import with_scale
from tessella.ops.scan._op import Scan


@grouping("reduce_window", "reduce_window_sum")
def _average(node: GraphNode, found: Subject) -> Group | None:
    """A sum takes in the number that makes it an average."""
    return with_scale(node, found) if node.params["by"] == "sum" else None


@selection("reduce_window", "reduce_window_sum", "select_and_scatter")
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

    name = "avg_pool" if params["by"] == "sum" else "max_pool"
    op = Pool.open(
        request.device,
        name=f"{name}_backward" if is_backward else name,
        operands=(x.tensor(image(x.shape)),),
        result=request.outputs[0].tensor(image(y.shape)),
        kernel=plane(window),
        stride=plane(params["window_strides"]),
        dilation=(1, 1) if is_backward else plane(params["window_dilations"]),
        is_backward=is_backward,
    )
    return Selection(op)
