"""The three threads of a core that works on whole rows, or on its own columns of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tessella._frozen import Frozen
from tessella._integers import ceil_div
from tessella.chips._description import PAGE
from tessella.core.programs._building import FIRST_COLUMN, Code, Share, in_chunks, repeat
from tessella.core.programs._rings import drain, emptied, fetch, filled, whole
from tessella.core.rows._job import Job, as_operand
from tessella.core.rows._shards import Shards
from tessella.core.rows.generated._buffers import Buffers, paged_loads
from tessella.core.rows.generated._passes import Pass, Statistics, Sweep, terms_of
from tessella.core.rows.generated._rounds import Rounds, Spans
from tessella.numerics._expression import Extent, Node
from tessella.sim import _program as ir
from tessella.sim._index import Index

_PARAMETERS_READY, _BANKS_FREE = "parameters_ready", "banks_free"


class Kernel(Frozen, eq=False):
    """What all its cores have in common."""

    job: Job
    passes: Sequence[Pass]
    buffers: Buffers
    rounds: Rounds
    members: int
    """How many cores a team has, and how many rectangles at most cover them."""
    rectangles: int
    shares_parameters: bool
    """Whether one core reads them, and multicasts them to all."""


class Role(NamedTuple):
    is_leader: bool
    starts_late: bool
    """Whether it waits until the other half of the cores have read a band."""
    sets_pace: bool
    """Whether it tells those that wait when to start."""


class Core:
    def __init__(self, kernel: Kernel, share: Share, role: Role) -> None:
        self.kernel, self.share, self.role, self.is_leader = kernel, share, role, role.is_leader
        self.passes, self.buffers, self.rounds = kernel.passes, kernel.buffers, kernel.rounds
        self.shards = Shards(kernel.job, share)

    def reader(self) -> Code:
        once, is_shared = self.buffers.read_once, self.kernel.shares_parameters

        def read_band(band: Index, skipped: Sequence[Node]) -> Code:
            return [step for each in self.passes for step in self._read(each, band, skipped)]

        code = self._send_parameters() if is_shared and self.is_leader else []
        code += [ir.Await(_BANKS_FREE, 1, "team")] * self.role.starts_late
        if not (self.role.sets_pace or (once and not is_shared)):
            return code + repeat("band", self.share.bands, lambda band: read_band(band, once))
        code += read_band(0, once if is_shared else ())
        code += [ir.Signal(_BANKS_FREE, "team")] * self.role.sets_pace
        return code + repeat("band", self.share.bands - 1, lambda band: read_band(band + 1, once))

    def compute(self) -> Code:
        band = [step for each in self.passes for step in self._compute(each)]
        for each in self.passes:
            if isinstance(each, Statistics) and each.keeps:
                buffer = self.buffers.made_by(each)
                band += emptied([buffer], buffer.pages, [])
        return repeat("band", self.share.bands, lambda _: band)

    def writer(self) -> Code:
        def write_band(band: Index) -> Code:
            return [step for each in self.passes for step in self._write(each, band)]

        receives = self.kernel.shares_parameters and not self.is_leader
        code = self._receive_parameters() if receives else []
        return code + repeat("band", self.share.bands, write_band)

    # The reader

    def _place(self, node: Node, band: Index, column: Index, pages: int) -> ir.Span | ir.Window:
        is_a_row = node.extent == Extent.PER_COLUMN
        return self.shards.place(as_operand(node), band, column, pages, has_one_row=is_a_row)

    def _read(self, each: Pass, band: Index, skipped: Sequence[Node]) -> Code:
        buffers, size = self.buffers, self.buffers.block
        loads = (n for n in paged_loads(each, self.passes) if n.operation == "input")
        inputs = [node for node in loads if node not in skipped]
        held = [n for n in inputs if buffers.is_held(n) and buffers.uses[n][0] is each]
        passing = [node for node in inputs if not buffers.is_held(node)]

        def read_block(block: Index, pages: int) -> Code:
            rings = [buffers.operands[node] for node in passing]
            places = (self._place(node, band, block * size, pages) for node in passing)
            copies = map(ir.Transfer, places, (whole(buffer, pages) for buffer in rings))
            return filled(rings, size, [*copies, ir.Barrier()])

        code = self._read_whole(held, band)
        if (
            each is self.passes[0]
            and (given := buffers.row_operands)
            and (each.keeps or self.share.leads)
        ):
            code += fetch([(self._place(node, band, 0, 1), ring) for node, ring in given.items()])
        return code + (in_chunks("block", self.share.columns, size, read_block) if passing else [])

    def _read_whole(self, nodes: Sequence[Node], band: Index) -> Code:
        rings, pages = [self.buffers.operands[node] for node in nodes], self.share.columns
        places = (self._place(node, band, 0, pages) for node in nodes)
        copies = map(ir.Transfer, places, (whole(buffer, pages) for buffer in rings))
        return filled(rings, self.buffers.columns, [*copies, ir.Barrier()]) if nodes else []

    def _parameters_by_pass(self) -> Iterator[list[Node]]:
        for each in self.passes:
            if nodes := [n for n in self.buffers.read_once if self.buffers.uses[n][0] is each]:
                yield nodes

    def _send_parameters(self) -> Code:
        code, pages = [], self.share.columns
        for nodes in self._parameters_by_pass():
            spans = [whole(self.buffers.operands[node], pages) for node in nodes]
            code += self._read_whole(nodes, 0)
            code += [ir.Multicast(span, span, self.kernel.rectangles) for span in spans]
            code += [ir.Barrier(), ir.Signal(_PARAMETERS_READY, "team")]
        return code

    def _receive_parameters(self) -> Code:
        """The writer has nothing else to do yet, and so the reader need not wait."""
        rings, pages = self.buffers.operands, self.buffers.columns
        code: Code = [ir.Reserve(rings[node], pages) for node in self.buffers.read_once]
        for nodes in self._parameters_by_pass():
            code.append(ir.Await(_PARAMETERS_READY, 1, "team"))
            code += [ir.Push(rings[node], pages) for node in nodes]
        return code

    # The compute thread

    def _compute(self, each: Pass) -> Code:
        buffers, pages = self.buffers, self.buffers.columns
        held = [node for node in paged_loads(each, self.passes) if buffers.is_held(node)]
        done = [n for n in held if buffers.uses[n][-1] is each and n not in buffers.read_once]
        if not (work := self._sweep(each) if isinstance(each, Sweep) else self._statistics(each)):
            return []
        earlier = dict.fromkeys(span.buffer for span in self._earlier(each).values())
        return [
            ir.Configure(),
            *(ir.Wait(buffers.operands[node], pages) for node in held),
            *(ir.Wait(buffer, buffer.pages) for buffer in earlier),
            *work,
            *(ir.Pop(buffers.operands[node], pages) for node in done),
        ]

    def _earlier(self, each: Pass) -> Spans:
        place = self.passes.index(each)
        return self.buffers.statistics[self.passes[place - 1]] if place else {}

    def _in_blocks(
        self,
        each: Pass,
        loads: Sequence[Node],
        outputs: Sequence[ir.Buffer],
        work: Callable[[Spans, Index, int, int], ir.Compute],
        step: int = 1,
    ) -> Code:
        """Calls `work` with the loads, the block's first page, a page in the block and elements."""
        buffers, statistics = self.buffers, self._earlier(each)
        paged = [node for node in loads if node not in statistics]
        passing = [buffers.operands[node] for node in paged if not buffers.is_held(node)]
        size = buffers.block_of(each) if passing or outputs else buffers.columns

        def compute_block(block: Index, elements: int) -> Code:
            code: Code = []
            for page, length in pieces(elements, step):
                spans = {node: statistics[node] for node in loads if node in statistics}
                for node in paged:
                    start = block * size + page if buffers.is_held(node) else page
                    spans[node] = ir.Span(buffers.operands[node], start, ceil_div(length, PAGE))
                code.append(work(spans, block * size, page, length))
            return emptied(passing, size, filled(outputs, size, code))

        return in_chunks("block", self.share.width, size * PAGE, compute_block)

    def _sweep(self, sweep: Sweep) -> Code:
        buffers = self.buffers
        results = [(result.node, buffers.results[result]) for result in sweep.results]
        kept = [(node, buffers.operands[node]) for node in sweep.keeps if node in buffers.operands]
        kept += zip(terms_of(sweep.sums), (buffers.terms[each] for each in sweep.sums), strict=True)

        is_long = self.buffers.columns > 2  # than Dst has halves
        held = {n: span for n, span in self._earlier(sweep).items() if n in sweep.loads and is_long}

        def work(loads: Spans, first: Index, page: int, elements: int) -> ir.Compute:
            pages = ceil_div(elements, PAGE)
            stores = [(node, ir.Span(buffer, first + page, pages)) for node, buffer in kept]
            stores += [(node, ir.Span(buffer, page, pages)) for node, buffer in results]
            return self.rounds.sweep(loads, stores, elements, FIRST_COLUMN + first + page, held)

        blocks = self._in_blocks(sweep, sweep.loads, [buffer for _, buffer in results], work)
        blocks = self.rounds.holding(held, blocks) if held else blocks
        return filled([buffer for _, buffer in kept], buffers.columns, blocks)

    def _statistics(self, each: Pass) -> Code:
        if not isinstance(each, Statistics):
            raise TypeError(each)
        buffers, earlier = self.buffers, self._earlier(each)
        kept = self._kept_by(each)
        results = [(r.node, whole(buffers.results[r], 1)) for r in each.results if self.share.leads]
        if not (kept or results):
            return []
        given = {} if each.sums else buffers.row_operands
        loads = {node: whole(buffer, 1) for node, buffer in given.items()} | dict(earlier)
        finish: Code = [self.rounds.finish(each, loads, kept, results)]
        for buffer in dict.fromkeys(span.buffer for span in kept.values()):
            finish = filled([buffer], buffer.pages, finish)
        finish = filled([span.buffer for _, span in results], 1, finish)
        return [
            self.rounds.start_sums(each, earlier),
            *(self._add_terms(each, earlier) if each.sums else []),
            *emptied(list(given.values()), 1, finish),
        ]

    def _kept_by(self, statistics: Statistics) -> Spans:
        return self.buffers.statistics[statistics] if statistics.keeps else {}

    def _add_terms(self, each: Statistics, held: Spans) -> Code:
        step = self.rounds.pages_at_once(each.sums, each.term_loads, held)

        def work(loads: Spans, first: Index, page: int, elements: int) -> ir.Compute:
            start = FIRST_COLUMN + first + page
            return self.rounds.add_terms(each.sums, loads, held, elements, start, step)

        return self._in_blocks(each, each.term_loads, (), work, step)

    # The writer

    def _write(self, each: Pass, band: Index) -> Code:
        size, rings = self.buffers.block_of(each), [self.buffers.results[r] for r in each.results]

        def places(column: Index, pages: int) -> list[ir.Span | ir.Window]:
            return [self.shards.place(r.operand, band, column, pages) for r in each.results]

        def write_block(block: Index, pages: int) -> Code:
            sources = (whole(buffer, pages) for buffer in rings)
            copies = map(ir.Transfer, sources, places(block * size, pages))
            return emptied(rings, size, [*copies, ir.Barrier()])

        if isinstance(each, Statistics):
            return drain(list(zip(rings, places(0, 1), strict=True))) if self.share.leads else []
        return in_chunks("block", self.share.columns, size, write_block) if rings else []


def pieces(elements: int, step: int) -> list[tuple[int, int]]:
    """Cuts columns into runs of `step` whole pages, the other whole pages, and a ragged one.

    Each piece is its first page and its elements.
    """
    pages = elements // PAGE
    ends = 0, pages // step * step * PAGE, pages * PAGE, elements
    return [(start // PAGE, end - start) for start, end in itertools.pairwise(ends) if end > start]
