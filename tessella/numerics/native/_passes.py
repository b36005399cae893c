"""Cuts expressions into passes over a row, and a call's rows into units of work."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

from tessella._integers import ceil_div
from tessella.numerics._expression import Extent, Node, ancestry, depths
from tessella.numerics.native._vectors import IN_MEMORY

LEAST_STATISTICS = 8
"""The rows in a vector of statistics, even if a block has fewer."""
COLUMNS = 256
"""In a unit of the second phase."""
_MOST_ROWS, _FEWEST_ROWS, _BYTES_IN_CACHE = 16, 2, 2**15
"""Bounds on a block. Its rows share the wait for their statistics, which takes some 500 cycles."""
_MOST_HELD_BYTES = 2**18
"""Half of the smallest stack that a thread has, which is macOS's."""


@dataclasses.dataclass(frozen=True, eq=False)
class RowPass:
    """One pass along each row of a block."""

    statistics: list[Node]
    """What is worked out for the whole block first."""
    folds: list[Node]
    stored: list[int]
    """The places of the results that it writes."""
    sums: list[Node]
    needed: list[Node]
    """What it reads or computes."""


@dataclasses.dataclass(frozen=True)
class Passes:
    """A unit of the first phase takes blocks of rows through every pass, while they are in cache.

    Without column sums, it is one block. With them, it is every block that adds into the same
    lanes, in order, and a second phase combines the lanes.
    """

    results: Sequence[tuple[Node, str]]
    width: int
    lanes: int

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestry(node for node, _ in self.results)

    @functools.cached_property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(n.name for n in self.nodes if n.operation == "input"))

    @functools.cached_property
    def column_sums(self) -> list[Node]:
        return [node for node in self.nodes if node.operation == "column_sum"]

    @functools.cached_property
    def over_rows(self) -> list[RowPass]:
        return self._passes_with(self.held)

    @functools.cached_property
    def held(self) -> list[Node]:
        """What the kernel keeps on its stack, since it would otherwise widen or round it again.

        Those are parameters, and the rows of a block that a later pass reads.
        """
        dear = list(filter(self._is_dear, self.nodes))
        uses = collections.Counter(node for each in self._passes_with(dear) for node in each.needed)
        rows = [node for node in dear if node.extent == Extent.FULL and uses[node] > 1]
        parameters = [
            n for n in dear if n.extent == Extent.PER_COLUMN and n.operation == "input" and uses[n]
        ]
        size = 4 * self.width * (self.block * len(rows) + len(parameters))
        return rows + parameters if size <= _MOST_HELD_BYTES else []

    def _is_dear(self, node: Node) -> bool:
        is_in_memory = node.operation == "input" or self._can_be_read_back(node)
        return node.dtype != "float32" if is_in_memory else node.operation == "round"

    def _can_be_read_back(self, node: Node) -> bool:
        return (node, node.dtype) in self.results

    def _passes_with(self, held: Sequence[Node]) -> list[RowPass]:
        depth, found = depths(self.nodes), []
        known = {node for node in self.nodes if node.extent == Extent.PER_ROW}
        for number in range(max(depth.values()) + 1):
            ready = dict.fromkeys(n for n in self.nodes if depth[n] == number)
            folds = [n for n in self.nodes if n.folds_row and n.arguments[0] in ready]
            sums = [node for node in self.column_sums if node.arguments[0] in ready]
            results = enumerate(self.results)
            stored = {i: n for i, (n, _) in results if n.extent == Extent.FULL and n in ready}
            roots = [*(node.arguments[0] for node in (*folds, *sums)), *stored.values()]
            needed = ancestry(roots, known)
            statistics = [node for node in ready if node.extent == Extent.PER_ROW]
            found.append(RowPass(statistics, folds, [*stored], sums, needed))
            known |= {node for node in needed if node in held and node.extent == Extent.FULL}
            known |= set(filter(self._can_be_read_back, stored.values()))
        return found

    @property
    def can_be_compiled(self) -> bool:
        """Block floats and the quantised formats round several columns together."""
        rounded = (node.dtype for node in self.nodes if node.operation == "round")
        by_row = (node for node in self.nodes if Extent.PER_ROW in node.extent)
        summed = (node.arguments[0] for node in self.column_sums)
        return (
            {*rounded, *(dtype for _, dtype in self.results)} <= IN_MEMORY.keys()
            and all(node.extent != Extent.SCALAR for node, _ in self.results)
            and set(self.column_sums).isdisjoint(ancestry([*by_row, *summed]))
        )

    @property
    def block(self) -> int:
        """A number of rows that divides the lanes."""
        fitting = min(max(_BYTES_IN_CACHE // (4 * self.width), _FEWEST_ROWS), _MOST_ROWS)
        return math.gcd(self.lanes, 1 << fitting.bit_length() - 1)

    @property
    def statistics(self) -> int:
        """The size of a vector that has a statistic of each row in a block."""
        return max(self.block, LEAST_STATISTICS)

    def row_units(self, rows: int) -> int:
        """In the first phase, for one group."""
        return ceil_div(min(rows, self.lanes) if self.column_sums else rows, self.block)

    @property
    def column_units(self) -> int:
        has_columns = any(node.extent == Extent.PER_COLUMN for node, _ in self.results)
        return ceil_div(self.width, COLUMNS) * has_columns
