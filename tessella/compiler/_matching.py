"""Asks every op what it can stand for. Both stages do."""

from collections.abc import Callable, Sequence

from tessella.chips._description import Device
from tessella.core._patterns import fusions
from tessella.core._tags import OnHost
from tessella.core.graph._algebra import accepted, subject
from tessella.core.graph._graph import GraphNode, Match, Value

_OPAQUE = ("pallas_call",)
"""On a CPU these lower to ordinary ops, which say nothing of what a chip would run."""


def fusions_in(
    nodes: Sequence[GraphNode],
    results: Sequence[Value],
    device: Device,
    *,
    is_lowered: bool,
    can_bind: Callable[[Match], bool] = lambda _: True,
) -> list[Match]:
    found = subject(nodes, results, device, is_lowered=is_lowered)
    matches = [match for find in fusions for match in find(found)]
    matches += [Match(node, [], [], OnHost(node.name)) for node in found.named(*_OPAQUE)]
    return list(accepted(filter(can_bind, matches), found))
