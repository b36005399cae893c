"""What the engine asks of a chip family, and the units that its tiles queue for."""

import abc
import math
from collections.abc import Hashable, Sequence

import numpy as np

from tessella.chips._description import Device, Links
from tessella.errors import UnsupportedError
from tessella.sim._program import Burst, Instruction, Multicast, Program, Send, Transfer
from tessella.sim._state import Cause, Message, Thread


class Servers:
    """DRAM banks, cores' L1 or links. Pages are dealt to them in turn, and served in order.

    Requests made in the same cycle interleave, and so finish together. Tiles that are simulated as
    one do not start together: the first of them asked `lead` cycles before the last.
    """

    def __init__(self, count: int, cause: Cause, lead: int = 0) -> None:
        self._cause, self._lead = cause, lead
        self._free = [0] * count  # the next to be dealt a page is first
        self._requests: list[tuple[Thread, int, float, int]] = []

    def request(self, thread: Thread, pages: int, page_cycles: float, travel: int) -> None:
        """The copy is done `travel` cycles after its last page has been served."""
        self._requests.append((thread, pages * len(thread.tile.ids), page_cycles, travel))

    def serve(self, now: int) -> None:
        if not self._requests:
            return
        servers, served = len(self._free), now
        for page_cycles in sorted({each for _, _, each, _ in self._requests}):
            pages = sum(count for _, count, each, _ in self._requests if each == page_cycles)
            rounds, extra = divmod(pages, servers)
            for server in range(min(pages, servers)):
                busy = math.ceil((rounds + (server < extra)) * page_cycles)
                self._free[server] = max(self._free[server], now - self._lead) + busy
                served = max(served, self._free[server])
            self._free = self._free[extra:] + self._free[:extra]
        for thread, _, _, travel in self._requests:
            thread.expect_copy(served + travel, self._cause)
        self._requests.clear()

    def state(self, now: int) -> Hashable:
        requests = tuple((thread.number, *rest) for thread, *rest in self._requests)
        return tuple(max(free - now, -self._lead) for free in self._free), requests

    def skip(self, cycles: int) -> None:
        self._free = [free + cycles for free in self._free]


class Machine(abc.ABC):
    """Prices instructions, and keeps the state of the links and banks that tiles share."""

    def __init__(self, device: Device, program: Program) -> None:
        self.program = program
        self._receiver_free = np.zeros(device.num_tiles, np.int64)
        self._has_sent = False
        self._links = device._links
        self._servers: dict[Hashable, Servers] = {}

    @abc.abstractmethod
    def price(self, instruction: Instruction) -> tuple[int, Cause]:
        """For how long an instruction occupies its thread, waiting aside."""

    @abc.abstractmethod
    def start_transfer(self, thread: Thread, transfer: Transfer) -> None: ...

    @abc.abstractmethod
    def start_send(self, thread: Thread, send: Send) -> None: ...

    @abc.abstractmethod
    def start_burst(self, thread: Thread, burst: Burst) -> None: ...

    def start(self, body: Sequence[Instruction]) -> int:
        """What a thread with this code takes to start, beyond the launch."""
        return 0

    def start_multicast(self, thread: Thread, multicast: Multicast) -> None:
        raise UnsupportedError("this chip has no multicast; let the receivers read a TeamSpan")

    def post(self, thread: Thread, burst: Burst, receivers: Sequence[int]) -> list[Message]:
        """Starts a message, and returns what each receiver sees of it."""
        raise UnsupportedError("this chip has no channels; use a Send")

    def end_cycle(self, now: int) -> None:
        """Serves the requests that arrived in this cycle."""
        for servers in self._servers.values():
            servers.serve(now)

    def state(self, now: int) -> Hashable:
        """All that decides future timing, relative to `now`."""
        receivers = np.maximum(self._receiver_free - now, 0).tobytes() if self._has_sent else None
        return receivers, *(servers.state(now) for servers in self._servers.values())

    def skip(self, cycles: int) -> None:
        if self._has_sent:
            self._receiver_free += cycles
        for servers in self._servers.values():
            servers.skip(cycles)

    @property
    def links(self) -> Links:
        if self._links is None:
            raise UnsupportedError("this chip has no links to other chips")
        return self._links

    def _send_over_link(self, thread: Thread, transfer: Transfer) -> None:
        links, local, name = self.links, transfer.local, ("link", transfer.over_link)
        if name not in self._servers:
            self._servers[name] = Servers(links.count, Cause.LINK)
        each = links.page_start + self.program.page_bytes(local.buffer.dtype) / links.rate
        self._servers[name].request(thread, local.pages, each, travel=0)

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
