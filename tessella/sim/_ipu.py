"""An IPU: supersteps of compute, sync and exchange, with six workers on each tile."""

import math

import jax.numpy as jnp
import numpy as np

from tessella.chips._description import Device, IpuCosts
from tessella.numerics._expression import Extent, Node
from tessella.sim import _program as ir
from tessella.sim._machine import Machine
from tessella.sim._state import Cause, Thread

_FLOAT32_BYTES = 4


class IpuMachine(Machine):
    """A tile's one thread is its supervisor. The workers take turns, one step each."""

    def __init__(self, device: Device, costs: IpuCosts, program: ir.Program) -> None:
        super().__init__(device, program)
        self._costs = costs

    def price(self, instruction: ir.Instruction) -> tuple[int, Cause]:
        match instruction:
            case ir.Compute() if _is_per_row(instruction):
                return self._scalar_cycles(instruction), Cause.COMPUTE
            case ir.Compute():
                return self._vertex_cycles(instruction), Cause.COMPUTE
            case ir.Sync():
                return self._costs.sync, Cause.SYNC
        return 0, Cause.COMPUTE

    def _scalar_cycles(self, compute: ir.Compute) -> int:
        """A row's statistics are finished by one worker, which gets one cycle in six."""
        costs, nodes = self._costs, compute.steps()
        steps = len(compute.loads) + len(compute.stores)
        steps += sum(costs.rsqrt_steps if node.operation == "rsqrt" else 1 for node in nodes)
        return steps * costs.workers + sum(node.is_sum for node in nodes) * costs.combine_workers

    def _vertex_cycles(self, compute: ir.Compute) -> int:
        """A step pairs one memory instruction with one float instruction."""
        costs = self._costs
        sizes = {
            node: jnp.dtype(span.buffer.dtype).itemsize
            for node, span in compute.loads
            if Extent.PER_COLUMN in node.extent
        }
        stored = [jnp.dtype(span.buffer.dtype).itemsize for _, span in compute.stores]
        memory_steps = (sum(sizes.values()) + sum(stored)) / costs.datapath_bytes
        float_steps = self._float_steps(compute, sizes, stored)
        vector = costs.datapath_bytes // min([*sizes.values(), *stored])
        vectors = math.ceil(math.ceil(compute.bands * compute.columns / costs.workers) / vector)
        steps = math.ceil(vectors * vector * max(memory_steps, float_steps))
        return costs.vertex_start + steps * costs.workers

    def _float_steps(self, compute: ir.Compute, sizes: dict[Node, int], stored: list[int]) -> float:
        """Steps for one element. Arithmetic is in float32, so a float16 needs a cast."""
        costs, nodes = self._costs, compute.steps()
        terms = [total.arguments[0] for total in compute.accumulates]
        used = {a for node in nodes for a in node.arguments} | {node for node, _ in compute.stores}
        # An accumulating instruction does a multiply for nothing, and takes float16 as it is.
        absorbed = {term for term in terms if term.operation == "mul" and term not in used}
        operations = sum(self._instructions(node) for node in nodes if node not in absorbed)
        operations += sum(size < _FLOAT32_BYTES for node, size in sizes.items() if node in used)
        operations += sum(size < _FLOAT32_BYTES for size in stored)
        accumulated = sum(sizes.get(term, _FLOAT32_BYTES) for term in terms)
        return (
            operations * _FLOAT32_BYTES / costs.datapath_bytes
            + accumulated / costs.accumulator_bytes
        )

    def _instructions(self, node: Node) -> int:
        if node.operation == "column_sum":  # its lanes are added one to the next
            return 2 * self._costs.workers - 1
        return 2 if node.operation == "round" else 1

    def start_transfer(self, thread: Thread, transfer: ir.Transfer) -> None:
        """The other end is spread over all tiles, so this tile's own link is the limit."""
        size = transfer.local.pages * self.program.page_bytes(transfer.local.buffer.dtype)
        cycles = math.ceil(size / self._costs.exchange_rate)
        if isinstance(transfer.target, ir.Span):
            done = thread.inbound_free = max(thread.inbound_free, thread.time) + cycles
        else:
            done = thread.outbound_free = max(thread.outbound_free, thread.time) + cycles
        thread.expect_copy(done + self._costs.exchange_latency, Cause.EXCHANGE)

    def start_send(self, thread: Thread, send: ir.Send) -> None:
        sends = len(np.unique(send.starts))  # a broadcast is sent once
        arrived = self._deliver(thread, send, self._costs.exchange_rate, sends)
        thread.expect_copy(int(arrived.max()) + self._costs.exchange_latency, Cause.EXCHANGE)


def _is_per_row(compute: ir.Compute) -> bool:
    stores_per_row = all(node.extent == Extent.PER_ROW for node, _ in compute.stores)
    return stores_per_row and not compute.accumulates
