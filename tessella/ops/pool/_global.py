"""Finds the average over all of each image's pixels, for which ttnn's ports take a pool.

A reduction needs each image as a matrix of its own. If the images are no whole pages, that takes
two launches in row-major layout, and the pool takes them as a convolution has left them.
"""

import dataclasses
import math

from tessella.chips._description import PAGE
from tessella.core.graph._graph import Subject
from tessella.core.graph._groups import Group, permuted, reshaped
from tessella.ops.pool._op import Pool

_MOST_PIXELS = 256
"""Assumed: beyond this, a port reduces, since a pool leaves each result to one core."""
_FORMATS = ("bfloat16", "bfloat8_b")


def as_pool(group: Group, found: Subject) -> Group | None:
    """Returns a scaled sum's group as that of a pool, if it is the mean of a small image."""
    node = group.nodes[0]
    x, axes, bound = node.inputs[0], tuple(sorted(node.params["axes"])), node.bound
    rank = len(x.shape)
    if rank < 3 or axes not in ((rank - 3, rank - 2), (rank - 2, rank - 1)):
        return None
    pixels = math.prod(x.shape[axis] for axis in axes)
    if bound and bound.kernel:
        is_pool = isinstance(bound.kernel, Pool)
    else:
        is_mean = math.isclose((group.params["scale"] or 1) * pixels, 1, rel_tol=1e-6)
        is_narrow = (node.settings and node.settings.activations) in _FORMATS
        is_short = pixels % PAGE and pixels <= _MOST_PIXELS and min(x.shape[a] for a in axes) > 1
        is_pool = bool(is_mean and is_narrow and is_short)
    if not is_pool or found.device.family != "tensix":
        return None
    channels = rank - 1 if axes[1] < rank - 1 else rank - 3
    view = permuted((*range(rank - 3), *axes, channels))
    *images, height, width, depth = view.shape_after(x.shape)
    ones = (1,) * rank
    params = {
        "by": "sum",
        "scale": group.params["scale"],
        "window_dimensions": (*ones[3:], height, width, 1),
        "padding": ((0, 0),) * rank,
        **dict.fromkeys(("window_strides", "base_dilation", "window_dilations"), ones),
    }
    return dataclasses.replace(
        group,
        name="reduce_window",
        params=params,
        before=((view,), *group.before[1:]),
        shape=(*images, 1, 1, depth),
        after=(reshaped(group.result.shape),),
    )
