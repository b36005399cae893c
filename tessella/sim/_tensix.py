"""A Tensix chip: reader, compute and writer threads on each core, a NoC and DRAM banks."""

import math

import numpy as np

from tessella.chips._description import Device, TensixCosts
from tessella.numerics._expression import Node
from tessella.sim import _program as ir
from tessella.sim._machine import Machine
from tessella.sim._servers import Servers
from tessella.sim._state import Cause, Thread


class TensixMachine(Machine):
    """A trip over the NoC is priced by laps of the torus, not by where its ends are.

    Cores that run the same code therefore stay in step. Only a `Send` counts its hops.
    """

    def __init__(self, device: Device, costs: TensixCosts, program: ir.Program) -> None:
        super().__init__(device, program)
        self._costs = costs
        self._columns = device.grid[0] if device.grid else device.num_tiles
        self._dram_banks = device._dram_banks

    def price(self, instruction: ir.Instruction) -> tuple[int, Cause]:
        costs, (height, width) = self._costs, self.program.page_shape
        match instruction:
            case ir.Compute():
                return self._compute_cycles(instruction), Cause.COMPUTE
            case ir.Configure():
                return costs.pass_init, Cause.COMPUTE
            case ir.Fill():
                return height * costs.scalar_store, Cause.BROADCAST
            case ir.Spread(by_vector_unit=True):
                unpack = math.ceil(self.program.page_bytes("float32") / costs.unpack_rate)
                return unpack + costs.sfpu_spread, Cause.BROADCAST
            case ir.Spread():
                return height * width * costs.scalar_store, Cause.BROADCAST
            case ir.Transfer(window=ir.Window() as window):
                return window.pages * costs.dram_page_issue, _cause(instruction, window)
            case ir.Transfer(ir.TeamSpan() as source):
                return source.pages * costs.transfer_issue, Cause.NOC
            case ir.Transfer() | ir.Signal():
                return costs.transfer_issue, Cause.NOC
            case ir.Multicast():
                return instruction.rectangles * costs.transfer_issue, Cause.NOC
            case ir.Send():
                return len(instruction.tiles) * costs.transfer_issue, Cause.NOC
            case ir.Await(sender="link"):
                return self.links.latency, Cause.LINK
            case ir.Await(sender="team"):  # the signal's trip: half a lap
                return costs.sync // 2, Cause.SYNC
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
            case "constant":
                return 0
            case "rsqrt":
                return self._costs.sfpu_rsqrt
            case "row_mean":
                return self._costs.sfpu_row_sum + self._costs.sfpu_binary
            case "column_sum":
                return self._costs.sfpu_row_sum
        return self._costs.sfpu_binary

    def start_transfer(self, thread: Thread, transfer: ir.Transfer) -> None:
        costs, pages, window = self._costs, transfer.local.pages, transfer.window
        page_bytes = self.program.page_bytes(transfer.local.buffer.dtype)
        on_noc = math.ceil(page_bytes / costs.noc_rate)
        issue = costs.dram_page_issue if window else costs.transfer_issue
        # A thread has one NoC to itself, whichever way its data goes.
        thread.inbound_free = max(thread.inbound_free, thread.time + issue) + pages * on_noc
        if window is None:
            is_remote = isinstance(transfer.source, ir.TeamSpan)
            latency = costs.sync if is_remote else costs.loopback_latency
            thread.expect_copy(thread.inbound_free + latency, Cause.NOC)
            return
        sent = max(thread.inbound_free, thread.time + pages * issue + on_noc)
        if transfer.over_link:
            thread.expect_copy(sent, Cause.LINK)
            self._send_over_link(thread, transfer)
            return
        holders, cause = window.tensor.holders, _cause(transfer, window)
        latency = costs.sync if holders else costs.dram_latency
        thread.expect_copy(sent + latency, cause)
        if holders not in self._servers:
            self._servers[holders] = Servers(holders or self._dram_banks, cause)
        each = on_noc if holders else math.ceil(page_bytes / costs.dram_bank_rate)
        self._servers[holders].request(thread, pages, each, travel=issue + on_noc + latency)

    def start_multicast(self, thread: Thread, multicast: ir.Multicast) -> None:
        costs, source = self._costs, multicast.source
        size = source.pages * self.program.page_bytes(source.buffer.dtype)
        start = max(thread.inbound_free, thread.time + costs.transfer_issue)
        thread.inbound_free = start + multicast.rectangles * math.ceil(size / costs.multicast_rate)
        thread.expect_copy(thread.inbound_free + costs.sync, Cause.NOC)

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


def _cause(transfer: ir.Transfer, window: ir.Window) -> Cause:
    if transfer.over_link:
        return Cause.LINK
    return Cause.NOC if window.tensor.holders else Cause.DRAM
