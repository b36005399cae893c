"""Cuts a kernel's arithmetic into passes along a row. A mean ends one pass and feeds the next."""

import dataclasses
from collections.abc import Sequence

from tessella._frozen import Frozen
from tessella.core.rows._job import Result
from tessella.numerics._expression import Extent, Node, ancestry, depths


class Stage(Frozen):
    """A sweep along the row, or the work on its statistics between two sweeps."""

    is_sweep: bool
    loads: tuple[Node, ...]
    """Inputs, and what earlier stages kept."""
    keeps: tuple[Node, ...]
    results: tuple[Result, ...]
    means: tuple[Node, ...]

    @property
    def nodes(self) -> list[Node]:
        """What it loads, computes or takes from an accumulator."""
        roots = _roots(self)
        sums = (node for node in ancestry(roots, self.loads) if node.is_sum)
        return ancestry(roots, {*self.loads, *sums})


def stages(results: Sequence[Result], *, keep_rows: bool) -> list[Stage]:
    """With `keep_rows`, a sweep keeps what later ones need; without, they compute it again."""
    nodes = ancestry(result.node for result in results)
    depth = depths(nodes)
    means = [node for node in nodes if node.is_sum]
    statistics = dict.fromkeys(
        argument
        for node in nodes
        for argument in node.arguments
        if argument.extent == Extent.PER_ROW
        and argument.operation != "input"
        and (node.extent == Extent.FULL or depth[node] > depth[argument])
    )

    outlines = []
    for level in range(max(depth.values(), default=-1) + 1):
        due = [result for result in results if depth[result.node] == level]
        per_row = tuple(result for result in due if result.node.extent == Extent.PER_ROW)
        full = tuple(result for result in due if result.node.extent == Extent.FULL)
        keeps = tuple(node for node in statistics if depth[node] == level)
        sums = tuple(node for node in means if depth[node] == level + 1)
        outlines += [Stage(False, (), keeps, per_row, ()), Stage(True, (), (), full, sums)]
    outlines = [stage for stage in outlines if _roots(stage)]

    available = {node for node in nodes if node.operation == "input"}
    finished = []
    for i, stage in enumerate(outlines):
        used = ancestry(_roots(stage), available | set(means))
        if stage.is_sweep and keep_rows:
            computed = {node for node in used if node.extent == Extent.FULL} - available
            later_roots = (root for later in outlines[i + 1 :] for root in _roots(later))
            needed = ancestry(later_roots, available | computed | set(means))
            stage = dataclasses.replace(stage, keeps=tuple(n for n in needed if n in computed))
        finished.append(dataclasses.replace(stage, loads=tuple(n for n in used if n in available)))
        available.update(stage.keeps)
    return finished


def _roots(stage: Stage) -> list[Node]:
    terms = (mean.arguments[0] for mean in stage.means)
    return [*stage.keeps, *(result.node for result in stage.results), *terms]
