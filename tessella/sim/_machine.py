"""What the engine asks of a chip family."""

import abc
import math
from collections.abc import Hashable

import numpy as np

from tessella.chips._description import Device
from tessella.sim._program import Instruction, Program, Send, Transfer
from tessella.sim._state import Cause, Thread


class Machine(abc.ABC):
    """Prices instructions, and keeps the state of the links and banks that tiles share."""

    def __init__(self, device: Device, program: Program) -> None:
        self.program = program
        self._receiver_free = np.zeros(device.num_tiles, np.int64)

    @abc.abstractmethod
    def price(self, instruction: Instruction) -> tuple[int, Cause]:
        """For how long an instruction occupies its thread, waiting aside."""

    @abc.abstractmethod
    def start_transfer(self, thread: Thread, transfer: Transfer) -> None: ...

    @abc.abstractmethod
    def start_send(self, thread: Thread, send: Send) -> None: ...

    def end_cycle(self, now: int) -> None:  # noqa: B027
        """Serves the requests that arrived in this cycle."""

    def state(self, now: int) -> Hashable:
        """All that decides future timing, relative to `now`."""
        return np.maximum(self._receiver_free - now, 0).tobytes() if self._has_sent else None

    def skip(self, cycles: int) -> None:
        if self._has_sent:
            self._receiver_free += cycles

    _has_sent = False

    def _deliver(self, thread: Thread, send: Send, rate: float, sends: int) -> np.ndarray:
        """When each message has left its sender and entered its receiver, latency aside."""
        self._has_sent = True
        each = math.ceil(send.pages * self.program.page_bytes(send.source.dtype) / rate)
        start = max(thread.time, thread.outbound_free)
        thread.outbound_free = start + each * sends
        self._receiver_free[send.tiles] = np.maximum(self._receiver_free[send.tiles], start)
        np.add.at(self._receiver_free, send.tiles, each)
        arrived: np.ndarray = np.maximum(self._receiver_free[send.tiles], thread.outbound_free)
        return arrived
