"""A Tensix chip: reader, compute and writer threads on each core, a NoC and DRAM banks."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

import numpy as np

from tessella.chips._description import Device, TensixCosts
from tessella.numerics._expression import Node
from tessella.sim import _program as ir
from tessella.sim._state import Cause, Message, Thread
from tessella.sim.machines._machine import Machine, Servers
from tessella.sim.machines._stock_prices import sfpu_cycles, tensix_cycles, tensix_store_cycles

_LARGEST_PIECE = 256
"""A transfer of at most so many bytes is priced as a piece of a page. The limit is assumed."""
_WORD_BYTES = 4
_FUNCTIONS = (
    *("exp", "log", "reciprocal", "rsqrt", "sqrt"),
    *("sigmoid", "tanh", "silu", "gelu", "gelu_tanh"),
)


class TensixMachine(Machine):
    """A trip over the NoC is priced by laps of the torus, not by where its ends are.

    Cores that run the same code therefore stay in step. Only a `Send` counts its hops.
    """

    def __init__(self, device: Device, costs: TensixCosts, program: ir.Program) -> None:
        super().__init__(device, program)
        self._costs = costs
        self._columns = device.grid[0] if device.grid else device.num_tiles
        self._dram_banks = device._dram_banks
        cores = program.launched or sum(len(cohort.arguments) for cohort in program.cohorts)
        self._spread = int(cores * costs.launch_spread)

    @functools.cached_property
    def _links_used(self) -> tuple[int, int]:
        """Those that the working cores share to reach L1, and to reach DRAM.

        For L1 they are their rows', with those down the columns as one more. DRAM lies beside the
        grid, and is reached along either side.
        """
        cores = [core for cohort in self.program.cohorts for core in cohort.arguments]
        rows, columns = (len({divmod(core, self._columns)[i] for core in cores}) for i in (0, 1))
        return rows + 1, max(rows, columns) + 1

    def start(self, body: Sequence[ir.Instruction]) -> int:
        operations = {
            each.operation for each, _ in ir.executions(body) if isinstance(each, ir.Operate)
        }
        return len(operations) * self._costs.code_fetch + self._spread

    def price(self, instruction: ir.Instruction) -> tuple[int, Cause]:
        costs, (height, width) = self._costs, self.program.page_shape
        match instruction:
            case ir.Compute(actions=actions) if actions:
                rounds = instruction.columns // instruction.stride
                return rounds * self._action_cycles(actions), Cause.COMPUTE
            case ir.Compute():
                return self._compute_cycles(instruction), Cause.COMPUTE
            case ir.Operate():
                return tensix_cycles(costs, instruction), Cause.COMPUTE
            case ir.Stores():
                return tensix_store_cycles(costs, instruction), Cause.BROADCAST
            case ir.Burst(kind="multicast"):
                return costs.transfer_issue, Cause.NOC
            case ir.Burst():
                return self._issuing(instruction), _cause_of(instruction)
            case ir.Configure():
                return costs.pass_init, Cause.COMPUTE
            case ir.Fill():
                return height * costs.scalar_store, Cause.BROADCAST
            case ir.Spread(by_vector_unit=True):
                unpack = math.ceil(self.program.page_bytes("float32") / costs.unpack_rate)
                return unpack + costs.sfpu_spread, Cause.BROADCAST
            case ir.Spread():
                return height * width * costs.scalar_store, Cause.BROADCAST
            case ir.Transfer(ir.Window() | ir.Span() as source) if source.shift:
                # The NoC moves aligned blocks, so a scalar core puts each word in its place.
                size = source.pages * self.program.page_bytes(instruction.local.buffer.dtype)
                aligned = dataclasses.replace(source, shift=0)
                issue, cause = self.price(dataclasses.replace(instruction, source=aligned))
                return issue + size // _WORD_BYTES * costs.scalar_store, cause
            case ir.Transfer(window=ir.Window() as window):
                further = costs.row_issue if window.tensor.is_sharded else costs.next_page_issue
                return costs.dram_page_issue + (window.pages - 1) * further, _cause(
                    instruction, window
                )
            case ir.Transfer(ir.TeamSpan() as source):
                return source.pages * costs.transfer_issue, Cause.NOC
            case ir.Transfer() | ir.Signal() | ir.Expect():
                return costs.transfer_issue, Cause.NOC
            case ir.Multicast():
                return instruction.rectangles * costs.transfer_issue, Cause.NOC
            case ir.Send():
                return len(instruction.tiles) * costs.transfer_issue, Cause.NOC
            case ir.Await(sender="link"):
                return self.links.latency, Cause.LINK
            case ir.Await(sender="barrier"):
                return self.links.barrier, Cause.LINK
            case ir.Await(sender="self"):
                return 0, Cause.SYNC
            case ir.Await(sender="team"):  # the signal's trip: half a lap
                return costs.sync // 2, Cause.SYNC
            case ir.Sync() | ir.Await():
                return costs.sync, Cause.SYNC
        return 0, Cause.COMPUTE

    def _action_cycles(self, actions: Sequence[ir.Action]) -> int:
        """The unpacker is set up again for each change of format, and after a transpose."""
        costs, page_bytes = self._costs, self.program.page_bytes
        formats = [
            each.buffer.dtype if isinstance(each, ir.Unpack) else None
            for each in actions
            if isinstance(each, ir.Unpack | ir.Turn)
        ]
        changes = sum(a != b for a, b in zip(formats, [*formats[1:], *formats[:1]], strict=True))
        cycles: float = changes * costs.format_change
        for action in actions:
            match action:
                case ir.Acquire():
                    cycles += costs.page_overhead
                case ir.Unpack(buffer):
                    cycles += page_bytes(buffer.dtype) / costs.unpack_rate
                case ir.Turn():
                    cycles += costs.sfpu_binary
                case ir.Routine():
                    cycles += costs.sfpu_call + action.instructions + action.stalls
                case ir.Pack(pages, overlaps):
                    packing = sum(page_bytes(b.dtype) for _, b, _ in pages) / costs.pack_rate
                    cycles = max(cycles, packing) if overlaps else cycles + packing
        return math.ceil(cycles)

    def _compute_cycles(self, compute: ir.Compute) -> int:
        """Operands unpack into the registers that the SFPU works on; the packer overlaps both."""
        costs, page_bytes = self._costs, self.program.page_bytes
        unpack = sum(page_bytes(span.buffer.dtype) for _, span in compute.loads) / costs.unpack_rate
        pack = sum(page_bytes(span.buffer.dtype) for _, span in compute.stores) / costs.pack_rate
        sfpu = sum(map(self._sfpu_cycles, compute.steps))
        sfpu += len(compute.accumulates) * costs.sfpu_binary
        return compute.bands * compute.columns * math.ceil(max(unpack + sfpu, pack))

    def _sfpu_cycles(self, node: Node) -> int:
        costs, name = self._costs, node.operation
        if name == "constant":
            return 0
        if node.is_sum:
            return costs.sfpu_row_sum + costs.sfpu_binary * (name == "row_mean")
        name = "gelu" if name == "normal_cdf" else name  # which is GELU, but for its last product
        return sfpu_cycles(costs, name if name in _FUNCTIONS else "binary")

    def _issue(self, burst: ir.Burst) -> tuple[int, int]:
        """Of the first copy after a barrier, and of each further one."""
        costs = self._costs
        if burst.kind in ("local", "neighbour", "lookup"):
            each = costs.piece_lookup if burst.kind == "lookup" else costs.row_issue
            return each, each
        if burst.size <= _LARGEST_PIECE:  # pieces of one page share the work of finding its bank
            return costs.piece_issue, costs.piece_issue
        return costs.dram_page_issue, costs.next_page_issue

    def _latency(self, burst: ir.Burst) -> int:
        if burst.kind == "local":
            return self._costs.loopback_latency
        if burst.kind == "write":
            return self._costs.write_latency
        return self._costs.l1_latency if _cause_of(burst) == Cause.NOC else self._costs.dram_latency

    def _issuing(self, burst: ir.Burst) -> int:
        """With the waits at all its barriers but the last."""
        first, further = self._issue(burst)
        on_noc = math.ceil(burst.size / self._costs.noc_rate)
        waits = (burst.count - 1) // burst.awaited if burst.awaited else 0
        each = first + (burst.awaited - 1) * max(further, on_noc) + on_noc + self._latency(burst)
        return waits * each + first + (burst.count - waits * burst.awaited - 1) * further

    def _use_noc(self, thread: Thread, count: int, size: int, first: int, all_issued: int) -> int:
        """When the last copy is off the thread's link. It has one, whichever way its data goes."""
        on_noc = math.ceil(size / self._costs.noc_rate)
        thread.inbound_free = max(thread.inbound_free, thread.time + first) + count * on_noc
        return max(thread.inbound_free, thread.time + all_issued + on_noc)

    def start_transfer(self, thread: Thread, transfer: ir.Transfer) -> None:
        costs, pages, window = self._costs, transfer.local.pages, transfer.window
        size = self.program.bytes_of_each(transfer)
        if window is None:
            self._use_noc(thread, pages, size, costs.transfer_issue, 0)
            is_remote = isinstance(transfer.source, ir.TeamSpan)
            latency = costs.l1_latency if is_remote else costs.loopback_latency
            thread.expect_copy(thread.inbound_free + latency, Cause.NOC)
        elif transfer.over_link:
            issue = costs.dram_page_issue, self.price(transfer)[0]
            thread.expect_copy(self._use_noc(thread, pages, size, *issue), Cause.LINK)
            self._send_over_link(thread, transfer)
        else:
            kind: Literal["read", "write", "neighbour"] = "write"
            if window is transfer.source:
                kind = "neighbour" if window.tensor.is_sharded else "read"
            self.start_burst(thread, ir.Burst("", pages, size, kind, window.tensor.holders))

    def start_burst(self, thread: Thread, burst: ir.Burst) -> None:
        costs, size, cause = self._costs, burst.size, _cause_of(burst)
        if burst.kind == "multicast":
            self._multicast(thread, burst.count * size, burst.readers)
            return
        first, _ = self._issue(burst)
        if burst.kind == "bank":  # only its readers use that bank meanwhile
            start = max(thread.inbound_free, thread.time + first)
            rate = costs.dram_direct_rate / burst.readers
            thread.inbound_free = start + math.ceil(burst.count * size / rate)
            thread.expect_copy(thread.inbound_free + costs.dram_latency, cause)
            return
        done = self._use_noc(thread, burst.count, size, first, self._issuing(burst))
        thread.expect_copy(done + self._latency(burst), cause)
        drain = costs.queue_drain if cause == Cause.DRAM else costs.l1_drain
        for name, count, each in self._queues(burst):
            if name not in self._servers:
                self._servers[name] = Servers(count, cause, self._spread)
            self._servers[name].request(thread, burst.count, each, drain)

    def _queues(self, burst: ir.Burst) -> Iterator[tuple[Hashable, int, float]]:
        """Each queue's name, how many serve it, and for how long a copy keeps one busy."""
        costs, size, writes = self._costs, burst.size, burst.kind == "write"
        on_writers_noc = writes != burst.crossed
        rate = (
            costs.row_write_rate
            if on_writers_noc and (writes or burst.holders)
            else costs.row_read_rate
        )
        if burst.holders:
            yield burst.holders, burst.holders, size / costs.l1_rate
        if burst.kind == "neighbour":
            yield burst.kind, self._links_used[0], size / costs.row_neighbour_rate
        elif burst.holders:
            yield ("to L1", on_writers_noc), self._links_used[0], size / rate
        elif burst.kind != "local":
            yield ("to DRAM", writes), self._links_used[1], size / rate
            rate = costs.dram_write_rate if writes else costs.dram_read_rate
            busy = max(size / rate, costs.dram_request if writes else costs.dram_read_request)
            yield "banks", self._dram_banks, busy
            if burst.crossed:
                yield burst.kind, self._dram_banks, size / costs.dram_crossed_rate

    def start_multicast(self, thread: Thread, multicast: ir.Multicast) -> None:
        size = multicast.source.pages * self.program.page_bytes(multicast.source.buffer.dtype)
        self._multicast(thread, multicast.rectangles * size, len(thread.tile.team))

    def _multicast(self, thread: Thread, size: int, receivers: int) -> None:
        costs = self._costs
        start = max(thread.inbound_free, thread.time + costs.transfer_issue)
        thread.inbound_free = start + math.ceil(size / costs.multicast_rate)
        thread.expect_copy(thread.inbound_free + self._multicast_waits(receivers), Cause.NOC)

    def _multicast_waits(self, receivers: int) -> int:
        return self._costs.multicast_start + int(receivers * self._costs.multicast_receiver)

    def post(self, thread: Thread, burst: ir.Burst, receivers: Sequence[int]) -> list[Message]:
        costs, size = self._costs, burst.count * burst.size
        start = max(thread.inbound_free, thread.time)
        if len(receivers) > 1:
            self._multicast(thread, size, len(receivers))
            sent = thread.inbound_free + self._multicast_waits(len(receivers))
        else:
            sent = self._use_noc(thread, 1, size, costs.transfer_issue, 0)
            thread.expect_copy(sent + costs.l1_latency, Cause.NOC)
        hops = self._hops(thread.tile.ids[0], np.array(receivers))
        arrivals = (sent + costs.noc_latency + costs.noc_hop * hops).astype(int).tolist()
        return [Message(arrival, arrival - start) for arrival in arrivals]

    def start_send(self, thread: Thread, send: ir.Send) -> None:
        costs = self._costs
        arrived = self._deliver(thread, send, costs.noc_rate, sends=len(send.tiles))
        latency = costs.noc_latency + costs.noc_hop * self._hops(thread.tile.ids[0], send.tiles)
        thread.expect_copy(int((arrived + latency).max()) + costs.transfer_issue, Cause.NOC)

    def _hops(self, source: int, targets: np.ndarray) -> np.ndarray:
        """NoC 0 is a one-way torus."""
        x, y = np.array(self._costs.worker_x), np.array(self._costs.worker_y)
        across = x[targets % self._columns] - x[source % self._columns]
        down = y[targets // self._columns] - y[source // self._columns]
        hops: np.ndarray = across % self._costs.noc_size[0] + down % self._costs.noc_size[1]
        return hops


def _cause_of(burst: ir.Burst) -> Cause:
    return Cause.NOC if burst.holders or burst.kind in ("local", "neighbour") else Cause.DRAM


def _cause(transfer: ir.Transfer, window: ir.Window) -> Cause:
    if transfer.over_link:
        return Cause.LINK
    return Cause.NOC if window.tensor.holders else Cause.DRAM
