"""The circular buffers of a generated kernel.

Every core has them all, so that a buffer has one address over the chip. Each moves in steps of one
size that divides it, since the compute thread cannot index past its end.
"""

from collections.abc import Sequence

from tessella._integers import ceil_div
from tessella.core.programs._rings import ring
from tessella.core.rows._job import Job, Result
from tessella.core.rows.generated._arithmetic import identifier
from tessella.core.rows.generated._passes import Pass, Statistics, Sweep
from tessella.core.rows.generated._registers import PARTS
from tessella.numerics._expression import Extent, Node
from tessella.sim._program import Buffer, Span

BLOCK, _WRITTEN_BLOCK = 4, 2
"""The pages that are read, and written, between two barriers."""


class Buffers:
    def __init__(
        self, job: Job, passes: Sequence[Pass], *, columns: int, bands: int, keeps_rows: bool
    ) -> None:
        """`columns` and `bands` are the most that any core has."""
        self.columns, self.block = columns, min(BLOCK, columns)
        self.all: list[Buffer] = []
        self._keeps_rows = keeps_rows
        self.uses: dict[Node, list[Pass]] = {}
        """For each value that fills pages, the passes that load it."""
        for each in passes:
            for node in paged_loads(each, passes):
                self.uses.setdefault(node, []).append(each)
        layout = job.layout
        has_one_group = layout.groups == 1 if layout.tiles is None else bands == layout.group_bands
        parameters = [node for node in self.uses if node.extent == Extent.PER_COLUMN]
        self.read_once = parameters if keeps_rows and has_one_group else []

        self.operands = {node: self._operand(node, bands) for node in self.uses}
        given = (n for each in passes[:1] if isinstance(each, Statistics) for n in each.loads)
        self.row_operands = {node: self._ring(identifier(node), node.dtype, 2) for node in given}
        last = [each for each in passes if isinstance(each, Sweep) and each.results][-1:]
        self.results = {
            result: self._result(result, each in last and result is each.results[0])
            for each in passes
            for result in each.results
        }

        self.statistics: dict[Pass, dict[Node, Span]] = {}
        """Where each value for a row is, once a pass has ended. Each set repeats the one before."""
        spans: dict[Node, Span] = {}
        for each in passes:
            if isinstance(each, Statistics) and each.keeps:
                nodes = [*spans, *each.keeps]
                name = f"{identifier(each.keeps[-1])}_of_rows"
                buffer = self._ring(name, "float32", ceil_div(len(nodes), PARTS))
                spans = {
                    n: Span(buffer, i // PARTS, 1, shift=i % PARTS) for i, n in enumerate(nodes)
                }
            self.statistics[each] = spans

        in_team = [each for each in passes if isinstance(each, Sweep) and each.sums]
        self.terms = {
            total: self._ring("terms", _exact_format(total.arguments[0]), columns)
            for each in in_team
            for total in each.sums
        }
        self.gathered = {
            t: self._ring("gathered", b.dtype, 2 * BLOCK) for t, b in self.terms.items()
        }
        """It takes the team's terms, `BLOCK` pages at a time."""
        self.to_team: dict[Pass, Buffer] = {
            each: self._ring("to_team", "float32", self.made_by(each).pages)
            for each in passes
            if in_team and isinstance(each, Statistics) and each.sums and each.keeps
        }

    def made_by(self, statistics: Pass) -> Buffer:
        return self.statistics[statistics][statistics.keeps[0]].buffer

    def block_of(self, each: Pass) -> int:
        """A pass that reads nothing new writes fewer pages at a time, so that reads go first."""
        is_reading = any(each in uses and not self.is_held(n) for n, uses in self.uses.items())
        return self.block if is_reading or self.block % _WRITTEN_BLOCK else _WRITTEN_BLOCK

    def is_held(self, node: Node) -> bool:
        """Returns whether a whole band of it stays in L1, or else passes through block by block."""
        is_reused = node.operation != "input" or len(self.uses[node]) > 1
        return self._keeps_rows and (is_reused or node in self.read_once)

    def _ring(self, name: str, dtype: str, pages: int) -> Buffer:
        taken = {buffer.name for buffer in self.all}
        names = (f"{name}_{i}" if i > 1 else name for i in range(1, len(taken) + 2))
        self.all.append(ring(next(n for n in names if n not in taken), dtype, pages))
        return self.all[-1]

    def _blocks(self, *, is_deep: bool) -> int:
        """With room for a band, reading or writing goes on while the other passes run."""
        return max(2, is_deep * self._keeps_rows * ceil_div(self.columns, self.block)) * self.block

    def _operand(self, node: Node, bands: int) -> Buffer:
        pages = self._blocks(is_deep=True)
        if self.is_held(node):
            is_read_ahead = bands > 1 and node.operation == "input" and node.extent == Extent.FULL
            pages = self.columns * (1 + is_read_ahead)
        return self._ring(identifier(node), node.dtype, pages)

    def _result(self, result: Result, is_main: bool) -> Buffer:
        operand = result.operand
        pages = 2 if operand.extent == Extent.PER_ROW else self._blocks(is_deep=is_main)
        return self._ring(f"{'_'.join(operand.name.split())}_out", operand.dtype, pages)


def paged_loads(each: Pass, passes: Sequence[Pass]) -> list[Node]:
    """Returns what a pass reads page by page from the core's own part of a band."""
    if isinstance(each, Sweep):
        loads = each.loads
    else:
        is_gathered = any(isinstance(other, Sweep) and other.sums for other in passes)
        loads = each.term_loads if isinstance(each, Statistics) and not is_gathered else []
    return [node for node in loads if Extent.PER_COLUMN in node.extent]


def _exact_format(node: Node) -> str:
    return "bfloat16" if node.dtype == "bfloat16" else "float32"
