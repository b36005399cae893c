"""A Tensix chip: reader, compute and writer threads on each core, a NoC and DRAM banks."""

import math
from collections.abc import Hashable

import numpy as np

from tessella.chips._description import Device, TensixCosts
from tessella.numerics._expression import Node
from tessella.sim import _program as ir
from tessella.sim._machine import Machine
from tessella.sim._state import Cause, Thread


class TensixMachine(Machine):
    """Pages are dealt to the DRAM banks in turn, and each bank serves its pages in order.

    Requests made in the same cycle interleave, and so finish together. Cores that run the same
    code therefore stay in step.
    """

    def __init__(self, device: Device, costs: TensixCosts, program: ir.Program) -> None:
        super().__init__(device, program)
        self._costs = costs
        self._columns = device.grid[0] if device.grid else device.num_tiles
        self._bank_free = [0] * device._dram_banks  # the next bank to be dealt a page is first
        self._requests: list[tuple[Thread, int, int]] = []

    def price(self, instruction: ir.Instruction) -> tuple[int, Cause]:
        costs, (height, width) = self._costs, self.program.page_shape
        match instruction:
            case ir.Compute():
                return self._compute_cycles(instruction), Cause.COMPUTE
            case ir.Configure():
                return costs.pass_init, Cause.COMPUTE
            case ir.Fill():
                return height * costs.scalar_store, Cause.BROADCAST
            case ir.Spread():
                return height * width * costs.scalar_store, Cause.BROADCAST
            case ir.Transfer() if _touches_dram(instruction):
                return instruction.local.pages * costs.dram_page_issue, Cause.DRAM
            case ir.Transfer() | ir.Signal():
                return costs.transfer_issue, Cause.NOC
            case ir.Send():
                return len(instruction.tiles) * costs.transfer_issue, Cause.NOC
            case ir.Sync() | ir.Await():
                return costs.sync, Cause.SYNC
        return 0, Cause.COMPUTE

    def _compute_cycles(self, compute: ir.Compute) -> int:
        """Operands unpack into the registers that the SFPU works on; the packer overlaps both."""
        costs, page_bytes = self._costs, self.program.page_bytes
        unpack = sum(page_bytes(span.buffer.dtype) for _, span in compute.loads) / costs.unpack_rate
        pack = sum(page_bytes(span.buffer.dtype) for _, span in compute.stores) / costs.pack_rate
        sfpu = sum(map(self._sfpu_cycles, compute.steps()))
        sfpu += len(compute.accumulates) * costs.sfpu_binary
        return compute.bands * compute.columns * math.ceil(max(unpack + sfpu, pack))

    def _sfpu_cycles(self, node: Node) -> int:
        match node.operation:
            case "rsqrt":
                return self._costs.sfpu_rsqrt
            case "row_mean":
                return self._costs.sfpu_row_sum + self._costs.sfpu_binary
            case "column_sum":
                return self._costs.sfpu_row_sum
        return self._costs.sfpu_binary

    def start_transfer(self, thread: Thread, transfer: ir.Transfer) -> None:
        costs, pages = self._costs, transfer.local.pages
        page_bytes = self.program.page_bytes(transfer.local.buffer.dtype)
        on_link = math.ceil(page_bytes / costs.noc_rate)
        issue = costs.dram_page_issue if _touches_dram(transfer) else costs.transfer_issue
        # A thread has one NoC to itself, whichever way its data goes.
        thread.inbound_free = max(thread.inbound_free, thread.time + issue) + pages * on_link
        if not _touches_dram(transfer):
            thread.expect_copy(thread.inbound_free + costs.loopback_latency, Cause.NOC)
            return
        last_issued = thread.time + pages * issue + on_link
        thread.expect_copy(max(thread.inbound_free, last_issued) + costs.dram_latency, Cause.DRAM)
        self._requests.append((thread, pages * len(thread.tile.ids), page_bytes))

    def end_cycle(self, now: int) -> None:
        if not self._requests:
            return
        costs, banks = self._costs, len(self._bank_free)
        served = now
        for size in sorted({size for _, _, size in self._requests}):
            pages = sum(count for _, count, each in self._requests if each == size)
            rounds, extra = divmod(pages, banks)
            in_bank = math.ceil(size / costs.dram_bank_rate)
            for bank in range(min(pages, banks)):
                busy = (rounds + (bank < extra)) * in_bank
                self._bank_free[bank] = max(self._bank_free[bank], now) + busy
                served = max(served, self._bank_free[bank])
            self._bank_free = self._bank_free[extra:] + self._bank_free[:extra]
        for thread, _, size in self._requests:
            travel = costs.dram_page_issue + math.ceil(size / costs.noc_rate) + costs.dram_latency
            thread.expect_copy(served + travel, Cause.DRAM)
        self._requests.clear()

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

    def state(self, now: int) -> Hashable:
        banks = tuple(max(free - now, 0) for free in self._bank_free)
        requests = tuple((thread.number, pages, size) for thread, pages, size in self._requests)
        return super().state(now), banks, requests

    def skip(self, cycles: int) -> None:
        super().skip(cycles)
        self._bank_free = [free + cycles for free in self._bank_free]


def _touches_dram(transfer: ir.Transfer) -> bool:
    return isinstance(transfer.source, ir.Window) or isinstance(transfer.target, ir.Window)
