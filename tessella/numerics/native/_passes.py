"""Cuts expressions into passes over a row, and a call's rows into units of work."""

import dataclasses
import functools
from collections.abc import Sequence

from tessella._integers import ceil_div
from tessella.numerics._expression import Extent, Node, ancestry
from tessella.numerics.native._vectors import IN_MEMORY

MOST_ROWS = 8
"""In a block, whose statistics are one vector."""
COLUMNS = 256
"""In a unit of the second phase."""
_BYTES_IN_CACHE = 2**15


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
        arrays = sum(n.operation == "input" and n.extent == Extent.FULL for n in self.nodes)
        fitting = _BYTES_IN_CACHE // (4 * self.width * max(arrays, 1))
        return min(MOST_ROWS, 1 << max(fitting, 1).bit_length() - 1)

    def row_units(self, rows: int) -> int:
        """In the first phase, for one group."""
        return ceil_div(min(rows, self.lanes) if self.column_sums else rows, self.block)

    @property
    def column_units(self) -> int:
        has_columns = any(node.extent == Extent.PER_COLUMN for node, _ in self.results)
        return ceil_div(self.width, COLUMNS) * has_columns
