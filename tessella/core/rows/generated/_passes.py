"""Cuts a kernel's expressions into passes along a row.

Sums stay in one half of Dst, and each page that is stored changes halves. So a pass either stores
pages or adds them up, and never does both.
"""

import functools
from collections.abc import Collection, Iterable, Sequence

from tessella._frozen import Frozen
from tessella.core._ttnn_calls import NoCallError
from tessella.core.rows._job import Result
from tessella.numerics._expression import Extent, Node, ancestry, depths


class Pass(Frozen, eq=False):
    known: frozenset[Node]
    """The inputs, and what earlier passes have left in L1."""
    results: tuple[Result, ...] = ()
    keeps: tuple[Node, ...] = ()
    """What it leaves in L1 for later passes."""
    sums: tuple[Node, ...] = ()


class Sweep(Pass):
    """It stores results and keeps, page by page. In a team, it stores the terms of `sums` too."""

    @functools.cached_property
    def loads(self) -> list[Node]:
        roots = [*self.keeps, *(result.node for result in self.results), *terms_of(self.sums)]
        return needed(roots, self.known)


class Statistics(Pass):
    """It adds up `sums` along the row, if there are any, and then works once for each row."""

    @functools.cached_property
    def term_loads(self) -> list[Node]:
        return needed(terms_of(self.sums), self.known)

    @functools.cached_property
    def loads(self) -> list[Node]:
        roots = [*self.keeps, *(result.node for result in self.results)]
        return [n for n in needed(roots, self.known | set(self.sums)) if n not in self.sums]


def terms_of(sums: Iterable[Node]) -> list[Node]:
    return [total.arguments[0] for total in sums]


def needed(roots: Iterable[Node], known: Collection[Node]) -> list[Node]:
    """Returns the known nodes that the roots are computed from."""
    return [node for node in ancestry(roots, known) if node in known]


def is_rounded_by_packer(node: Node) -> bool:
    """The vector unit rounds to bfloat16. Any other format takes a trip through L1."""
    return node.operation == "round" and node.dtype != "bfloat16"


def passes_of(results: Sequence[Result], *, keeps_rows: bool, in_team: bool) -> list[Pass]:
    """With `keeps_rows`, values that are dear to compute stay in L1 for the passes after."""
    nodes = ancestry(result.node for result in results)
    depth = depths(nodes)
    statistics = _statistics(nodes, depth)
    known = {node for node in nodes if node.operation == "input"}
    passes: list[Pass] = []

    def add(kind: type[Pass], due: Iterable[Result], keeps: Iterable[Node], *sums: Node) -> None:
        made = kind(frozenset(known), tuple(due), tuple(keeps), sums)
        if made.results or made.keeps or made.sums:
            passes.append(made)
            known.update(made.keeps)

    sums: list[Node] = []
    for level in range(max(depth.values()) + 1):
        due = [result for result in results if depth[result.node] == level]
        per_row = [result for result in due if result.operand.extent == Extent.PER_ROW]
        add(Statistics, per_row, (n for n in statistics if depth[n] == level), *sums)

        due = [result for result in due if result not in per_row]
        sums = [node for node in nodes if node.is_sum and depth[node] == level + 1]
        while rounded := _next_through_packer(due, sums, known):
            if not keeps_rows:
                raise NoCallError(
                    f"only the packer rounds to {rounded[0].dtype}, and a streamed row never "
                    "passes it between two sums; use strategy='rows' or 'split', or bfloat16"
                )
            written = [
                result for result in due if result.node in rounded and _is_stored_as_is(result)
            ]
            add(Sweep, written, rounded)
            due = [result for result in due if result not in written]
        keeps: list[Node] = []
        if keeps_rows:
            stored = [result.node for result in due]
            later = [result.node for result in results if depth[result.node] > level]
            ahead = {*known, *sums}
            keeps = _worth_keeping([*stored, *terms_of(sums)], later, ahead)
            if not in_team:
                keeps += _worth_keeping([*stored, *keeps], terms_of(sums), ahead, keeps)
        add(Sweep, due, keeps, *(sums if in_team else ()))
    return passes


def _statistics(nodes: Sequence[Node], depth: dict[Node, int]) -> list[Node]:
    """Returns the values for each row that outlive the pass that makes them."""
    used = (
        argument
        for node in nodes
        for argument in node.arguments
        if argument.extent == Extent.PER_ROW
        and (node.extent == Extent.FULL or depth[node] > depth[argument])
    )
    return list(dict.fromkeys(used))


def _is_stored_as_is(result: Result) -> bool:
    return result.operand.dtype == result.node.dtype


def _next_through_packer(due: Sequence[Result], sums: list[Node], known: set[Node]) -> list[Node]:
    """Returns the first values of a level that are read after the packer has rounded them."""
    roots = (r.node for r in due if not (is_rounded_by_packer(r.node) and _is_stored_as_is(r)))
    nodes = ancestry([*roots, *terms_of(sums)], known)
    rounded = [node for node in nodes if is_rounded_by_packer(node) and node not in known]
    return [n for n in rounded if not set(rounded).intersection(ancestry(n.arguments, known))]


def _worth_keeping(
    now: Sequence[Node], later: Sequence[Node], known: set[Node], kept: Sequence[Node] = ()
) -> list[Node]:
    """Returns what `now` computes and `later` needs, but for steps that are cheaper than a load."""
    computed = {node for node in ancestry(now, known) if node.extent == Extent.FULL} - known
    shared = (node for node in needed(later, known | computed) if node in computed)
    found = (node if node in kept else _before_cheap_step(node) for node in shared)
    return list(dict.fromkeys(node for node in found if node in computed and node not in kept))


def _before_cheap_step(node: Node) -> Node:
    paged = {each for each in node.arguments if Extent.PER_COLUMN in each.extent}
    is_cheap = node.operation in ("add", "sub", "mul", "copy") and len(paged) == 1
    return paged.pop() if is_cheap else node
