"""Finds the channels of a GroupNorm, since ttnn's groups are runs of those over all positions."""

import math
from typing import NamedTuple

from tessella.core.graph._algebra import IN_ORDER, narrow_shape
from tessella.core.graph._casts import behind_exactly
from tessella.core.graph._graph import GraphNode, Value
from tessella.core.graph._strides import Strides
from tessella.ops.group_norm._matches import FoundGroupNorm


class ByChannels(NamedTuple):
    """A GroupNorm as ttnn has it."""

    shape: tuple[int, int, int]
    """The examples, the positions and the channels."""
    groups: int
    channel_axis: int
    """It counts from x's last. Channels that are last may be several axes."""
    parameters: dict[str, Value]
    """Its `gamma` and its `beta`, if it has them."""
    views: list[GraphNode]
    """The nodes that bring those to x's shape."""


def by_channels(norm: FoundGroupNorm) -> ByChannels | None:
    """Returns None if its groups, its scale or its bias do not go by channels."""
    shape, nodes = norm.x.shape, [*norm.inner, norm.last]
    if norm.parameters is None or any(node.name == "transpose" for node in nodes):
        return None
    rank, views = len(shape), list[GraphNode]()
    parameters = {name: behind_exactly(x, views, IN_ORDER) for name, x in norm.parameters.items()}
    spans = [(rank - 1, rank), (rank - 2, rank), *((axis, axis + 1) for axis in range(rank - 1))]
    for (first, end), lead in ((span, lead) for span in spans for lead in range(span[0] + 1)):
        channels, step = math.prod(shape[first:end]), math.prod(shape[end:])
        examples, before = math.prod(shape[:lead]), math.prod(shape[lead:first])
        positions = before * step
        size = math.prod(count for count, _ in norm.runs) // positions
        runs = Strides.of([(before, channels * step), (size * step, 1)]).runs
        if not size or runs != norm.runs or channels % size:
            continue
        keeps_shape = end == rank or norm.last.outputs[0].shape == shape
        if keeps_shape and _are_by_channel(norm, parameters, channels, step):
            own = examples, positions, channels
            return ByChannels(own, channels // size, end - rank - 1, parameters, views)
    return None


def _are_by_channel(
    norm: FoundGroupNorm, parameters: dict[str, Value], channels: int, step: int
) -> bool:
    """Returns whether each has one number for a channel. `step` is the channels' stride in x."""
    if any(x.size != channels for x in parameters.values()):
        return False
    for node in (*norm.inner, norm.last):
        shape = node.outputs[0].shape
        for x in (x for x in node.inputs if behind_exactly(x, [], IN_ORDER) in parameters.values()):
            own = [axis for axis, size in enumerate(narrow_shape(x)) if size > 1]
            is_one_run = own and math.prod(shape[own[0] : own[-1] + 1]) == channels
            # Beside a statistic, the positions have shrunk to 1.
            after = math.prod(shape[own[-1] + 1 :]) if own else 0
            is_whole = node.outputs[0].size == norm.x.size
            if not is_one_run or (after != step and (is_whole or after != 1)):
                return False
    return True
